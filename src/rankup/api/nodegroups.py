"""Node groups."""

from typing import Any

from rankup.base.catalog import machines
from rankup.base.errors import InputError
from rankup.base.formats import names
from rankup.tools.nodegroup import Bundle, NodeGroup, generate


def node_group(machine: str, nodes: int, *, tool: str = "cloudformation", **options: Any) -> Bundle:
    """The files and commands that give an EKS cluster these nodes. `options` are the command's flags."""
    found = machines.find(machine)
    if found is None:
        near = names.nearest(machine, (known.name for known in machines.machines() if known.cloud == "aws"))
        hint = f"did you mean {near}?" if near else "`rankup machines` lists them"
        raise InputError(f"there is no machine {machine!r} in the catalogue", hint)
    if machine.strip().lower() == found.hyperpod_name:
        hint = f"for plain EC2 nodes, write {found.name}"
        raise InputError(f"{found.hyperpod_name} nodes are made by SageMaker HyperPod, not by a node group", hint)
    return generate(NodeGroup(found, nodes, **options), tool)
