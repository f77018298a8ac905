"""Describe a run on one HTML page."""

from __future__ import annotations

from typing import Unpack

from rankup.api.places import PathLike, Where
from rankup.api.runs import held
from rankup.api.why import why
from rankup.base.secrets import Masker
from rankup.runs import Run
from rankup.tools.report import page
from rankup.tools.report.digest import Digest


def html_report(run: Run | PathLike, **where: Unpack[Where]) -> str:
    """One self-contained page: outcome and cause, nodes and attempts, metrics, the fabric, and logs by rank.

    `run` and `where` may be as for `attach`.
    """
    with held(run, where) as found:
        diagnosis, status, masker = why(found), found.status(), Masker(found.secret_values())
        lines = (line.masked(masker) for line in found.logs())
        return page.render(found.record, status, diagnosis, Digest(found.record, lines, status.attempts))
