"""Whether a node can take a pod, by the scheduler's rules for labels, taints and capacity."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

from rankup.base.formats import quantity
from rankup.runs.cluster.node import Node, Taint
from rankup.runs.cluster.pod import Pod
from rankup.runs.cluster.spec import PodSpec, is_device
from rankup.runs.cluster.view import Object

Held = dict[str, dict[str, Fraction]]  # by node, and then by resource


@dataclass(frozen=True)
class Room:
    """How many more pods of one size a node can take."""

    pods: int
    scarcest: str  # the resource that runs out first


def misfit(spec: PodSpec, node: Node) -> str | None:
    """The first reason why even the empty node could not take the pod, worded to follow "3 nodes"."""
    if missing := missing_labels(spec, node):
        return f"without the label {missing[0]}"
    if not meets_affinity(spec, node):
        return "excluded by node affinity or `exclude_nodes`"
    for name, needed in spec.requests.items():
        offered = node.allocatable(name)
        if needed > offered:
            return f"with {show_amount(name, offered)} of the {show_amount(name, needed)} {name} needed"
    if taints := untolerated(spec, node):
        return f"with the taint {taints[0].key}"
    if node.is_cordoned:
        return "cordoned"
    return None


def selects(spec: PodSpec, node: Node) -> bool:
    """Whether the pod's selector and node affinity choose the node, whatever state it is in."""
    return not missing_labels(spec, node) and meets_affinity(spec, node)


def missing_labels(spec: PodSpec, node: Node) -> list[str]:
    """The entries of the pod's node selector that the node lacks, as `key=value`."""
    return [f"{key}={value}" for key, value in spec.node_selector.items() if node.labels.get(key) != value]


def meets_affinity(spec: PodSpec, node: Node) -> bool:
    """Whether the node meets the pod's required node affinity."""
    terms = spec.required_node_terms
    return terms is None or any(_meets_term(term, node) for term in terms)


def untolerated(spec: PodSpec, node: Node) -> list[Taint]:
    """The node's taints that keep the pod off it."""
    return [
        taint
        for taint in node.taints
        if taint.effect != "PreferNoSchedule" and not any(_tolerates(each, taint) for each in spec.tolerations)
    ]


def held(pods: Iterable[Pod]) -> Held:
    """What these pods, which are placed and have not ended, take from their nodes."""
    taken: Held = defaultdict(lambda: defaultdict(Fraction))
    for pod in pods:
        for name, amount in footprint(pod.spec).items():
            taken[pod.host][name] += amount
    return taken


def room(spec: PodSpec, node: Node, taken: Held) -> Room:
    """The room for such pods beside those that the node holds. Of two resources that run out, a device is named."""
    used = taken.get(node.name, {})
    counts = {}
    for name, needed in footprint(spec).items():
        if needed:
            free = node.allocatable(name) - used.get(name, 0)
            counts[name] = max(0, free // needed)
    scarcest = min(counts, key=lambda name: (counts[name], not is_device(name)))
    return Room(counts[scarcest], scarcest)


def footprint(spec: PodSpec) -> dict[str, Fraction]:
    """What one pod takes from a node or a quota: its requests, and one of the `pods` allowed."""
    return spec.requests | {"pods": Fraction(1)}


def show_amount(resource: str, amount: Fraction) -> str:
    """An amount as a manifest would write it."""
    if resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-"):
        return quantity.of_bytes(amount)
    return quantity.of_cores(amount)


def _meets_term(term: Object, node: Node) -> bool:
    fields = {"metadata.name": node.name}
    labels_match = all(_meets(need, node.labels) for need in term.get("matchExpressions") or [])
    return labels_match and all(_meets(need, fields) for need in term.get("matchFields") or [])


def _meets(need: Object, labels: dict[str, str]) -> bool:
    value = labels.get(need["key"])
    values = need.get("values") or []
    match need["operator"]:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
    try:
        number, bound = int(value or ""), int(values[0])
    except (ValueError, IndexError):
        return False
    return number > bound if need["operator"] == "Gt" else number < bound


def _tolerates(toleration: Object, taint: Taint) -> bool:
    """A key or an effect that the toleration leaves out matches any."""
    if toleration.get("key") not in (None, "", taint.key):
        return False
    if toleration.get("effect") not in (None, "", taint.effect):
        return False
    return bool(toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.value)
