"""How often the agent is right about hangs, pauses and stragglers. The runs mostly sleep, so ten go at once."""

import contextlib
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from bench import row
from rankup import Run
from support.local import events
from support.training import Training

TRIALS, AT_ONCE = 20, 10
STAGGER_SECONDS = 7  # about what one run's imports take of the two cores
HANGS = ("waiting", "printing", "gil")
PAUSES = ("evaluate", "save", "compile", "pipeline")


@contextlib.contextmanager
def _training(*flags: str, **fields: object) -> Iterator[tuple[Training, Run]]:
    with tempfile.TemporaryDirectory() as folder:
        training = Training(folder, *flags)
        run = training.start(nodes=2, procs=1, stall_timeout="auto", retries=1, **fields)
        try:
            training.await_steps(1)
            yield training, run
        finally:
            run.remove()


def hang(seed: int) -> tuple[bool, float]:
    """Whether the right rank was named, and the seconds until the next step."""
    rank = random.Random(seed).randrange(2)
    with _training(warm_restart=True) as (training, run):
        training.await_steps(50)
        seconds = training.strike(HANGS[seed % len(HANGS)], rank)
        fault = run.status().attempts[0].fault
        return (fault["reason"], fault["rank"]) == ("stall", rank), seconds


def healthy(seed: int) -> tuple[bool, bool]:
    """Whether it was never restarted, and whether nobody was named. It trains for 40 s, pauses, and trains on."""
    pause = f"--pause={PAUSES[seed % len(PAUSES)]}", f"--pause-seconds={random.Random(seed).uniform(20, 40)}"
    with _training(*pause, "--pause-every=400", "--steps=650") as (_, run):
        status = run.wait(600)
        return (status.state, len(status.attempts)) == ("succeeded", 1), not events(run, "straggler")


def straggler(seed: int) -> bool:
    """Whether the slow rank, and no other, was named within a minute of the first step."""
    rank = random.Random(seed).randrange(2)
    with _training(f"--slow-rank={rank}") as (training, run):
        deadline = training.steps()[0].began + 60
        while not (named := run.status().stragglers) and time.time() + 1 < deadline:
            time.sleep(1)
        return [each.rank for each in named] == [rank]


def _trials(trial: Callable[[int], object]) -> list:
    with ThreadPoolExecutor(AT_ONCE) as pool:
        begun = []
        for seed in range(TRIALS):
            begun.append(pool.submit(trial, seed))
            time.sleep(STAGGER_SECONDS)
        results = [each.result() for each in begun]
    print(f"{trial.__name__}: {results}", file=sys.stderr, flush=True)
    return results


def measure() -> list[dict[str, object]]:
    named, seconds = zip(*_trials(hang), strict=True)
    undisturbed, unaccused = zip(*_trials(healthy), strict=True)
    slow = _trials(straggler)

    def count(work: str, results: tuple[bool, ...] | list[bool], least: int) -> dict[str, object]:
        return row(work, None, sum(results), None, f"of {TRIALS}", f"{least} of {TRIALS}")

    return [
        count("Hangs laid to the right rank", named, TRIALS),
        row("From a hang to the next step, at worst", None, max(seconds), None, "s", "about a minute"),
        count("Runs with a long pause that were not restarted", undisturbed, TRIALS),
        count("The same runs, with no straggler named", unaccused, TRIALS),
        count("Stragglers named within a minute", slow, 18),
    ]
