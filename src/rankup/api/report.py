"""Describe a run on one HTML page."""

from __future__ import annotations

from typing import Unpack

from rankup.api.places import PathLike, Where
from rankup.api.runs import held
from rankup.api.why import why
from rankup.base.secrets import Masker
from rankup.runs import Run
from rankup.tools.goodput.model import measure
from rankup.tools.report import page
from rankup.tools.report.digest import Digest


def html_report(run: Run | PathLike, **where: Unpack[Where]) -> str:
    """One self-contained page: outcome and cause, nodes and attempts, goodput, metrics, the fabric, and logs by rank.

    `run` and `where` may be as for `attach`.
    """
    with held(run, where) as found:
        diagnosis, status, masker = why(found), found.status(), Masker(found.secret_values())
        lines = (line.masked(masker) for line in found.logs())
        digest, journal = Digest(found.record, lines, status.attempts), found.journal()
        goodput = measure(found.record, status, journal, digest.series) if journal else None
        return page.render(found.record, status, diagnosis, digest, goodput)
