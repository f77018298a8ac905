"""How much of each node is free right now. Pure; `fit` answers whether a pod could ever fit."""

from collections import defaultdict
from fractions import Fraction

from rankup.backends.kube import Object
from rankup.backends.kubernetes import fit
from rankup.base.formats import quantity
from rankup.tools.diagnose.facts import dig

# The field selector of the pods that hold a part of some node.
HOLDING = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"

Held = dict[str, dict[str, Fraction]]  # node, resource, amount


def held(pods: list[Object]) -> Held:
    """What pods that match HOLDING have taken from each node."""
    taken: Held = defaultdict(lambda: defaultdict(Fraction))
    for pod in pods:
        for name, amount in (fit.requests(pod["spec"]) | {"pods": Fraction(1)}).items():
            taken[pod["spec"]["nodeName"]][name] += amount
    return taken


def offered(node: Object, resource: str, field: str = "allocatable") -> Fraction:
    """How much of a resource the node advertises."""
    return quantity.parse(dig(node, "status", field, resource) or "0")


def is_ready(node: Object) -> bool:
    """Whether its kubelet answers and is well."""
    conditions = dig(node, "status", "conditions") or []
    return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)


def is_selected(spec: Object, node: Object) -> bool:
    """Whether the pod's selector and node affinity choose the node, whatever state it is in."""
    choice = {key: spec[key] for key in ("nodeSelector", "affinity") if key in spec}
    return fit.misfit(choice | {"containers": []}, {"metadata": node["metadata"]}) is None


def slots(spec: Object, node: Object, taken: Held) -> tuple[int, str]:
    """How many more such pods the node has room for, and the resource that runs out first."""
    used = taken.get(node["metadata"]["name"], {})
    needs = fit.requests(spec) | {"pods": Fraction(1)}
    counts = [((offered(node, name) - used.get(name, 0)) // need, name) for name, need in needs.items() if need]
    count, name = min(counts, key=lambda entry: (max(0, entry[0]), "/" not in entry[1]))
    return max(0, count), name
