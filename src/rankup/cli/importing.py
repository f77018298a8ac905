"""`rankup import`."""

from __future__ import annotations

import dataclasses
import os

import click

from rankup.base.errors import InputError
from rankup.cli.common import JobCommand, format_option, note, print_json, show_problems


@click.command("import", cls=JobCommand)
@click.argument("file")
@click.option("--select", metavar="[KIND/]NAME", help="The workload, if the file holds several.")
@click.option("-o", "--output", metavar="PATH", help="Write the job file there; it must not exist yet.")
@format_option()
def command(file: str, select: str | None, output: str | None, output_format: str, command: list[str]) -> None:
    """Print the shortest job file that means the same as a training manifest.

    FILE holds an MPIJob, PyTorchJob, JobSet, TrainJob, Volcano Job, Job, StatefulSet or Pods, or is a
    madengine config; `-` is standard input. All that was changed or could not be carried is listed on
    stderr. COMMAND is what one rank runs, for a manifest that does not show it.

    \b
    Examples:
      rankup import mpijob.yaml -o job.yaml
      helm template train ./chart | rankup import -
      rankup import pytorchjob.yaml -- python train.py
    """
    from rankup.api.importing import import_job
    from rankup.base.formats import files

    if output and os.path.lexists(output):
        raise InputError("it exists already", "delete it, or choose another name", file=output)
    imported = import_job(file, command=command, select=select)
    if output:
        files.write(output, imported.text.encode())
    if output_format == "json":
        keys = ("file", "line", "severity", "message", "hint")
        notes = [{key: dataclasses.asdict(each)[key] for key in keys} for each in imported.notes]
        print_json({"job": imported.fields, "notes": notes})
        return
    if not output:
        click.echo(imported.text, nl=False)
    show_problems(imported.notes)
    if output:
        note(f"wrote {output}")
