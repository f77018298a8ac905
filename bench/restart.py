"""From a killed rank to the next step. Each kill is its run's first, and the contenders take turns."""

import statistics
import sys
from pathlib import Path

from bench import row
from bench.contenders import PEERS, running
from bench.training import family
from support.cluster import until
from support.training import Training, standbys

ROUNDS = 3
OURS = {
    "the default launcher": ({}, 1),  # its job fields, and the processes that stand by
    "`launcher: direct`": ({"launcher": "direct"}, 0),
    "`warm_restart`": ({"warm_restart": True, "stall_timeout": "auto"}, 2),
}


def _strike(training: Training, rank: int, standing_by: int = 0) -> float:
    training.await_steps(25, timeout=120)
    if standing_by:
        until(lambda: len(standbys(training.steps()[-1].pid)) == standing_by, "the standbys")
    return training.strike("kill", rank, timeout=120)


def _megabytes(pid: int, kind: str) -> float:
    line = next(line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith(kind))
    return int(line.split()[1]) * 1024 / 1e6


def _memory_rows() -> list[dict[str, object]]:
    """Anonymous memory is what a process has for itself: the libraries' pages are shared with the running rank."""
    rows = []
    for label, (fields, count) in OURS.items():
        if not count:
            continue
        with running("rankup", **fields) as ours:
            ours.training.await_steps(25)
            rank = ours.training.steps()[-1].pid
            waiting = until(lambda rank=rank, count=count: (found := standbys(rank))[count - 1 :] and found)
            sizes = (_megabytes(pid, "RssAnon") for pid in (waiting[0], rank))
            rows.append(row(f"A standby's own memory, with {label}", "a running rank", *sizes, "MB", ""))
            commands = {pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in family(ours.process.pid)}
            agent = _megabytes(next(pid for pid, words in commands.items() if b"agent.pyz" in words), "VmRSS")
    return [*rows, row("The agent's resident memory, with every monitor on", None, agent, None, "MB", "")]


def measure() -> list[dict[str, object]]:
    seconds: dict[str, list[float]] = {name: [] for name in (*OURS, *PEERS)}
    for turn in range(ROUNDS):
        for label, (fields, standing_by) in OURS.items():
            with running("rankup", **fields) as ours:
                seconds[label].append(_strike(ours.training, turn % 2, standing_by))
        for peer in PEERS:
            with running(peer) as theirs:
                seconds[peer].append(_strike(theirs.training, turn % 2))
    print(seconds, file=sys.stderr)
    usual = {name: statistics.median(times) for name, times in seconds.items()}
    default, direct, warm = OURS
    best = min(PEERS, key=usual.__getitem__)
    pairs = [(default, "torchrun", "at most 1.15x"), (direct, "torchrun", "at most 1.1x")]
    pairs += [(warm, peer, "at most 0.25x" if peer == best else "") for peer in PEERS]
    rows = [
        row(f"Killed rank to the next step, with {ours}", f"`{peer}`", usual[ours], usual[peer], "s", target)
        for ours, peer, target in pairs
    ]
    return rows + _memory_rows()
