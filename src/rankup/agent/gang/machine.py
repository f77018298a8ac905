"""All of one agent's decisions. On the lead's node, the member and the lead talk here, with no link between them."""

from __future__ import annotations

from collections import deque
from dataclasses import replace

from rankup.agent.gang import actions, events
from rankup.agent.gang.lead import Lead
from rankup.agent.gang.member import Member
from rankup.agent.gang.rules import Rules
from rankup.agent.journal import Journal
from rankup.agent.protocol.events import CLOSE_JOB
from rankup.agent.protocol.messages import Identity, Phase, Report

OWN_PEER = 0  # the lead's number for its own node; links are numbered from 1

_FOR_THE_LEAD = (events.Joined, events.FromNode, events.NodeGone)


class Machine:
    """Call `begin` once, then `handle` for every event, with a `Tick` at least once a beat. `Exit` comes last."""

    def __init__(self, identity: Identity, rules: Rules, journal: Journal, now: float) -> None:
        self._identity = identity
        self.member = Member(identity.seat.node, rules, journal, now)
        self.lead = Lead(rules, journal, now) if identity.seat.node == rules.lead else None
        self._exit: actions.Exit | None = None  # the member's, held back while the lead is still needed

    def begin(self, now: float) -> list[object]:
        if self.lead is None:
            return [actions.Dial()]
        self.member.handle(events.Linked(), now)
        return self.handle(events.Joined(OWN_PEER, self._identity, Report(Phase.PREPARING, 0)), now)

    def handle(self, event: object, now: float) -> list[object]:
        """The actions that `event` calls for."""
        if self.lead is None:
            return self.member.handle(event, now)
        outward: list[object] = []
        inward = deque([event])
        while inward:
            for action in self._decide(self.lead, inward.popleft(), now):
                self._route(action, inward, outward)
        if self._exit and self.lead.may_exit(now):
            outward += self._last_actions(self.lead, self._exit)
        return outward

    def _decide(self, lead: Lead, event: object, now: float) -> list[object]:
        if isinstance(event, events.Tick):
            return self.member.handle(event, now) + lead.handle(event, now)
        return lead.handle(event, now) if isinstance(event, _FOR_THE_LEAD) else self.member.handle(event, now)

    def _route(self, action: object, inward: deque[object], outward: list[object]) -> None:
        if isinstance(action, actions.TellLead):
            inward.append(events.FromNode(OWN_PEER, action.message))
        elif isinstance(action, actions.TellNodes) and OWN_PEER in action.peers:
            inward.append(events.FromLead(action.message))
            if others := tuple(peer for peer in action.peers if peer != OWN_PEER):
                outward.append(actions.TellNodes(others, action.message))
        elif isinstance(action, actions.Exit):
            self._exit = action
        else:
            outward.append(action)

    def _last_actions(self, lead: Lead, leaving: actions.Exit) -> list[object]:
        if lead.must_close_job():
            leaving = replace(leaving, code=CLOSE_JOB)
        if lead.journal.verdict:  # it may have noted more gaps since its own node ended
            return [actions.Keep(lead.journal), leaving]
        return [leaving]
