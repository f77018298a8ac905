"""`stall_timeout: auto`: tell a hang from a pause. A false restart is worse than a late one.

Only idle time counts: time in which no collective ends and no rank is seen at other work.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping

from rankup.agent.journal import Journal
from rankup.agent.protocol.events import Fault, Reason
from rankup.agent.protocol.vitals import Sign, Vitals

SHORTEST = 45  # seconds, while ranks wait in a collective
UNSURE = 600  # during start-up, and where no rank is known to wait
MARGIN = 3  # times the longest that this run has paused, or has taken to start
SPINNING = 4  # times as long for a rank that stays in one function but keeps the CPU or a disk busy

_NAMED = 4


@dataclass(frozen=True)
class Standing:
    """The whole gang's vitals. Times are in seconds before now."""

    sign: Sign
    still: float
    idle: float
    quiet: float  # since any rank printed
    training: float | None
    is_steady: bool
    waiting: int
    late: Mapping[int, int]  # the ranks that the others may be waiting for, and their nodes
    is_spinning: bool
    has_silent_rank: bool  # one that holds the GIL, and so cannot show whether it is saving

    @classmethod
    def of(cls, nodes: Mapping[int, Vitals], quiet: float) -> Standing:
        """Only the nodes with the best sign speak of progress: often one node alone prints the metrics."""
        every = nodes.values()
        sign = next(sign for sign in Sign if any(vitals.sign is sign for vitals in every))
        best = [vitals for vitals in every if vitals.sign is sign]
        still = min(vitals.still for vitals in best)
        worked = [vitals.idle for vitals in every if vitals.idle < vitals.still]
        absent = {rank: node for node, vitals in nodes.items() for rank in vitals.absent}
        silent = {rank: node for node, vitals in nodes.items() for rank in vitals.silent}
        return cls(
            sign=sign,
            still=still,
            idle=min([still, *worked]),
            quiet=quiet,
            training=max((vitals.training for vitals in best if vitals.training is not None), default=None),
            is_steady=any(vitals.is_steady for vitals in best),
            waiting=sum(vitals.waiting for vitals in every),
            late=absent or silent,
            is_spinning=any(vitals.is_spinning for vitals in every),
            has_silent_rank=bool(silent),
        )

    @property
    def culprit(self) -> int | None:
        return next(iter(self.late)) if self.waiting and len(self.late) == 1 else None


def patience(standing: Standing, journal: Journal) -> float:
    """The idle seconds that make a hang."""
    seconds = max(SHORTEST, MARGIN * journal.longest_pause)
    if standing.is_spinning:
        seconds *= SPINNING
    if not standing.is_steady:
        starts = (each.training_from - each.started for each in journal.attempts if each.training_from)
        seconds = max(seconds, MARGIN * max(starts, default=0))
    may_be_saving = standing.is_spinning and standing.has_silent_rank
    if may_be_saving or not (standing.is_steady and standing.waiting):
        seconds = max(seconds, UNSURE)
    return float(seconds * 2 ** _stalls_in_a_row(journal, standing.culprit))


def _stalls_in_a_row(journal: Journal, culprit: int | None) -> int:
    """What comes back at the same rank may be a pause that is longer than any that has been let finish."""
    count = 0
    for attempt in reversed(journal.attempts[-10:-1]):
        if not (attempt.fault and attempt.fault.reason == Reason.STALL and attempt.fault.rank == culprit):
            break
        count += 1
    return count


def find(standing: Standing, journal: Journal) -> Fault | None:
    """The hang, if this is one."""
    limit = patience(standing, journal)
    if standing.idle <= limit:
        return None
    seconds = f"{standing.still:.0f} s"
    if standing.sign is Sign.METRICS:
        return Fault(Reason.STALL, f"no rank has printed a metric for {seconds}")
    if not standing.waiting:  # ranks that wait for something outside the run, and say so, are left to it
        is_quiet = standing.quiet > limit
        return Fault(Reason.STALL, f"no rank has printed or made progress for {seconds}") if is_quiet else None
    if not standing.late:
        return Fault(Reason.STALL, f"every rank has waited in a collective for {seconds}")
    nodes = set(standing.late.values())
    node = min(nodes) if len(nodes) == 1 else None
    who = _name_ranks(sorted(standing.late))
    if node is not None:
        who += f" on node {node}"
    message = f"{who} never joined a collective in which the others have waited for {seconds}"
    return Fault(Reason.STALL, message, node, standing.culprit)


def _name_ranks(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    shown = ", ".join(map(str, ranks[:_NAMED]))
    return f"ranks {shown} and {len(ranks) - _NAMED} more" if len(ranks) > _NAMED else f"ranks {shown}"
