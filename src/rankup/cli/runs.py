"""The commands that look at a run, or end it: ls, status, logs, exec, stop and rm."""

from __future__ import annotations

import json
import sys
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from rankup.base.errors import InputError
from rankup.base.formats.terminal import safe
from rankup.cli.common import JobCommand, cluster_options, format_option, note, place_options, print_json, print_table

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from rankup.runs import Run, Status

_SHELL = ("sh", "-c", "command -v bash >/dev/null && exec bash; exec sh")

run_argument = click.argument("reference", metavar="RUN")
runs_argument = click.argument("references", metavar="RUN...", nargs=-1, required=True)


@click.command("ls")
@place_options
@format_option()
def ls(output_format: str, **cluster: Any) -> None:
    """List the namespace's runs, oldest first.

    \b
    Example:
      rankup ls -n training
    """
    from rankup.api import runs
    from rankup.base.formats import duration

    found = runs.ls(**cluster)
    if output_format == "json":
        print_json([one.to_json() for one in found])
    elif not found:
        note("There are no local runs." if cluster["local"] else "There are no runs in this namespace.")
    else:
        rows = [
            (
                s.id,
                s.state,
                _running(s),
                s.kind,
                s.attempt,
                s.exit_code,
                duration.show(duration.seconds_since(s.created)),
            )
            for s in found
        ]
        print_table(("ID", "STATE", "RUNNING", "KIND", "RESTARTS", "EXIT", "AGE"), rows)


@click.command("status")
@run_argument
@click.option("--all", "show_all", is_flag=True, help="List every node and every attempt.")
@place_options
@format_option()
def status(reference: str, show_all: bool, output_format: str, **cluster: Any) -> None:
    """Show how a run and its nodes stand. RUN is an id, a name for its newest run, or a saved folder.

    \b
    Example:
      rankup status gpt --format json
    """
    from rankup.api.places import backend
    from rankup.cli.status_view import print_status

    found = backend(reference, **cluster).status(reference)
    if output_format == "json":
        print_json(found.to_json())
    else:
        print_status(found, show_all)


@click.command("logs")
@run_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
@click.option("--rank", type=int, metavar="R", help="Only this rank's output.")
@place_options
@format_option()
def logs(reference: str, follow: bool, rank: int | None, output_format: str, **cluster: Any) -> None:
    """Print a run's output, each line under its rank. With --format json, one object a line.

    \b
    Example:
      rankup logs gpt -f --rank 0
    """
    from rankup.api.runs import attach
    from rankup.cli.output import Output

    run = attach(reference, **cluster)
    with Output(sys.stdout) as output:
        run.on_notice(output.note)
        in_blocks = follow and rank is None and output_format == "text"
        for line in run.output() if in_blocks else run.logs(follow, rank):
            if isinstance(line, str):
                output.write_text(line)
            elif output_format == "json":
                output.write_text(json.dumps({key: getattr(line, key) for key in line.__slots__}) + "\n")
            elif line.is_gap:
                output.note(f"warning: {line.text}", "yellow")
            else:
                output.write(line)
            if output.gone:
                break
        output.flush()


@click.command("exec", cls=JobCommand)
@run_argument
@click.option("--node", type=int, metavar="N", help="The node's number, 0 by default; -1 is a launcher pod.")
@click.option("--rank", type=int, metavar="R", help="The node that holds this rank.")
@cluster_options
def execute(reference: str, node: int | None, rank: int | None, command: list[str], **cluster: Any) -> int:
    """Run a command on one of a run's nodes, or open a shell there. Exits with the command's code.

    \b
    Example:
      rankup exec gpt --node 1 -- nvidia-smi
    """
    from rankup.api.places import backend
    from rankup.backends.kubernetes.control import NODE_SCRIPT

    if node is not None and rank is not None:
        raise InputError("--node and --rank both choose the node", "give one of them")
    run = backend(**cluster).find(reference)
    if rank is not None:
        node = run.node_of(rank)
    return run.exec(
        [*NODE_SCRIPT, "enter", *(command or _SHELL)],
        node=node or 0,
        stdin=sys.stdin.fileno() if sys.stdin else None,
        stdout=_unbuffered(sys.stdout.buffer),
        stderr=_unbuffered(sys.stderr.buffer),
        tty=bool(sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()),
    )


@click.command("stop")
@runs_argument
@cluster_options
@format_option()
def stop(references: tuple[str, ...], output_format: str, **cluster: Any) -> None:
    """Send a run's ranks SIGTERM, and wait until its GPUs are free. Its logs stay.

    \b
    Example:
      rankup stop gpt-x7k2p
    """
    from rankup.cli import progress

    found = _find_all(references, cluster)
    for run in found:
        run.stop()
        if output_format == "text":
            click.echo(safe(progress.outcome(run.status())))
    if output_format == "json":
        statuses = [run.status().to_json() for run in found]
        print_json(statuses if references[1:] else statuses[0])


@click.command("rm")
@runs_argument
@click.option("--history", is_flag=True, help="Also delete the run's history from its volume.")
@click.option(
    "--from", "source", metavar="pvc:NAME", help="With --history: the volume of a run that is already removed."
)
@place_options
@format_option()
def rm(references: tuple[str, ...], history: bool, source: str | None, output_format: str, **cluster: Any) -> None:
    """Delete all that a run made, its pods' logs included. Its history, and what it wrote to your volumes, stay.

    With --local, the history is all that a run has left, and it is deleted.

    \b
    Example:
      rankup rm gpt-x7k2p
    """
    removals = (
        _remove_histories(references, history, source, cluster) if source else _remove(references, history, cluster)
    )
    removed = []
    for run_id, notes in removals:
        removed.append(run_id)
        if output_format == "text":
            click.echo(f"{run_id} removed")
        for text in notes:
            note(f"note: {text}")
    if output_format == "json":
        print_json({"removed": removed})


def _remove(references: tuple[str, ...], history: bool, where: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    for run in _find_all(references, where):
        yield run.id, run.remove(history or where["local"])


def _remove_histories(
    ids: tuple[str, ...], history: bool, source: str, where: dict[str, Any]
) -> Iterator[tuple[str, list[str]]]:
    from rankup.api.places import backend
    from rankup.api.runs import check_id

    if not history:
        raise click.UsageError("--from deletes a history for good, so it needs --history too")
    for run_id in [check_id(each) for each in ids]:
        backend(**where).erase_from(source, run_id, None)
        yield run_id, []


def _find_all(references: tuple[str, ...], where: dict[str, Any]) -> list[Run]:
    """Before any is touched. A saved folder that has a run's name never stands for the run here."""
    from rankup.api.places import backend

    return [backend(**where).find(reference, unique=True) for reference in references]


def _running(found: Status) -> str:
    nodes = [node for node in found.nodes if node.index >= 0]
    return f"{sum(node.phase == 'running' for node in nodes)}/{len(nodes)}"


def _unbuffered(stream: BinaryIO) -> Callable[[bytes], None]:
    def write(data: bytes) -> None:
        stream.write(data)
        stream.flush()

    return write
