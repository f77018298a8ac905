"""A Kubernetes node: what it offers, and whether it takes pods."""

from dataclasses import dataclass
from fractions import Fraction

from rankup.base.formats import quantity
from rankup.runs.cluster.spec import is_device
from rankup.runs.cluster.view import View, dig


@dataclass(frozen=True)
class Taint:
    """A mark that keeps pods off a node, unless they tolerate it."""

    key: str
    value: str
    effect: str

    def __str__(self) -> str:
        """As kubectl writes it."""
        if self.value:
            return f"{self.key}={self.value}:{self.effect}"
        return f"{self.key}:{self.effect}"


class Node(View):
    """One machine of the cluster."""

    @property
    def is_ready(self) -> bool:
        """Whether its kubelet answers and is well."""
        return self.holds("Ready")

    @property
    def is_cordoned(self) -> bool:
        return bool(dig(self.raw, "spec", "unschedulable"))

    @property
    def taints(self) -> list[Taint]:
        listed = dig(self.raw, "spec", "taints") or []
        return [Taint(taint["key"], taint.get("value", ""), taint["effect"]) for taint in listed]

    @property
    def devices(self) -> list[str]:
        """The GPUs, NICs and other extended resources that it advertises."""
        capacity = self.status.get("capacity") or {}
        return [name for name, count in capacity.items() if is_device(name) and count != "0"]

    def capacity(self, resource: str) -> Fraction:
        """How much of a resource it has, unhealthy devices included."""
        return quantity.parse(dig(self.status, "capacity", resource) or "0")

    def allocatable(self, resource: str) -> Fraction:
        """How much of a resource it offers to all pods together."""
        return quantity.parse(dig(self.status, "allocatable", resource) or "0")
