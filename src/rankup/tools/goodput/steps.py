"""What the steps that a program printed say of each attempt."""

from __future__ import annotations

import bisect
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby, pairwise

from rankup.tools.results.metrics import Point, Series

_PAUSE = 3  # times the usual interval between two printed steps
_UNCOUNTED = "so steps that were done again count as training"


@dataclass(frozen=True)
class Steps:
    """One attempt's, in rising order, and when each was printed."""

    numbers: tuple[float, ...]
    times: tuple[float, ...]

    @property
    def seconds_each(self) -> float:
        """The usual time of one step; 0 if only one was printed."""
        rates = [(t2 - t1) / (n2 - n1) for (n1, t1), (n2, t2) in pairwise(zip(self.numbers, self.times, strict=True))]
        return statistics.median(rates) if rates else 0

    @property
    def resumed_from(self) -> float:
        """A program that prints every tenth step is taken to have begun ten before its first line."""
        stride = self.numbers[-1] - self.numbers[-2] if len(self.numbers) > 1 else 1
        return max(self.numbers[0] - stride, min(self.numbers[0] - 1, 0))

    @property
    def began(self) -> float:
        return self.times[0] - (self.numbers[0] - self.resumed_from) * self.seconds_each

    def time_of(self, step: float) -> float:
        """When that step was done, or would have been."""
        place = max(bisect.bisect_right(self.numbers, step) - 1, 0)
        return self.times[place] + (step - self.numbers[place]) * self.seconds_each

    def pauses(self) -> list[float]:
        """By how much each unusually long interval was longer than its steps."""
        usual = self.seconds_each
        spans = pairwise(zip(self.numbers, self.times, strict=True))
        intervals = [(t2 - t1, (n2 - n1) * usual) for (n1, t1), (n2, t2) in spans]
        return [taken - expected for taken, expected in intervals if taken > max(_PAUSE * expected, expected + 1)]


def with_step(metrics: Mapping[str, str]) -> dict[str, str]:
    """The metrics whose pattern has a group named `step`."""
    return {name: pattern for name, pattern in metrics.items() if "step" in re.compile(pattern).groupindex}


def by_attempt(series: Sequence[Series]) -> tuple[dict[int, Steps], list[str]]:
    """From the series that has most points; and a note for each part of it that cannot be believed."""
    longest = max(series, key=lambda each: len(each.points), default=None)
    timed = [point for point in longest.points if point.time] if longest else []
    if not (longest and timed):
        return {}, [f"no pattern in `metrics` gave a `(?P<step>...)`, {_UNCOUNTED}"]
    if any(after.attempt == before.attempt and after.step < before.step for before, after in pairwise(timed)):
        return {}, [f"the `step` of {longest.metric} falls within an attempt, as one of each epoch does, {_UNCOUNTED}"]
    whole = (point for point in timed if point.attempt not in longest.cut_attempts)
    found = {attempt: _rising(list(points)) for attempt, points in groupby(whole, lambda point: point.attempt)}
    return found, [f"the log lacks the first steps of an attempt, {_UNCOUNTED}"] if longest.cut_attempts else []


def _rising(points: list[Point]) -> Steps:
    """A progress bar prints one step many times, and the first of them counts."""
    kept = points[:1]
    for point in points:
        if point.step > kept[-1].step:
            kept.append(point)
    times = tuple(datetime.fromisoformat(point.time).timestamp() for point in kept)
    return Steps(tuple(point.step for point in kept), times)
