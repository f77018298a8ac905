"""`rankup init`."""

from __future__ import annotations

import json
from pathlib import Path

import click

from rankup.base.errors import InputError
from rankup.cli import common

_JOB = """\
# Try it here:    rankup run {file} --local
# On a cluster:   rankup run {file}
name: {name}
image: {image}
command: {command}  # what one rank runs
code: .  # shipped to every node, less what .gitignore names
nodes: {nodes}
{machine}
stall_timeout: auto  # a hang ends the attempt, and is laid to its rank
# env: {{LR: 1e-4}}
# mounts: {{/data: "pvc:my-claim"}}
# retries: 2
"""
_NO_MACHINE = "gpus: 0  # for GPUs, replace this with `machine:` and a name from `rankup machines`"
_GREETING = 'echo "hello from rank $RANK of $WORLD_SIZE"'


@click.command("init")
@click.argument("path", default="job.yaml", type=click.Path(path_type=Path))
@click.option("--image", default="pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime", help="The container image.")
@click.option("--machine", help="A name from `rankup machines`.")
@click.option("--nodes", type=click.IntRange(1), default=2, show_default=True, help="The number of nodes.")
@click.option("--force", is_flag=True, help="Replace an existing file.")
def command(path: Path, image: str, machine: str | None, nodes: int, force: bool) -> None:
    """Write a starter job file. It runs train.py or main.py, if one lies beside it.

    \b
    Example:
      rankup init --machine p5.48xlarge --nodes 4
    """
    from rankup.base.formats import files
    from rankup.plan import choices
    from rankup.spec import jobfile
    from rankup.spec.model import Job

    if path.exists() and not force:
        raise InputError("it exists already", "name another file, or pass --force", file=str(path))
    if machine:
        choices.machine(Job(machine=machine))
    script = next((name for name in ("train.py", "main.py") if path.with_name(name).exists()), None)
    text = _JOB.format(
        file=path.name if path.name.isprintable() else "FILE",
        name=jobfile.default_name(path),
        image=json.dumps(image),
        command=f"python {script}" if script else _GREETING,
        nodes=nodes,
        machine=f"machine: {machine}" if machine else _NO_MACHINE,
    )
    files.write(path, text.encode())
    common.note(f"wrote {path}; try it with: rankup run {path} --local")
