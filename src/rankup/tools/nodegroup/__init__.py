"""Templates for a group of accelerator nodes on EKS, and the commands that apply and remove them.

Everything here is text: no call is made to AWS. A tool is one module with a `build` function and one
row in `TOOLS`.
"""

from collections.abc import Callable
from dataclasses import replace

from rankup.base.errors import InputError
from rankup.tools.nodegroup import cloudformation, eksctl, karpenter, plugins
from rankup.tools.nodegroup.model import Bundle, NodeGroup

__all__ = ["TOOLS", "Bundle", "NodeGroup", "generate"]

TOOLS: dict[str, Callable[[NodeGroup], Bundle]] = {
    "cloudformation": cloudformation.build,
    "eksctl": eksctl.build,
    "karpenter": karpenter.build,
}


def generate(group: NodeGroup, tool: str = "cloudformation") -> Bundle:
    """The files and commands that give a cluster these nodes, device plugins included."""
    if tool not in TOOLS:
        raise InputError(f"there is no tool {tool!r}", hint=f"choose one of {', '.join(TOOLS)}")
    nodes, devices = TOOLS[tool](group), plugins.build(group)
    notes = [*nodes.notes, *devices.notes]
    if group.machine.fabric == "efa" and not group.has_efa:
        notes.append("these nodes have no EFA, so jobs on them need `fabric: tcp`")
    if group.reservation and not group.capacity_block and not group.placement_group:
        notes.append("if the reservation was made in a placement group, name it with --placement-group")
    return replace(
        nodes,
        files=nodes.files | devices.files,
        apply=nodes.apply + devices.apply,
        remove=devices.remove + nodes.remove,
        notes=notes,
    )
