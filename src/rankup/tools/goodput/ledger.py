"""Cut a run's life into stretches, each of one kind, so that the seconds add up to its age by construction."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from rankup.agent.journal import Attempt, Journal
from rankup.tools.goodput.steps import Steps

Kind = Literal["queued", "starting", "training", "redone", "detecting", "restarting"]
KINDS: tuple[Kind, ...] = ("queued", "starting", "training", "redone", "detecting", "restarting")


@dataclass(frozen=True)
class Stretch:
    """Times are seconds since 1970. `attempt` is the one that it led up to, or was part of."""

    kind: Kind
    start: float
    end: float
    attempt: int

    @property
    def seconds(self) -> float:
        return self.end - self.start


class _Cutter:
    """Clocks differ, so a time that lies before the last cut, or after the end, is moved to there."""

    def __init__(self, start: float, end: float) -> None:
        self._at, self._end = start, max(start, end)
        self.stretches: list[Stretch] = []

    def until(self, time: float, kind: Kind, attempt: int) -> None:
        time = min(time, self._end)
        if time > self._at:
            self.stretches.append(Stretch(kind, self._at, time, attempt))
            self._at = time


def cut(created: float, first_up: float, end: float, journal: Journal, steps: Mapping[int, Steps]) -> list[Stretch]:
    """`first_up` is when the first of the run's present nodes started."""
    cutter, attempts = _Cutter(created, end), journal.attempts
    has_signs = bool(steps) or any(attempt.training_from for attempt in attempts)
    if not attempts:
        cutter.until(first_up, "queued", 0)
    for attempt in attempts:
        number = attempt.number
        is_first = attempt is attempts[0]
        if is_first or len(attempt.seats) >= journal.nodes:  # no node was held since the attempt before
            cutter.until(min(attempt.held_from or attempt.started, first_up if is_first else end), "queued", number)
        preparing: Kind = "starting" if is_first else "restarting"
        ended = attempt.ended or end
        trained = _trained(attempt, steps.get(number), ended) if has_signs else (attempt.started, ended)
        if trained is None:
            cutter.until(ended, preparing, number)
            continue
        cutter.until(trained[0], preparing, number)
        cutter.until(min(trained[1], _kept_until(number, steps, trained[1])), "training", number)
        cutter.until(trained[1], "redone", number)
        if attempt.fault:
            cutter.until(ended, "detecting", number)
    is_between_attempts = bool(attempts) and journal.verdict is None and journal.running is None
    cutter.until(end, "restarting" if is_between_attempts else "starting", journal.attempt)
    return cutter.stretches


def _trained(attempt: Attempt, steps: Steps | None, ended: float) -> tuple[float, float] | None:
    """Its first and its last progress. Printed steps tell the first best, and collectives may go on after the last."""
    began = steps.began if steps else attempt.training_from
    if began is None:
        return None
    signs = [time for time in (attempt.training_until, steps.times[-1] if steps else None) if time]
    last = max(signs) if signs and attempt.ended else ended
    return max(began, attempt.started), min(last, ended)


def _kept_until(attempt: int, steps: Mapping[int, Steps], last: float) -> float:
    """When the attempt did the last step that no later one had to do again."""
    resumed = [later.resumed_from for number, later in steps.items() if number > attempt]
    return steps[attempt].time_of(min(resumed)) if resumed and attempt in steps else last
