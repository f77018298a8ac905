"""The demo's steps per second under rankup, with every monitor, the history and the log follower on, beside
bare torchrun.

A shared machine's speed drifts by more than the difference sought. So both runs live at once and take turns: one
has the machine for half a second while every process of the other is stopped.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from bench import row
from support.cluster import until
from support.examples import EXAMPLES

TURN_SECONDS = 0.5
WARM_UP = 20
BIN = Path(sys.executable).parent
WATCHED = ("--nodes=1", "--gpus=0", "--procs=2", "--set=stall_timeout=auto", "--set=fail_on_nan=loss")


class Training:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process, self.step = process, 0
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        for line in self.process.stdout:
            if found := re.search(r"step (\d+) loss", line):
                self.step = int(found[1])

    def signal(self, number: int) -> None:
        for pid in family(self.process.pid):
            os.kill(pid, number)

    def turn(self) -> float:
        self.signal(signal.SIGCONT)
        began = time.perf_counter()
        time.sleep(TURN_SECONDS)
        seconds = time.perf_counter() - began
        self.signal(signal.SIGSTOP)
        return seconds


def family(pid: int) -> list[int]:
    children = [
        int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()
    ]
    return [pid, *(member for child in children for member in family(child))]


@contextlib.contextmanager
def warmed_up(*launch: object) -> Iterator[Training]:
    never_save = "--save-every=1000000"  # the job file names a checkpoint folder, and bare torchrun has none
    command = [*map(str, launch), "train.py", "--steps=1000000", "--log-every=1", never_save]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=EXAMPLES / "gpt", env=env, text=True, **pipes) as process:
        training = Training(process)
        try:
            until(lambda: training.step >= WARM_UP, "the first steps")
            yield training
        finally:
            training.signal(signal.SIGCONT)
            process.terminate()
            process.wait()


def measure() -> list[dict[str, object]]:
    rows = []
    with (
        warmed_up(BIN / "rankup", "run", "--local", "job.yaml", *WATCHED, "--") as ours,
        warmed_up(BIN / "torchrun", "--nproc_per_node=2", "--master_addr=127.0.0.1") as theirs,
    ):
        both = (ours, theirs)
        for each in both:
            each.signal(signal.SIGSTOP)
        for turns in (20, 200):
            before = [each.step for each in both]
            seconds = map(sum, zip(*[[each.turn() for each in both] for _ in range(turns)], strict=True))
            rates = [(each.step - first) / spent for each, first, spent in zip(both, before, seconds, strict=True)]
            work = f"Training for {turns * TURN_SECONDS:g} s"
            rows.append(row(work, "bare torchrun", *rates, "steps/s", "at least 0.98x"))
    return rows
