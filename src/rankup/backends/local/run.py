"""The handle on a local run. The run ends with the process that started it."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, cast

from rankup.backends.local import nodes
from rankup.backends.local.fit import Fit, cores, find_gpus, fit
from rankup.base.errors import InputError, Problem
from rankup.base.formats.names import new_id
from rankup.plan import Plan, build
from rankup.runs import Event, LogLine, NodeStatus, Run, State, Status, parse_event, parse_line
from rankup.spec.model import Job


def start(job: Job, run_id: str | None = None) -> LocalRun:
    """Start `job` on this machine, cut down to fit it."""
    if os.name != "posix":
        raise InputError("a local run needs a POSIX shell", "run rankup under WSL, or on a cluster")
    fitted = fit(job, find_gpus(), cores())
    if not job.supervise:
        message = "a local run is always supervised, so that it leaves no process behind"
        fitted.notes.append(Problem(message, severity="note"))
    ports = nodes.free_ports("control", *["master"] * (job.launcher.port is None))
    return LocalRun(build(fitted.job.replace(supervise=True), run_id or new_id(job.name), ports=ports), fitted)


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class LocalRun(Run):
    """Nodes as child processes. Their output is spooled to a file, so any number of readers get all of it."""

    def __init__(self, plan: Plan, fitted: Fit) -> None:
        self.id, self.record = plan.id, plan.record
        self.warnings = (
            *fitted.notes,
            *(warning for warning in plan.warnings if warning.path != ("results",)),
        )
        self._created = _now()
        self._ended: dict[int, str] = {}
        self._started: Event | None = None
        self._outcome: Event | None = None
        self._changed = threading.Condition()
        self._spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._size = 0
        # Not the user's TMPDIR: a Unix socket's path has at most 104 bytes, and mpirun splits paths at spaces.
        self._root = Path(tempfile.mkdtemp(prefix="rankup-", dir="/tmp"))
        self._nodes = nodes.start_nodes(plan, fitted.devices, self._root)
        self._clean_up = weakref.finalize(self, _clean_up, self._nodes, self._root)
        weakref.finalize(self, self._spool.close)
        for index, node in enumerate(self._nodes):
            threading.Thread(target=self._read, args=(index, node), daemon=True).start()

    def _read(self, index: int, node: subprocess.Popen[bytes]) -> None:
        with cast(IO[bytes], node.stdout) as stream:
            for raw in stream:
                self._keep(index, raw.removesuffix(b"\n"))
        if node.wait() < 0 and self._outcome is None:  # its supervisor was killed, and no pod replaces it
            message = f"node {index} was killed by signal {-node.returncode}"
            self._outcome = {"state": "failed", "reason": "lost", "message": message, "at": index}
            self.stop()
        with self._changed:
            if len(self._ended) + 1 == len(self._nodes):
                self._clean_up()
            self._ended[index] = _now()
            self._changed.notify_all()

    def _keep(self, index: int, raw: bytes) -> None:
        event = parse_event(raw.decode(errors="replace")) if raw.startswith(b"[rankup] ") else None
        with self._changed, contextlib.suppress(ValueError):  # the spool is closed as Python exits
            if event and event["event"] == "started":
                self._started = event
            if event and event["event"] == "finished":
                self._outcome = self._outcome or event
            self._size += self._spool.write(b"%d %s %s\n" % (index, _now().encode(), raw))
            self._changed.notify_all()

    @property
    def _done(self) -> bool:
        return len(self._ended) == len(self._nodes)

    def status(self) -> Status:
        """How the run stands now."""
        with self._changed:
            outcome = (self._outcome or {"state": "failed", "message": "no node reported"}) if self._done else {}
            state: State = outcome.get("state", "running" if self._started else "pending")
            return Status(
                id=self.id,
                name=self.record.name,
                state=state,
                attempt=(self._started or {}).get("attempt", 0),
                exit_code=0 if state == "succeeded" else outcome.get("code"),
                message=outcome.get("message", ""),
                fault=outcome if outcome and state != "succeeded" else None,
                kind="local",
                created=self._created,
                finished=max(self._ended.values()) if self._done else None,
                nodes=tuple(self._node_status(index) for index in range(len(self._nodes))),
            )

    def _node_status(self, index: int) -> NodeStatus:
        code = self._nodes[index].returncode if index in self._ended else None
        phase = "running" if code is None else "failed" if code else "succeeded"
        return NodeStatus(index, phase, exit_code=code, started=self._created, finished=self._ended.get(index))

    def wait(self, timeout: float | None = None) -> Status:
        """Wait until the run ends, or for `timeout` seconds."""
        with self._changed:
            self._changed.wait_for(lambda: self._done, timeout)
        return self.status()

    def logs(self, follow: bool = False, rank: int | None = None) -> Iterator[LogLine]:
        """The output of all nodes, in the order of its arrival."""
        offset, pending, end = 0, b"", self._size
        while True:
            with self._changed:
                while follow and offset == self._size and not self._done:
                    self._changed.wait()
                end = self._size if follow else end
            if offset == end:
                return
            chunk = os.pread(self._spool.fileno(), min(end - offset, 1 << 20), offset)
            offset += len(chunk)
            *lines, pending = (pending + chunk).split(b"\n")
            for raw in lines:
                node, time, text = raw.decode(errors="replace").split(" ", 2)
                line = parse_line(text, int(node), time=time)
                if rank is None or line.rank == rank:
                    yield line

    def stop(self) -> None:
        """Send the ranks SIGTERM. They have the same time to checkpoint as in a pod."""
        for node in self._nodes:
            node.send_signal(signal.SIGINT)

    def stacks(self) -> dict[int, str]:
        """Each running rank's Python stacks."""
        env = os.environ | {"RANKUP_FILES": str(self._root), "RANKUP_DIR": str(self._root / nodes.host(0))}
        answer = subprocess.run(["sh", self._root / "node.sh", "stacks"], env=env, capture_output=True).stdout
        return {int(rank): text for rank, text in json.loads(answer or "{}").items()}


def _clean_up(running: list[subprocess.Popen[bytes]], root: Path) -> None:
    for node in running:
        node.send_signal(signal.SIGHUP)
    for node in running:
        with contextlib.suppress(subprocess.TimeoutExpired):
            node.wait(20)
    shutil.rmtree(root, ignore_errors=True)
