"""Say where a run's time went."""

from __future__ import annotations

from typing import Unpack

from rankup.api.places import PathLike, Where
from rankup.api.runs import held
from rankup.base.errors import InputError
from rankup.runs import Run
from rankup.tools.goodput import steps
from rankup.tools.goodput.model import Goodput, measure
from rankup.tools.results.metrics import MetricReader


def goodput(run: Run | PathLike, **where: Unpack[Where]) -> Goodput:
    """The share of a run's paid time that ended up in the model, where the rest went, and what would win it back.

    `run` and `where` may be as for `attach`.

    Raises:
        InputError: the run has no journal of its attempts.
    """
    with held(run, where) as found:
        status, journal = found.status(), found.journal()
        if journal is None:
            why = status.gaps[0] if status.gaps else "no agent of it has started"
            raise InputError(f"{found.id} has no account of its time: {why}", f"`rankup status {found.id}` says more")
        stepped = steps.with_step(found.record.metrics)
        reader = MetricReader(stepped, status.attempts)
        for line in found.logs() if stepped else ():
            reader.feed(line)
        return measure(found.record, status, journal, reader.series())
