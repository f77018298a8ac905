"""What the nodes add to the scheduler's message.

The scheduler gives only each node's first objection, so with tainted GPU nodes beside plain ones it says both
"untolerated taint" and "Insufficient nvidia.com/gpu". The nodes themselves tell which matters.
"""

from __future__ import annotations

import re
from collections import Counter

from rankup.base.formats import quantity
from rankup.tools.diagnose import scheduling
from rankup.tools.diagnose.facts import Facts, Object, dig, name_of

_ACCELERATOR = re.compile(r"gpu|/mig-|neuron|gaudi|/tpu")
_PLACEMENT = ("insufficient-gpus", "insufficient-resources", "selector-mismatch", "untolerated-taint")
_HOLDER_LABELS = (
    "rankup.dev/run",
    "jobset.sigs.k8s.io/jobset-name",
    "training.kubeflow.org/job-name",
    "batch.kubernetes.io/job-name",
)


def explain(cause: str, pod: Object, facts: Facts) -> tuple[str, list[str]]:
    """The true cause of `pod` not being placed, given the one that the message suggests, and notes on it."""
    wanted = _accelerators(pod)
    if facts.nodes is None or cause not in _PLACEMENT:
        return cause, _holders(wanted[0], None, facts) if wanted and cause == "insufficient-gpus" else []
    selected = [node for node in facts.nodes if _selects(pod, node)]
    if not selected:
        return "selector-mismatch", _labels(pod, facts.nodes)
    able = [node for node in selected if not wanted or _allocatable(node, wanted[0]) >= wanted[1]]
    if wanted and not able:
        most = max(_allocatable(node, wanted[0]) for node in selected)
        offer = f"no node offers more than {most}" if most else "no node offers any. Is its device plugin running?"
        return "insufficient-gpus", [
            f"Each pod asks for {wanted[1]} {wanted[0]}, and {offer.rstrip('.')}{'.' * bool(most)}"
        ]
    blocked = Counter(taint for node in able for taint in _untolerated(pod, node))
    usable = [node for node in able if not _untolerated(pod, node)]
    notes = [f"The taint {taint} keeps it off {_nodes(count)}." for taint, count in blocked.most_common(3)]
    if not usable or cause in ("selector-mismatch", "untolerated-taint"):
        return "untolerated-taint" if blocked else cause, notes
    if wanted and cause == "insufficient-gpus":
        total = sum(_allocatable(node, wanted[0]) for node in usable)
        size = f"Each pod asks for {wanted[1]} {wanted[0]}; {_nodes(len(usable))} that it may use offer {total} in all."
        return cause, [size, *_holders(wanted[0], {name_of(node) for node in usable}, facts), *notes]
    return cause, notes


def is_too_large(pod: Object, facts: Facts) -> bool:
    """Whether the pod's nodes have accelerators, but each fewer than it asks for. No wait cures that."""
    wanted = _accelerators(pod)
    if not wanted:
        return False
    offers = (_allocatable(node, wanted[0]) for node in facts.nodes or () if _selects(pod, node))
    return 0 < max(offers, default=0) < wanted[1]


def _accelerators(pod: Object) -> tuple[str, int] | None:
    return next(((name, count) for name, count in _requests(pod).items() if _ACCELERATOR.search(name)), None)


def _nodes(count: int) -> str:
    return f"{count} node" + "s" * (count != 1)


def _requests(pod: Object) -> Counter[str]:
    """The pod's devices. Only they have a slash in their name, and their limit is their request."""
    total: Counter[str] = Counter()
    for container in pod["spec"]["containers"]:
        asked = {**(dig(container, "resources", "limits") or {}), **(dig(container, "resources", "requests") or {})}
        total.update({name: int(quantity.parse(count)) for name, count in asked.items() if "/" in name})
    return +total


def _allocatable(node: Object, resource: str) -> int:
    return int(quantity.parse(dig(node, "status", "allocatable", resource) or 0))


def _selects(pod: Object, node: Object) -> bool:
    return not scheduling.missing_labels(pod["spec"], node) and scheduling.meets_affinity(pod["spec"], node)


def _untolerated(pod: Object, node: Object) -> list[str]:
    return [
        f"{taint['key']}={taint.get('value', '')}".rstrip("=") + f":{taint['effect']}"
        for taint in scheduling.untolerated(pod["spec"], node)
    ]


def _labels(pod: Object, nodes: list[Object]) -> list[str]:
    notes = []
    for key, value in (pod["spec"].get("nodeSelector") or {}).items():
        seen = sorted({found for node in nodes if (found := dig(node, "metadata", "labels", key)) is not None})
        if value not in seen:
            others = f"the nodes have {', '.join(seen[:6])}" if seen else "none has that label at all"
            notes.append(f"No node has {key}={value}; {others}.")
    return notes


def _holders(resource: str, nodes: set[str] | None, facts: Facts) -> list[str]:
    held: Counter[str] = Counter()
    for pod in facts.neighbours:
        node, labels = pod["spec"].get("nodeName"), dig(pod, "metadata", "labels") or {}
        if node and (nodes is None or node in nodes):
            owner = next((labels[key] for key in _HOLDER_LABELS if key in labels), name_of(pod))
            held[f"{pod['metadata']['namespace']}/{owner}"] += _requests(pod)[resource]
    largest = (+held).most_common()
    names = ", ".join(f"{owner} ({count})" for owner, count in largest[:5])
    more = f" and {len(largest) - 5} more" if len(largest) > 5 else ""
    return [f"{held.total()} are held by {names}{more}."] if largest else []
