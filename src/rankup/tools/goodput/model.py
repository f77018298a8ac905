"""The answer of `rankup goodput`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from rankup.agent.journal import Journal
from rankup.runs import Record, Status
from rankup.tools.goodput import advice, ledger, steps
from rankup.tools.goodput.ledger import KINDS, Stretch
from rankup.tools.results.metrics import Series

MEANINGS = {
    "queued": "no node was up",
    "starting": "before the first step, and after the last",
    "training": "steps that were kept, with their checkpoints and evaluations",
    "redone": "steps that a restart did again",
    "detecting": "from the last progress until the fault was found",
    "restarting": "from a fault until the next step",
}


@dataclass(frozen=True)
class Goodput:
    """Where a run's time went. `seconds` add up to its age; `redone` is None where no step was printed."""

    id: str
    share: float | None  # `training` over all but `queued`; None until a node is up
    seconds: dict[str, float | None]
    advice: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # what makes the figures less sure
    stretches: tuple[Stretch, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """What `--format json` prints."""
        return {"id": self.id, "share": self.share, "seconds": self.seconds, "advice": self.advice, "notes": self.notes}


def measure(record: Record, status: Status, journal: Journal, series: Sequence[Series]) -> Goodput:
    """`series` may hold any of the run's metrics."""
    stepped = steps.with_step(record.metrics)
    printed, step_notes = steps.by_attempt([each for each in series if each.metric in stepped])
    end = _end(status, journal)
    first_up = min((_seconds(node.started) for node in status.nodes if node.started), default=end)
    created = _seconds(status.created) if status.created else first_up
    stretches = ledger.cut(created, first_up, end, journal, printed)
    account = advice.Account(record, journal, stretches, printed)
    seconds: dict[str, float | None] = {kind: round(account.seconds(kind), 3) for kind in KINDS}
    if not printed:
        seconds["redone"] = None
    paid = sum(each.seconds for each in stretches if each.kind != "queued")
    share = round(account.seconds("training") / paid, 4) if paid else None
    notes = (*_doubts(journal, bool(printed), step_notes), *status.gaps)
    return Goodput(status.id, share, seconds, advice.give(account), notes, tuple(stretches))


def _end(status: Status, journal: Journal) -> float:
    if status.finished:
        return _seconds(status.finished)
    if journal.verdict:
        return journal.verdict.time
    return _seconds(status.seen) if status.seen else time.time()


def _doubts(journal: Journal, has_steps: bool, step_notes: list[str]) -> list[str]:
    if not journal.attempts:
        return []
    doubts = list(step_notes)
    if not has_steps and not any(attempt.training_from for attempt in journal.attempts):
        doubts.append("the ranks showed no collectives either, so all of each attempt counts as training")
    if journal.verdict and journal.verdict.fault:
        doubts.append("the steps since the last checkpoint count as training, although the run did not finish")
    return doubts


def _seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
