"""`rankup goodput`."""

from __future__ import annotations

from typing import Any

import click

from rankup.base.formats import duration
from rankup.base.formats.terminal import safe
from rankup.cli.common import format_option, note, place_options, print_json, print_table


@click.command("goodput")
@click.argument("run")
@format_option()
@place_options
def command(run: str, output_format: str, **where: Any) -> None:
    """Show where a run's time went, and what would win most of it back.

    Goodput is the share of paid time, which is all but the wait in a queue, that ends up in the model.

    \b
    Example:
      rankup goodput gpt
    """
    from rankup.api.goodput import goodput
    from rankup.tools.goodput.model import MEANINGS

    found = goodput(run, **where)
    if output_format == "json":
        print_json(found.to_json())
        return
    share = "no node has been up yet" if found.share is None else f"{found.share:.1%} of the paid time was training"
    click.echo(safe(f"{found.id}: {share}\n"))
    rows = [
        (kind, None if spent is None else duration.show(spent), MEANINGS[kind]) for kind, spent in found.seconds.items()
    ]
    print_table(("SPENT", "TIME", "MEANS"), rows)
    for text in found.advice:
        click.echo(safe(f"\n{text}"))
    for text in found.notes:
        note(f"note: {text}")
