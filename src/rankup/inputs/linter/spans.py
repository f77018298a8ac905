"""Ranges of lines or offsets, which a file may hold thousands of, searched without going through them all."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate


class Spans:
    """Each range includes both its ends. Ranges may overlap."""

    def __init__(self, ranges: Iterable[tuple[int, int]]) -> None:
        ordered = sorted(ranges)
        self._firsts = [first for first, _ in ordered]
        self._furthest_so_far = list(accumulate((last for _, last in ordered), max))

    def overlap(self, first: int, last: int) -> bool:
        begun = bisect_right(self._firsts, last)
        return begun > 0 and self._furthest_so_far[begun - 1] >= first
