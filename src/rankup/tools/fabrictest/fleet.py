"""Choose the nodes that a search can test, and which of them belong together. Pure."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rankup.backends.kube import Object
from rankup.backends.kubernetes import fit, room
from rankup.backends.kubernetes.objects import label
from rankup.base.catalog.machines import INSTANCE_TYPE
from rankup.base.errors import InputError
from rankup.plan.model import Plan

_ZONE = "topology.kubernetes.io/zone"


@dataclass(frozen=True)
class Fleet:
    """The nodes to test, in groups that can be compared, and the job's other nodes with why not."""

    groups: list[list[str]]
    skipped: dict[str, str]


def choose(
    plan: Plan, spec: Object, nodes: list[Object], held: room.Held, only: Sequence[str], limit: int | None
) -> Fleet:
    """The nodes that would take a pod with `spec` right now: of `only` where given, and at most `limit`."""
    by_name = {node["metadata"]["name"]: node for node in nodes}
    if unknown := [name for name in only if name not in by_name]:
        raise InputError(f"the cluster has no node {unknown[0]}", "see `kubectl get nodes`")
    # A fast fabric ends at the zone's edge, and unlike machines differ in speed through no fault.
    keys = [INSTANCE_TYPE, _ZONE, *filter(None, (plan.job.topology, plan.tuning.topology))]
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    skipped, count = {}, 0
    for name in sorted(set(only) or by_name):
        node = by_name[name]
        plain = plan.gpus and not plan.machine.node_labels and not room.offered(node, plan.machine.gpu_resource)
        if not only and (plain or not room.is_selected(spec, node)):
            continue
        if reason := _obstacle(spec, node, held):
            skipped[name] = reason
        elif limit is None or count < limit:
            groups[tuple(label(node, key) for key in keys)].append(name)
            count += 1
    return Fleet(list(groups.values()), skipped)


def _obstacle(spec: Object, node: Object, held: room.Held) -> str | None:
    if not room.is_ready(node):
        return "not Ready"
    if node["spec"].get("unschedulable"):
        return "cordoned"
    if reason := fit.misfit(spec, node):
        return reason
    count, resource = room.slots(spec, node, held)
    return None if count else f"busy: other pods hold its {resource}"
