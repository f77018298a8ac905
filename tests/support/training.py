"""Runs of trainer.py, and what the script itself says of them."""

import os
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple

from support.cluster import until
from support.local import start

SCRIPT = Path(__file__).with_name("trainer.py")
METRICS = {"loss": r"step (?P<step>\d+) loss (\S+)"}


class Step(NamedTuple):
    number: int
    began: float
    ended: float
    pid: int


class Training:
    """The script's folder."""

    def __init__(self, folder, *flags):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self.arguments = [str(SCRIPT), f"--folder={folder}", *flags]

    def start(self, **fields):
        defaults = {"launcher": "direct", "metrics": METRICS, "grace": {"stop": 0}}
        return start([sys.executable, *self.arguments], **defaults | fields)

    def steps(self):
        path = self.folder / "steps"
        rows = [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []
        return [Step(int(number), float(began), float(ended), int(pid)) for number, began, ended, pid in rows]

    def await_steps(self, count, timeout=300):
        """Of the attempt that runs now."""
        until(
            lambda: (done := self.steps()) and sum(step.pid == done[-1].pid for step in done) >= count, "steps", timeout
        )

    def signal(self, rank, number):
        """Raises ProcessLookupError if that rank has gone, although another process may have its id."""
        pid = int((self.folder / f"pid-{rank}").read_text())
        command = Path(f"/proc/{pid}/cmdline")
        if not (command.exists() and self.arguments[1] in command.read_text().split("\0")):
            raise ProcessLookupError(pid)
        os.kill(pid, number)

    def hang(self, rank, how="waiting"):
        (self.folder / "order").write_text(how)
        (self.folder / "order").rename(self.folder / f"hang-{rank}")

    def cause(self, fault, rank):
        """`kill`, `stop`, or a way to hang."""
        if fault in ("kill", "stop"):
            self.signal(rank, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        else:
            self.hang(rank, fault)

    def seconds_kept(self):
        """Of the steps that no restart did again, each from the end of the one before it."""
        kept, before = {}, None
        for step in self.steps():
            follows = before is not None and before.pid == step.pid
            kept[step.number] = step.ended - (before.ended if follows else step.began)
            before = step
        return sum(seconds for number, seconds in kept.items() if number <= before.number)

    def strike(self, fault, rank, timeout=300):
        """The seconds from a fault until the next attempt's first step has ended."""
        before, struck = self.steps()[-1].pid, time.time()
        self.cause(fault, rank)

        def resumed():
            return next((step for step in self.steps() if step.ended > struck and step.pid != before), None)

        return until(resumed, "training to go on", timeout).ended - struck


def standbys(pid):
    """The ids of those that wait on the node of this process."""
    variables = dict(entry.split("=", 1) for entry in Path(f"/proc/{pid}/environ").read_text().split("\0") if entry)
    return [int(path.suffix[1:]) for path in Path(variables["RANKUP_DIR"], "site").glob("parked.*[0-9]")]
