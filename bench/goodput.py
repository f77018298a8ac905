"""Goodput over one seeded series of kills, hangs and stops, by the script's own timestamps.

The script mostly sleeps, so all contenders run at once. Each meets the series some seconds after the one before it,
so that their restarts do not share the cores.
"""

import contextlib
import json
import os
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

from bench import row
from bench.contenders import BIN, PEERS, Contender, running

FAULTS = ("kill", "kill", "kill", "printing", "stop")
STAGGER_SECONDS = 14
FIELDS = {"stall_timeout": "auto", "warm_restart": True}


def series(seed: int) -> tuple[list[tuple[float, str, int]], float]:
    """Each fault's time after the first step, its kind and its rank; and the length of the whole."""
    chance, at, faults = random.Random(seed), 0.0, []
    for fault in chance.sample(FAULTS, len(FAULTS)):
        at += chance.uniform(65, 85) if faults else 30
        faults.append((at, fault, chance.randrange(2)))
    return faults, at + 70


def _play(name: str, delay: float) -> tuple[float, list[dict[str, object]]]:
    """The share of the time in steps that were kept; and for rankup, rows about its ledger."""
    faults, length = series(seed=0)
    time.sleep(delay)
    with running(name, **FIELDS) as contender:
        training = contender.training
        training.await_steps(1)
        began = training.steps()[0].began
        for at, fault, rank in faults:
            time.sleep(max(0, began + at - time.time()))
            with contextlib.suppress(ProcessLookupError):  # a launcher that has given up has no rank to strike
                training.cause(fault, rank)
        time.sleep(max(0, began + length - time.time()))
        share = training.seconds_kept() / (time.time() - began)
        return share, _ledger_rows(contender) if name == "rankup" else []


def _ledger_rows(ours: Contender) -> list[dict[str, object]]:
    ours.process.terminate()
    ours.process.wait()

    def ask(command: str) -> dict:
        env = os.environ | {"XDG_STATE_HOME": str(ours.training.folder)}
        words = [BIN / "rankup", command, "--local", "bench", "--format=json"]
        return json.loads(subprocess.run(words, env=env, capture_output=True, check=False).stdout)

    seconds, status = ask("goodput")["seconds"], ask("status")
    age = (datetime.fromisoformat(status["finished"]) - datetime.fromisoformat(status["created"])).total_seconds()
    kept = ours.training.seconds_kept()
    return [
        row("The ledger's `training`", "the script's timestamps", seconds["training"], kept, "s", "within 2%"),
        row("The ledger's sum", "the run's age", sum(seconds.values()), age, "s", "equal"),
    ]


def measure() -> list[dict[str, object]]:
    names = ("rankup", *PEERS)
    with ThreadPoolExecutor(len(names)) as pool:
        (ours, ledger), *peers = pool.map(_play, names, [STAGGER_SECONDS * place for place in range(len(names))])
    shares = zip(PEERS, (share for share, _ in peers), strict=True)
    work = f"Goodput through {len(FAULTS)} faults"
    return [row(work, f"`{peer}`", 100 * ours, 100 * share, "%", "ahead") for peer, share in shares] + ledger
