"""No launcher: the command runs once per node, and starts its own processes."""

from __future__ import annotations

from rankup.base.errors import SpecError
from rankup.plan.model import Launch
from rankup.spec.model import Job


def launch(job: Job, procs: int) -> Launch:
    """The command itself."""
    if job.launcher.path or job.launcher.args:
        hint = "put them in `command`, or choose a launcher"
        raise SpecError("`launcher: none` has no program for `path` or `args`", hint, path=("launcher",))
    return Launch(programs=(), command='exec "$@"')
