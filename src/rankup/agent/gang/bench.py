"""Which nodes are unfit to train, by what their health checks found."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping

from rankup.agent.gang import faults
from rankup.agent.journal import Journal, Seat
from rankup.agent.protocol.events import Fault, Reason
from rankup.agent.protocol.vitals import Ailment


def judge(journal: Journal, found: Mapping[Seat, Ailment | None], now: float) -> Journal | None:
    """The journal of a run that must end for its nodes' health. None if it need not, or if it is too early to say.

    `found` has the nodes that have been checked. What fails on all of them may be a mistake in the job or in its
    command, so a node is blamed only beside a healthy peer, or for what can only be its hardware.
    """
    sick = {seat: ailment for seat, ailment in sorted(found.items(), key=lambda item: item[0].node) if ailment}
    if not sick:
        return None
    if len(sick) == len(found):
        if len(found) < journal.nodes:
            return None
        first = next(iter(sick.values()))
        sick = {seat: ailment for seat, ailment in sick.items() if ailment.is_hardware}
        if not sick:
            message = f"no node passed the health check, so it may be the job that is wrong: on node 0, {first.text}"
            return journal.conclude(now, Fault(Reason.UNHEALTHY, message))
    benched = tuple(sick)
    return replace(journal.conclude(now, _fault(benched, sick[benched[0]])), benched=benched)


def _fault(benched: tuple[Seat, ...], ailment: Ailment) -> Fault:
    first, *others = (seat.node for seat in benched)
    message = f"node {first} failed its health check: {ailment.text}"
    if others:
        message += f"; so did {faults.name_nodes(others)}"
    if hosts := list(dict.fromkeys(seat.host for seat in benched if seat.host)):
        message += f". Run again with --exclude-nodes {','.join(hosts[: faults.NAMED])}"
    return Fault(Reason.UNHEALTHY, message, first)
