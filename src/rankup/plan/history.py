"""Where a run's history goes."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass
from pathlib import PurePosixPath

from rankup.base.errors import SpecError
from rankup.plan import resources, sources
from rankup.plan.model import HISTORY_DIR, Mount
from rankup.spec.model import Job


@dataclass(frozen=True)
class History:
    """The folder that holds every run's history, as the nodes see it."""

    folder: str
    mount: Mount | None = None  # which holds the folder; None on this machine
    limit: int | None = None  # bytes of log that each node keeps

    @property
    def volume(self) -> str | None:
        """What `save --from` takes."""
        if self.mount is None or not isinstance(self.mount.source, sources.Claim | sources.Bucket):
            return None
        kind = "pvc" if isinstance(self.mount.source, sources.Claim) else "gcs"
        return posixpath.join(f"{kind}:{self.mount.source.name}", self.mount.sub_path or "").rstrip("/")


def choose(job: Job) -> History | None:
    """The job's `history`, or else the volume of its `results`. Only the agent writes one."""
    if job.history is False or not job.supervise:
        return None
    mount = _named(job) if job.history else _holding_results(job)
    if mount is None:
        return None
    from rankup.agent.protocol import stored  # brings the journal with it, which no other step of planning needs

    return History(posixpath.join(mount.path, stored.ROOT), mount)


def _named(job: Job) -> Mount:
    """One of the job's own mounts, if it shows the same folder."""
    assert job.history
    source, sub_path = resources.source_of(job.history), resources.sub_path_of(job.history)
    same_volume = [mount for mount in resources.user_mounts(job) if mount.source == source]
    for mount in same_volume:
        if mount.sub_path == sub_path and not mount.read_only:
            return mount
    if any(path.rstrip("/") == HISTORY_DIR for path in job.mounts):
        raise SpecError(f"{HISTORY_DIR} holds the run's history", "mount it elsewhere", path=("mounts",))
    name = same_volume[0].name if same_volume else "rankup-history"
    return Mount(name, HISTORY_DIR, source, sub_path=sub_path, why="the job's `history`", origin="rankup")


def _holding_results(job: Job) -> Mount | None:
    if not job.results:
        return None
    results = PurePosixPath(posixpath.normpath(job.results))
    holding = [mount for mount in resources.user_mounts(job) if results.is_relative_to(mount.path)]
    innermost = max(holding, key=lambda mount: len(mount.path), default=None)
    if innermost and isinstance(innermost.source, sources.Claim | sources.Bucket) and not innermost.read_only:
        return innermost
    return None
