"""`rankup nodegroup`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rankup.base.errors import InputError, Problem
from rankup.cli.common import format_option, note, print_json, show_problems

if TYPE_CHECKING:
    from rankup.tools.nodegroup import Bundle


@click.command("nodegroup")
@click.option("--machine", required=True, help="An AWS name from `rankup machines`.")
@click.option("--nodes", required=True, type=int, help="The number of nodes.")
@click.option(
    "--tool",
    type=click.Choice(["cloudformation", "eksctl", "karpenter"], case_sensitive=False),
    default="cloudformation",
    show_default=True,
    help="What will make them.",
)
@click.option("--efa/--no-efa", default=None, help="By default, EFA wherever the machine has it.")
@click.option("--name", help="The group's name; by default from the machine's.")
@click.option("--cluster", help="The EKS cluster; otherwise the commands read $CLUSTER.")
@click.option("--zone", help="The one availability zone, such as us-west-2b.")
@click.option("--subnet", help="The one private subnet.")
@click.option("--reservation", metavar="ID", help="A capacity reservation or Capacity Block to launch into.")
@click.option("--capacity-block", is_flag=True, help="The reservation is a Capacity Block.")
@click.option("--placement-group", help="An existing placement group, instead of a new one.")
@click.option("--node-role", help="Karpenter's node role; by default KarpenterNodeRole-CLUSTER.")
@click.option("--disk", type=int, default=500, show_default=True, help="The root volume in GiB.")
@click.option("--taint/--no-taint", default=True, help="Keep pods without accelerators off; on by default.")
@click.option("-o", "--output", metavar="FOLDER", help="Write all files there, with apply and remove scripts.")
@format_option()
def command(machine: str, nodes: int, tool: str, output: str | None, output_format: str, **more: Any) -> None:
    """Write an EKS node group with EFA, its device plugins, and the commands that apply and remove it.

    The template goes to stdout and the commands to stderr, unless -o is given. No call is made to AWS.

    \b
    Example:
      rankup nodegroup --machine p5.48xlarge --nodes 4 --cluster training --subnet subnet-0123abcd -o p5
      sh p5/p5-48xlarge.apply.sh
    """
    from rankup.api.nodegroups import node_group

    bundle = node_group(machine, nodes, tool=tool, **more)
    show_problems(Problem(text, severity="note") for text in bundle.notes)
    if output is not None:
        _write(bundle, Path(output))
    if output_format == "json":
        scripts = {"apply": bundle.apply_script, "remove": bundle.remove_script}
        print_json({"files": bundle.files, **scripts, "notes": bundle.notes})
    elif output is None:
        click.echo(bundle.template, nl=False)
        _show_commands(bundle)


def _show_commands(bundle: Bundle) -> None:
    """In subshells, so that a failure does not close the terminal they were pasted into."""
    (template, _), *others = bundle.files.items()
    saves = "".join(f"cat > {name} <<'EOF'\n{text}EOF\n" for name, text in others)
    note(f"\n# To apply, with the template saved as {template} (or let -o FOLDER write it all):")
    note(f"(\n{saves}{bundle.apply_script})\n\n# To remove:\n(\n{bundle.remove_script})")


def _write(bundle: Bundle, folder: Path) -> None:
    from rankup.base.formats import files

    stem = next(iter(bundle.files)).partition(".")[0]
    head = '#!/bin/sh\ncd "$(dirname "$0")" || exit\n'
    scripts = {
        f"{stem}.apply.sh": head + bundle.apply_script,
        f"{stem}.remove.sh": head + bundle.remove_script,
    }
    contents = {folder / name: text.encode() for name, text in (bundle.files | scripts).items()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        changed = [path for path, data in contents.items() if path.exists() and path.read_bytes() != data]
    except OSError as error:
        raise InputError(f"cannot write there: {error.strerror}", "name a folder", file=str(folder)) from None
    if changed:
        hint = "delete the group's old files, or choose another folder or --name"
        raise InputError("it exists with other contents, so nothing was written", hint, file=str(changed[0]))
    for path, data in contents.items():
        files.write(path, data)
        note(f"wrote {path}")
    apply, remove = (shlex.quote(str(folder / name)) for name in scripts)
    note(f"apply:  sh {apply}\nremove: sh {remove}")
