"""The gang's decisions: when an attempt starts, what a fault means, and when the run is over.

An attempt starts only once every seat is held by a node that has no ranks left and knows all that the lead knows. So
attempts cannot overlap, and a lead that was replaced cannot start one before it has learnt the journal back. A message
costs the same at any size; only the heartbeat looks at every node.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace
from typing import Any, Callable

from rankup.agent.gang import actions, bench, events, faults
from rankup.agent.gang.overseer import Overseer
from rankup.agent.gang.rules import Pulse, Rules, pause_before_next
from rankup.agent.journal import Journal, Waiting
from rankup.agent.protocol import messages
from rankup.agent.protocol.events import Fault, LogEvent, Reason
from rankup.agent.protocol.messages import Identity, Phase, Report

_REMINDER = 30  # seconds between lines that say whom the gang waits for
_WITH_RANKS = (Phase.RUNNING, Phase.DONE, Phase.HALTING)


class Stage(enum.Enum):
    GATHERING = "gathering"
    RUNNING = "running"
    GIVING_WAY = "giving way"
    OVER = "over"


@dataclass
class _Holder:
    """The agent in a seat."""

    peer: int
    identity: Identity
    report: Report
    heard: float

    @property
    def node(self) -> int:
        return self.identity.seat.node


class Lead:
    """Its own node is a member like any other."""

    def __init__(self, rules: Rules, journal: Journal, now: float) -> None:
        self.rules, self.journal, self.stage = rules, journal, Stage.GATHERING
        self._now = self._since = self._last_arrival = self._last_departure = self._reminded = now
        self._next_beat = self._not_before = now
        self._pulse = Pulse(rules, now)
        self._seats: dict[int, _Holder] = {}  # by node
        self._peers: dict[int, _Holder] = {}  # the same, by link
        self._arrived: set[int] = set()  # the nodes that are ready, or that are done while an attempt runs
        self._gone_for_good: set[int] = set()  # the nodes for which no pod runs or will come
        self._last_heard: dict[int, float] = {}  # of the nodes that were lost
        self._fences: dict[int, tuple[str, float]] = {}  # a lost agent's token, and when its ranks must have ended
        self._orphans_gone = now  # when any node that an earlier lead left behind must have ended its ranks
        self._asked: int | None = None  # the peer whose journal is on its way
        self._echo: tuple[float, Fault] | None = None
        self._overseer = Overseer(rules)
        self._actions: list[object] = []

    def handle(self, event: object, now: float) -> list[object]:
        """The actions that `event` calls for."""
        self._now, self._actions = now, []
        if self._pulse.has_just_woken(now):
            self._on_waking()
        _HANDLERS[type(event)](self, event)
        if len(self._arrived) == len(self.rules.seats):
            self._on_all_arrived()
        return self._actions

    def _on_waking(self) -> None:
        """The nodes are not to blame for the silence. But they may have gone to a new lead, so each must say again."""
        for holder in self._seats.values():
            holder.heard = self._now
        self._arrived.clear()
        self._not_before = max(self._not_before, self._now + 2 * self.rules.beat)

    # Seats

    def _on_joined(self, event: events.Joined) -> None:
        node = event.identity.seat.node
        before = self._seats.get(node)
        if before and before.identity.token == event.identity.token:
            self._drop(before, faults.lost(node))
        elif before:
            refusal = messages.Update(self.journal) if self.journal.verdict else messages.SeatTaken()
            self._actions += [actions.TellNodes((event.peer,), refusal), actions.DropNode(event.peer)]
            return
        holder = _Holder(event.peer, event.identity, event.report, self._now)
        self._seats[node] = self._peers[event.peer] = holder
        self._gone_for_good.discard(node)
        self._last_arrival = self._now
        token, cleared = self._fences.pop(node, (holder.identity.token, 0))
        if token != holder.identity.token:
            self._not_before = max(self._not_before, cleared)
        answer = messages.GiveWay() if self.stage is Stage.GIVING_WAY else messages.Update(self.journal)
        self._actions.append(actions.TellNodes((event.peer,), answer))
        self._on_report(holder, event.report)

    def _on_node_gone(self, event: events.NodeGone) -> None:
        holder = self._peers.get(event.peer)
        if holder is None:
            return
        if self._pulse.woke_lately(self._now):
            self._drop(holder, faults.silent(self.rules.lead, self.rules.frozen_after))
            return
        self._drop(holder, faults.lost(holder.node))
        if holder.report.phase is Phase.ENDED or not self.rules.pods_come_back:
            self._gone_for_good.add(holder.node)

    def _drop(self, holder: _Holder, fault: Fault) -> None:
        del self._seats[holder.node], self._peers[holder.peer]
        self._arrived.discard(holder.node)
        self._last_heard[holder.node] = holder.heard
        self._last_departure = self._now
        if self._asked == holder.peer:
            self._asked = None
        if holder.report.phase in _WITH_RANKS or self.stage is Stage.RUNNING:
            self._fences[holder.node] = (holder.identity.token, self._now + self._time_to_end_unseen(fault))
        self._actions.append(actions.DropNode(holder.peer))
        self._strike(fault)

    def _time_to_end_unseen(self, fault: Fault) -> float:
        """How long a lost node's ranks may still run. Its replacement must not write checkpoints beside them."""
        noticing = 3 * self.rules.beat
        if fault.reason == Reason.LOST:  # the agent has nearly always died, and its container with it
            return noticing + min(self.rules.fault_grace, self.rules.settle)
        last = self.journal.last
        return noticing + max(self.rules.fault_grace, self.rules.grace(last.fault) if last else 0)

    # Messages

    def _on_node_message(self, event: events.FromNode) -> None:
        if holder := self._peers.get(event.peer):
            holder.heard = self._now
            _MESSAGE_HANDLERS[type(event.message)](self, holder, event.message)

    def _on_report(self, holder: _Holder, report: Report) -> None:
        holder.report = report
        progress = self.journal.progress
        if report.progress == progress:
            self._overseer.hear(holder.node, report)
        awaited = Phase.DONE if self.stage is Stage.RUNNING else Phase.READY
        if report.phase is awaited and report.progress == progress:
            self._arrived.add(holder.node)
        else:
            self._arrived.discard(holder.node)
        if report.progress > progress and self._asked is None and self.stage is not Stage.OVER:
            self._asked = holder.peer
            self._actions.append(actions.TellNodes((holder.peer,), messages.WantJournal()))
        elif report.gap and (noted := self.journal.with_gap(report.gap)) is not self.journal:
            self.journal = noted
            self._tell_all(messages.Update(noted))

    def _on_offer(self, holder: _Holder, offer: messages.Offer) -> None:
        self._asked = None
        if offer.journal.progress <= self.journal.progress or self.stage is Stage.OVER:
            return
        last, ended = offer.journal.last, self._now - holder.report.waited
        if holder.report.phase is Phase.HALTING:
            ended = self._now
        self._record(replace(offer.journal, waiting=None), ended)
        self._orphans_gone = ended + self.rules.frozen_after + self._time_to_end_unseen(faults.ALL_LOST)
        if last and last.fault and last.fault.reason == Reason.FROZEN and last.fault.took_a_node:
            self._not_before = max(self._not_before, ended + self._time_to_end_unseen(last.fault))

    def _on_faulted(self, holder: _Holder, message: messages.Faulted) -> None:
        self._arrived.discard(holder.node)
        is_current = self.stage is Stage.RUNNING and message.attempt == self.journal.attempt
        if message.attempt is not None and not is_current:
            return
        if message.echo:
            self._echo = self._echo or (self._now, message.fault)
        else:
            self._strike(message.fault)

    # Attempts

    def _strike(self, fault: Fault) -> None:
        ends_the_wait = self.stage is Stage.GATHERING and self.rules.leaves_no_retry(fault)
        if self.stage is Stage.RUNNING or ends_the_wait:
            self._record(self.rules.after(self._overseer.closed(self.journal), fault, self._now), self._now)

    def _record(self, journal: Journal, ended: float) -> None:
        """Tell every node that an attempt or the run has ended. `ended` is when, by this node's clock."""
        self.journal, self._since, self._echo = journal, self._now, None
        self.stage = Stage.OVER if journal.verdict else Stage.GATHERING
        self._arrived.clear()
        self._tell_all(messages.Update(journal))
        pause = 0 if journal.verdict or journal.running else pause_before_next(journal)
        self._not_before = max(self._not_before, ended + pause)
        if ended + pause > self._now:
            message = f"the last attempts died young, so the next one starts in {pause:g} s"
            self._actions.append(actions.Say(LogEvent("pausing", message, {"seconds": pause})))

    def _on_all_arrived(self) -> None:
        unended = self.journal.running
        if self.stage is Stage.RUNNING:
            if self._echo is None:
                self._record(self._overseer.closed(self.journal).conclude(self._now, None), self._now)
        elif self.stage is Stage.GATHERING and unended:
            # It came from the history, and none of these nodes took part in it.
            lost = self.rules.after(self.journal, faults.ALL_LOST, unended.seen or unended.started)
            self._record(self.rules.recalled(lost), self._now)
        elif self.stage is Stage.GATHERING and self._now >= self._not_before and not self._may_have_orphans():
            if ended := self._ended_by_health():
                self._record(ended, self._now)
            else:
                self._start()

    def _ended_by_health(self) -> Journal | None:
        ready = (self._seats[node] for node in self._arrived if node >= 0)
        return bench.judge(self.journal, {each.identity.seat: each.report.ailment for each in ready}, self._now)

    def _may_have_orphans(self) -> bool:
        """Whether a pod was replaced while there was no lead to see it end. It may only have been cut off."""
        if self._now >= self._orphans_gone:
            return False
        before = self.journal.seats()
        others = (holder for holder in self._seats.values() if holder.node != self.rules.lead)
        return any(before.get(holder.node) != holder.identity.seat for holder in others)

    def _start(self) -> None:
        holders = [self._seats[node] for node in self.rules.seats]
        own = self._seats[self.rules.lead]
        others = [holder for holder in holders if holder is not own]
        addresses = {holder.node: holder.identity.address for holder in holders}
        if others:  # only they know under which address the lead can be reached
            addresses[own.node] = others[0].identity.lead_address
        hosts = tuple(each.identity.mpi_host or addresses[each.node] for each in holders if each.node >= 0)
        held_from = round(min(holder.heard - holder.report.waited for holder in holders), 3)
        self.journal = self.journal.begin(self._now, [holder.identity.seat for holder in holders], held_from)
        self.stage, self._orphans_gone = Stage.RUNNING, self._now
        self._overseer = Overseer(self.rules)
        self._arrived.clear()
        self._actions += [
            actions.TellNodes(tuple(holder.peer for holder in others), messages.Start(self.journal, addresses[0])),
            actions.TellNodes((own.peer,), messages.Start(self.journal, addresses[0], hosts)),
        ]

    def _tell_all(self, message: object) -> None:
        self._actions.append(actions.TellNodes(tuple(self._peers), message))

    # Time

    def _on_tick(self, event: events.Tick) -> None:
        if self._echo and self._now - self._echo[0] > self.rules.echo_wait:
            self._strike(self._echo[1])
        if self._now < self._next_beat:
            return
        self._next_beat = self._now + self.rules.beat
        self._drop_the_silent()
        if self.stage is Stage.RUNNING and self._echo is None:
            self._watch_attempt()
        waiting = self._watch_wait() if self.stage is Stage.GATHERING else None
        self._tell_all(messages.Beat(waiting))

    def _drop_the_silent(self) -> None:
        limit = self.rules.frozen_after
        others = [holder for holder in self._seats.values() if holder.node != self.rules.lead]
        silent = [holder for holder in others if self._now - holder.heard > limit]
        # When several nodes fall silent together and none is left, it is the lead that has been cut off.
        alone = bool(silent) and len(others) > 1 and all(self._now - each.heard > limit / 2 for each in others)
        for holder in silent:
            self._drop(holder, faults.silent(self.rules.lead if alone else holder.node, limit))

    def _watch_attempt(self) -> None:
        reports = {node: holder.report for node, holder in self._seats.items()}
        learnt = self._overseer.learn(self.journal, reports, self._now)
        if learnt is not self.journal:
            self.journal = learnt
            self._tell_all(messages.Update(learnt))
        while self._overseer.lines:
            self._actions.append(actions.Say(self._overseer.lines.pop(0)))
        if fault := self._overseer.fault(self.journal, reports, self._now):
            self._strike(fault)

    def _watch_wait(self) -> Waiting | None:
        """`start_timeout` counts neither the ranks' grace nor a pause."""
        rules = self.rules
        if any(holder.report.phase is Phase.HALTING for holder in self._seats.values()):
            self._since = self._now
        missing = [node for node in rules.seats if node not in self._arrived]
        absent = [node for node in missing if node not in self._seats]
        until = max(self._since, self._not_before) + rules.longest_wait(self.journal)
        if missing and self._now > until:
            self._strike(faults.not_ready(missing, rules.start_timeout))
            return None
        if absent and self._all_present_have_spoken() and (ended := self._ended_by_health()):
            self._record(ended, self._now)  # the others would be waited for in vain
            return None
        if absent and self._is_out_of_patience():
            self.stage = Stage.GIVING_WAY
            self._tell_all(messages.GiveWay())
            return None
        if missing and self._now - max(self._since, self._reminded) > _REMINDER:
            self._reminded = self._now
            details = {"missing": missing[: faults.NAMED]}
            self._actions.append(actions.Say(LogEvent("waiting", f"waiting for {faults.name_nodes(missing)}", details)))
        since = min((self._last_heard.get(node, self._since) for node in absent), default=self._since)
        resumes = self._not_before if self._not_before > self._now else None
        return Waiting(since, until, tuple(absent[: faults.NAMED]), len(absent), resumes)

    def _all_present_have_spoken(self) -> bool:
        """A new lead leaves time for the nodes that know the run's past to reach it."""
        has_settled = self._now - self._last_arrival > self.rules.linger
        return has_settled and len(self._arrived) == len(self._seats) and not self.journal.running

    def _is_out_of_patience(self) -> bool:
        """A gang that has trained keeps its nodes, and so does one whose nodes are still arriving."""
        patience = self.rules.patience
        return patience is not None and not self.journal.attempts and self._now - self._last_arrival > patience

    # Ending

    def _strays(self) -> bool:
        """Whether some other node's pod still runs, or is yet to be placed or made."""
        return len(self._gone_for_good - {self.rules.lead}) < len(self.rules.seats) - 1

    def may_exit(self, now: float) -> bool:
        """Once its own node has ended: after a verdict, the lead stays until the others have it and have gone."""
        verdict, rules = self.journal.verdict, self.rules
        if verdict is None:
            return True
        if len(self._seats) > 1:
            return now - self._since > rules.grace(verdict.fault) + 2 * rules.linger
        if self._strays() and now - self._since < rules.linger:
            return False
        # Closing the Job, like a launcher's end, deletes the pods that Kubernetes still takes for running.
        deletes_pods = self.must_close_job() or rules.lead < 0
        return not deletes_pods or now - self._last_departure > rules.settle

    def must_close_job(self) -> bool:
        """A stop needs no such help: it comes from a client, which ends the other pods and keeps their logs."""
        verdict = self.journal.verdict
        if not self.rules.in_job or verdict is None or verdict.state != "failed":
            return False
        own = self._seats.get(self.rules.lead)
        will_be_replaced = own is not None and own.report.phase is Phase.LEAVING and self.rules.pods_come_back
        return self._strays() or will_be_replaced


_HANDLERS: dict[type, Callable[[Lead, Any], None]] = {
    events.Tick: Lead._on_tick,
    events.Joined: Lead._on_joined,
    events.FromNode: Lead._on_node_message,
    events.NodeGone: Lead._on_node_gone,
}
_MESSAGE_HANDLERS: dict[type, Callable[[Lead, _Holder, Any], None]] = {
    messages.Report: Lead._on_report,
    messages.Offer: Lead._on_offer,
    messages.Faulted: Lead._on_faulted,
}
