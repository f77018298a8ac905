"""Name the ranks that hold the others back.

All ranks take the same time for a step, so one that spends a larger share of it on its own work is slower by the ratio
of the shares. Its victims wait more than usual, and so can never be named.
"""

from __future__ import annotations

import math
from typing import Mapping

from rankup.agent.journal import Straggler
from rankup.agent.protocol.vitals import Pace

LEAST_SLOWDOWN = 1.1
MOST_NAMED = 8

_LEAST_BUSY = 0.05  # ranks that nearly always have a collective under way say nothing of their own speed
_CLEARED_AT = 1.05  # once named, a rank stays so down to this slowdown, so that it does not come and go


def find(paces: Mapping[int, tuple[int, Pace]], before: tuple[Straggler, ...]) -> tuple[Straggler, ...]:
    """`paces` has each rank's node and pace. The slowest comes first."""
    if len(paces) < 2:
        return ()
    usual = sorted(pace.busy for _, pace in paces.values())[(len(paces) - 1) // 2]
    if usual < _LEAST_BUSY:
        return ()
    # Among many ranks, some stand out by chance alone. Among few, the usual share is itself uncertain.
    deviations = (2.5 + math.sqrt(2 * math.log(len(paces)))) * math.sqrt(len(paces) / (len(paces) - 1))
    named = {each.rank for each in before}
    found = []
    for rank, (node, pace) in paces.items():
        slowdown = pace.busy / usual
        noise = math.sqrt(max(usual * (1 - usual), 0.01) / max(pace.samples, 1))
        stands_out = slowdown >= LEAST_SLOWDOWN and pace.busy - usual > deviations * noise
        if stands_out or (rank in named and slowdown >= _CLEARED_AT):
            found.append(Straggler(rank, node, round(slowdown, 2)))
    return tuple(sorted(found, key=lambda each: -each.slowdown)[:MOST_NAMED])


def differ(found: tuple[Straggler, ...], before: tuple[Straggler, ...]) -> bool:
    """Whether the change is worth telling every node."""
    slowdowns = {each.rank: each.slowdown for each in before}
    if slowdowns.keys() != {each.rank for each in found}:
        return True
    return any(abs(each.slowdown / slowdowns[each.rank] - 1) > 0.1 for each in found)
