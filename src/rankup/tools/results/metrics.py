"""Numbers that a job's `metrics:` patterns find in its output."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from rankup.agent.monitors.nan import value_group
from rankup.base.errors import Problem
from rankup.base.formats.terminal import safe
from rankup.runs import AttemptStatus, LogLine
from rankup.runs.attempts import AttemptTracker

_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}(?:,[0-9]{3})+(?:\.[0-9]+)?")


@dataclass(frozen=True, slots=True)
class Point:
    """One value. `step` is what a group named `step` captured, or else its place in the series, from 1."""

    step: float
    value: float
    attempt: int = 0
    time: str = ""


@dataclass
class Series:
    """One metric as one rank printed it, over all attempts. Output of no rank makes a series for its node."""

    metric: str
    rank: int | None
    node: int | None
    points: list[Point] = field(default_factory=list)
    cut_attempts: set[int] = field(default_factory=set, repr=False)  # those whose first lines may be missing

    def summary(self) -> dict[str, float]:
        """Count, first, last, min, max and mean. The last three leave out NaN and infinities."""
        values = [point.value for point in self.points]
        finite = [value for value in values if math.isfinite(value)] or [math.nan]
        ends = {"count": len(values), "first": values[0], "last": values[-1]}
        mean = math.fsum(value / len(finite) for value in finite)
        return ends | {"min": min(finite), "max": max(finite), "mean": mean}


def number(text: str | None) -> float | None:
    """The number in captured text. A loose `(\\S+)` also takes punctuation, which is dropped."""
    bare = (text or "").strip().lstrip("([").rstrip(".,;:)]}%")
    try:
        return float(bare.replace(",", "") if _THOUSANDS.fullmatch(bare) else bare)
    except ValueError:
        return None


class MetricReader:
    """Reads a run's lines one at a time, so that a log of any size passes through once."""

    def __init__(self, metrics: Mapping[str, str], attempts: Sequence[AttemptStatus] = ()) -> None:
        self._patterns = {name: re.compile(pattern) for name, pattern in metrics.items()}
        self._groups = {name: value_group(pattern) for name, pattern in self._patterns.items()}
        self._series: dict[tuple[str, int | None, int | None], Series] = {}
        self._attempts = AttemptTracker(attempts)
        self._unreadable: Counter[str] = Counter()
        self._gaps: Counter[int | None] = Counter()  # in each node's log so far
        self._gaps_at_last_point: Counter[tuple[str, int | None, int | None]] = Counter()

    def feed(self, line: LogLine) -> None:
        """Take the first match of each pattern. Each redraw of a progress bar counts as a line."""
        if line.event:
            self._attempts.see(line)
            if line.is_gap:
                self._gaps[line.node] += 1
            return
        for text in map(safe, line.text.split("\r")):
            for name, pattern in self._patterns.items():
                if found := pattern.search(text):
                    self._add(name, found, line)

    def _add(self, name: str, found: re.Match[str], line: LogLine) -> None:
        value = number(found[self._groups[name]])
        if value is None:
            self._unreadable[name] += 1
            return
        key = (name, line.rank, line.node)
        if key not in self._series:
            self._series[key] = Series(*key)
        points = self._series[key].points
        step = number(found.groupdict().get("step"))
        if step is None or not math.isfinite(step):
            step = len(points) + 1
        attempt = self._attempts.attempt_of(line)
        if self._gaps[line.node] > self._gaps_at_last_point[key]:
            self._gaps_at_last_point[key] = self._gaps[line.node]
            if not points or points[-1].attempt != attempt:
                self._series[key].cut_attempts.add(attempt)
        points.append(Point(step, value, attempt, line.time))

    def series(self) -> list[Series]:
        """In the order of the metrics, then of nodes and ranks."""
        order = {name: index for index, name in enumerate(self._patterns)}
        return sorted(self._series.values(), key=lambda s: (order[s.metric], s.node or 0, s.rank or 0))

    def warnings(self) -> list[Problem]:
        """The patterns that found nothing, or something other than a number."""
        found = {name for name, _, _ in self._series}
        hint = "make the pattern's first group capture just the number, as in 'loss ([-+.e0-9]+)'"
        problems = []
        for name in self._patterns:
            if count := self._unreadable[name]:
                message = f"metric {name}: {count} of its matches held no number, and are left out"
                problems.append(Problem(message, hint, severity="warning"))
            elif name not in found:
                problems.append(Problem(f"metric {name}: no line of the output matches", severity="warning"))
        return problems


def series(lines: Iterable[LogLine], metrics: Mapping[str, str]) -> list[Series]:
    """Every series that `metrics` finds in `lines`."""
    reader = MetricReader(metrics)
    for line in lines:
        reader.feed(line)
    return reader.series()
