"""The scheduler's rules for labels and taints, shared by the checks before a run and by `why`."""

from __future__ import annotations

from rankup.tools.diagnose.facts import Object, dig, name_of


def missing_labels(spec: Object, node: Object) -> list[str]:
    """The entries of a pod's node selector that the node lacks, as `key=value`."""
    labels = dig(node, "metadata", "labels") or {}
    return [f"{key}={value}" for key, value in (spec.get("nodeSelector") or {}).items() if labels.get(key) != value]


def meets_affinity(spec: Object, node: Object) -> bool:
    """Whether the node meets the pod's required node affinity."""
    labels = dig(node, "metadata", "labels") or {}
    required = dig(spec, "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    return not required or any(
        all(_meets(need, labels) for need in term.get("matchExpressions") or [])
        and all(_meets(need, {"metadata.name": name_of(node)}) for need in term.get("matchFields") or [])
        for term in required["nodeSelectorTerms"]
    )


def untolerated(spec: Object, node: Object) -> list[Object]:
    """The node's taints that keep the pod off it."""
    return [
        taint
        for taint in dig(node, "spec", "taints") or []
        if taint["effect"] != "PreferNoSchedule"
        and not any(_tolerates(toleration, taint) for toleration in spec.get("tolerations") or [])
    ]


def _meets(need: Object, labels: dict[str, str]) -> bool:
    value, values, operator = labels.get(need["key"]), need.get("values") or [], str(need["operator"])
    match operator:
        case "In" | "NotIn":
            return (value in values) == (operator == "In")
        case "Exists" | "DoesNotExist":
            return (value is not None) == (operator == "Exists")
    try:
        number, bound = int(value or ""), int(values[0])
    except (ValueError, IndexError):
        return False
    return number > bound if operator == "Gt" else number < bound


def _tolerates(toleration: Object, taint: Object) -> bool:
    """A part that the toleration leaves out matches anything; for the value, only under `Exists`."""
    same_place = all(toleration.get(part) in (None, "", taint[part]) for part in ("key", "effect"))
    return same_place and bool(
        toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", "")
    )
