"""Describe a run on one HTML page."""

from __future__ import annotations

from rankup.api.why import why
from rankup.runs import Run
from rankup.tools.report import page
from rankup.tools.report.digest import Digest


def html_report(run: Run) -> str:
    """One self-contained page: outcome and cause, nodes and attempts, metrics, the fabric, and logs by rank."""
    diagnosis = why(run)
    status = run.status()
    return page.render(run.record, status, diagnosis, Digest(run.record, run.logs(), status.attempts))
