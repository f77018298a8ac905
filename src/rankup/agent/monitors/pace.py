"""How much of its time each rank spends on work of its own. A straggler is the one that waits least."""

from __future__ import annotations

from collections import deque

from rankup.agent.monitors.samples import Sample
from rankup.agent.protocol.vitals import Pace

SLOT_SECONDS = 4
SLOTS = 10
_TRIMMED = 2  # slots at each extreme


class PaceMeter:
    """One rank's. A slot ends only when a collective does, so a pause of any length spoils one slot and no more."""

    def __init__(self, rank: int, first: Sample) -> None:
        self._rank, self._opened = rank, first
        self._slots: deque[tuple[float, int]] = deque(maxlen=SLOTS)  # the share of own work, and the samples

    def add(self, sample: Sample) -> None:
        opened = self._opened
        samples = sample.samples - opened.samples
        if samples > 0 and sample.moved_at - opened.time >= SLOT_SECONDS - 0.5:
            self._slots.append((1 - (sample.waits - opened.waits) / samples, samples))
            self._opened = sample

    def pace(self) -> Pace | None:
        """None until it has seen enough."""
        if len(self._slots) < SLOTS:
            return None
        usual = sorted(self._slots)[_TRIMMED:-_TRIMMED]
        share = sum(busy for busy, _ in usual) / len(usual)
        samples = sorted(count for _, count in self._slots)[SLOTS // 2] * len(usual)
        return Pace(self._rank, round(share, 3), samples)
