"""`rankup report`."""

from __future__ import annotations

from typing import Any

import click

from rankup.cli.common import format_option, place_options, print_json


@click.command("report")
@click.argument("run")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True),
    help="The file to write, or - for standard output. By default ID.html.",
)
@format_option()
@place_options
def command(run: str, output: str | None, output_format: str, **where: Any) -> None:
    """Write one HTML page about a run, and print its path.

    The page holds the outcome and its cause, a timeline of nodes and attempts, metric curves, the fabric's
    verdict and searchable logs by rank. It needs no network, and outlasts `rankup rm`.

    \b
    Example:
      rankup report bert -o bert.html
    """
    from rankup.api.report import html_report
    from rankup.api.runs import attach
    from rankup.base.formats import files

    found = attach(run, **where)
    page = html_report(found).encode(errors="replace")
    if output == "-":
        click.echo(page, nl=False)
        return
    path = output or f"{found.id}.html"
    files.write(path, page)
    if output_format == "json":
        print_json({"id": found.id, "path": path})
    else:
        click.echo(path)
