"""The lead's watch over one running attempt: its time limits, its progress and its stragglers."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping

from rankup.agent.gang import faults, hangs, stragglers
from rankup.agent.gang.hangs import Standing
from rankup.agent.gang.rules import Rules
from rankup.agent.journal import Journal
from rankup.agent.protocol.events import Fault, LogEvent
from rankup.agent.protocol.messages import Report
from rankup.agent.protocol.vitals import Pace, Sign

_BLIND_SECONDS = 120  # after which an attempt that shows no collectives is taken to have none to show
_SHORTEST_PAUSE = hangs.SHORTEST / hangs.MARGIN  # a shorter one changes no limit
_PACE_SECONDS = 4


class Overseer:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._standing: Standing | None = None
        self._progress_at: float | None = None
        self._paces: dict[int, tuple[int, Pace]] = {}  # by rank, with its node
        self._compared_at = 0.0
        self._has_said_blind = False
        self.lines: list[LogEvent] = []  # for the lead to say

    def hear(self, node: int, report: Report) -> None:
        for pace in report.vitals.paces if report.vitals else ():
            self._paces[pace.rank] = (node, pace)

    def learn(self, journal: Journal, reports: Mapping[int, Report], now: float) -> Journal:
        """Call it once a beat, before `fault`. It returns the very same journal if there is nothing to add."""
        vitals = {node: report.vitals for node, report in reports.items() if report.vitals}
        before, self._standing = self._standing, None
        if len(vitals) < self._rules.nodes:  # a node that has just begun, or whose monitor is off, may be hard at work
            return journal
        standing = self._standing = Standing.of(vitals, min(reports[node].quiet for node in vitals))
        attempt = journal.attempts[-1]
        if standing.training is not None:
            self._progress_at = now - standing.still
            if attempt.training_from is None:
                began = max(attempt.started, round(now - standing.training, 3))
                journal = journal.amend_last(replace(attempt, training_from=began))
        has_resumed = before is not None and before.training is not None and standing.idle < before.idle
        if before and has_resumed and before.idle > max(_SHORTEST_PAUSE, 1.1 * journal.longest_pause):
            journal = replace(journal, longest_pause=before.idle)
        if standing.sign is not Sign.COLLECTIVES and now - attempt.started > _BLIND_SECONDS:
            self._say_blind(journal)
        return self._with_stragglers(journal, now)

    def _say_blind(self, journal: Journal) -> None:
        has_been_said = any(attempt.seconds > _BLIND_SECONDS for attempt in journal.attempts)
        if self._rules.finds_hangs and not (self._has_said_blind or has_been_said):
            self._has_said_blind = True
            message = (
                "the ranks show no collectives so far (that needs PyTorch 2.5 for NCCL, and 2.8 for gloo), so no "
                f"straggler is named, and a hang is {hangs.UNSURE // 60} idle minutes with no metric or output"
            )
            self.lines.append(LogEvent("notice", message))

    def _with_stragglers(self, journal: Journal, now: float) -> Journal:
        if now - self._compared_at < _PACE_SECONDS:
            return journal
        self._compared_at, attempt = now, journal.attempts[-1]
        found = stragglers.find(self._paces, attempt.stragglers)
        if not stragglers.differ(found, attempt.stragglers):
            return journal
        for each in found:
            if each.rank not in {known.rank for known in attempt.stragglers}:
                details = {"rank": each.rank, "at": each.node, "slowdown": each.slowdown}
                self.lines.append(LogEvent("straggler", each.words(), details))
        return journal.amend_last(replace(attempt, stragglers=found))

    def fault(self, journal: Journal, reports: Mapping[int, Report], now: float) -> Fault | None:
        """Why the attempt must end now, if it must."""
        rules, seconds = self._rules, now - journal.attempts[-1].started
        if rules.timeout and journal.seconds_run + seconds > rules.timeout:
            return faults.timed_out(rules.timeout)
        if rules.stall_timeout and seconds > rules.stall_timeout:
            quiet = min(report.quiet for report in reports.values())
            return faults.stalled(rules.stall_timeout) if quiet > rules.stall_timeout else None
        if rules.finds_hangs and self._standing:
            return hangs.find(self._standing, journal)
        return None

    def closed(self, journal: Journal) -> Journal:
        """The journal of an attempt that is about to end, with when it last made progress."""
        if self._progress_at is None or journal.running is None:
            return journal
        return journal.amend_last(replace(journal.running, training_until=round(self._progress_at, 3)))
