"""Whether nodes and quotas could ever hold a run's pods, by the scheduler's rules. Pure.

What other pods hold right now is left out: that passes, and `rankup why` reports it.
"""

from collections import Counter, defaultdict
from fractions import Fraction

from rankup.backends.kube import Object
from rankup.base.errors import Problem
from rankup.base.formats import quantity
from rankup.tools.diagnose import scheduling
from rankup.tools.diagnose.facts import dig


def requests(spec: Object) -> dict[str, Fraction]:
    """What the scheduler sets aside for a pod: its containers and sidecars, or else its largest init step."""
    total: dict[str, Fraction] = defaultdict(Fraction)
    starters = spec.get("initContainers") or []
    for container in [*spec["containers"], *(c for c in starters if c.get("restartPolicy") == "Always")]:
        for name, amount in _asked(container).items():
            total[name] += amount
    for container in starters:
        for name, amount in _asked(container).items():
            total[name] = max(total[name], amount)
    return dict(total)


def misfit(spec: Object, node: Object) -> str | None:
    """The first reason why the node cannot take the pod, worded to follow "3 nodes"."""
    if missing := scheduling.missing_labels(spec, node):
        return f"without the label {missing[0]}"
    if not scheduling.meets_affinity(spec, node):
        return "excluded by node affinity or `exclude_nodes`"
    for name, amount in requests(spec).items():
        offered = dig(node, "status", "allocatable", name) or "0"
        if amount > quantity.parse(offered):
            return f"with {_amount(name, quantity.parse(offered))} of the {_amount(name, amount)} {name} needed"
    if taints := scheduling.untolerated(spec, node):
        return f"with the taint {taints[0]['key']}"
    return "cordoned" if dig(node, "spec", "unschedulable") else None


def check_nodes(spec: Object, count: int, nodes: list[Object]) -> list[Problem]:
    """A warning if fewer than `count` nodes fit. Never an error, since clusters scale from zero."""
    reasons = Counter(misfit(spec, node) for node in nodes)
    fitting = reasons.pop(None, 0)
    if fitting >= count:
        return []
    others = "; ".join(f"{number} {reason}" for reason, number in reasons.most_common(3))
    found = f"only {fitting} of the {count} nodes needed exist" if fitting else "no node fits this job"
    return [
        Problem(
            found + f" (nodes: {others})" * bool(others),
            "it waits for the cluster to scale up; if none will, check `machine`, `gpus` and `nodes`",
            severity="warning",
        )
    ]


def check_quotas(spec: Object, count: int, quotas: list[Object]) -> list[Problem]:
    """A quota is applied pod by pod, so it would admit half a gang, which then holds its GPUs in vain."""
    needs = {name: amount * count for name, amount in requests(spec).items()} | {"pods": Fraction(count)}
    problems = []
    for quota in quotas:
        if dig(quota, "spec", "scopes") or dig(quota, "spec", "scopeSelector"):
            continue
        for key, limit in (dig(quota, "spec", "hard") or {}).items():
            name = key.removeprefix("requests.").removeprefix("count/")
            need, hard = needs.get(name, Fraction()), quantity.parse(limit)
            free = max(Fraction(), hard - quantity.parse(dig(quota, "status", "used", key) or "0"))
            asks = f"the job needs {_amount(name, need)} {name}, and the quota {quota['metadata']['name']}"
            if need > hard:
                problems.append(Problem(f"{asks} allows {limit}", "ask for less, or for a larger quota"))
            elif need > free:
                message = f"{asks} has {_amount(name, free)} left"
                problems.append(Problem(message, "its pods wait until others end", severity="warning"))
    return problems


def _asked(container: Object) -> dict[str, Fraction]:
    given = (dig(container, "resources", "limits") or {}) | (dig(container, "resources", "requests") or {})
    return {name: quantity.parse(amount) for name, amount in given.items()}


def _amount(name: str, amount: Fraction) -> str:
    in_bytes = name in ("memory", "ephemeral-storage") or name.startswith("hugepages-")
    return quantity.of_bytes(amount) if in_bytes else quantity.of_cores(amount)
