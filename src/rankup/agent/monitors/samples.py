"""What each rank's probe has last written down. `rankup.agent.hook.probe` is the writer."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass

from rankup.agent import stacks
from rankup.agent.protocol import local


@dataclass(frozen=True)
class Sample:
    """Times are by `time.monotonic`, and counts run from the rank's start."""

    time: float
    moved_at: float  # when its counts of collectives last changed
    samples: int
    waits: int  # the samples that found it inside a collective
    moves: int  # those that found its counts changed
    has_counts: bool
    is_waiting: bool
    is_long_work: bool  # whether it is saving, compiling or the like
    place: str  # changes when its main thread is in another function; empty while it makes progress
    group: int = 0  # its process group


def read(folder: str) -> dict[int, Sample]:
    """By rank. One that runs no Python, or has ended, has none."""
    site, found = local.site_path(folder), {}
    for rank, name in stacks.rank_files(site, "progress").items():
        with contextlib.suppress(OSError, ValueError), open(os.path.join(site, name)) as stream:
            found[rank] = _parse(stream.read(), os.getpgid(stacks.pid_of(name)))
    return found


def _parse(text: str, group: int) -> Sample:
    time, moved_at, samples, waits, moves, has_counts, is_waiting, is_long_work, place = text.split(" ", 8)
    return Sample(
        time=float(time),
        moved_at=float(moved_at),
        samples=int(samples),
        waits=int(waits),
        moves=int(moves),
        has_counts=has_counts == "1",
        is_waiting=is_waiting == "1",
        is_long_work=is_long_work == "1",
        place=place,
        group=group,
    )
