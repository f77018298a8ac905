"""What every Kubernetes object has: a name, labels and conditions."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

Object = dict[str, Any]  # a Kubernetes object or a piece of one, spelled as the API spells it


def dig(item: Any, *keys: str) -> Any:
    """A nested value, or None where the way to it is missing."""
    for key in keys:
        item = item.get(key) if isinstance(item, dict) else None
    return item


@dataclass(frozen=True)
class Condition:
    """One entry of an object's `status.conditions`."""

    type: str
    status: str  # "True", "False" or "Unknown"
    reason: str = ""
    message: str = ""
    since: str = ""  # when its status last changed, in RFC 3339

    @property
    def is_true(self) -> bool:
        return self.status == "True"

    @property
    def is_false(self) -> bool:
        return self.status == "False"


class View:
    """An object of any kind. `raw` is the object itself, which must not change while it is viewed."""

    def __init__(self, raw: Object) -> None:
        self.raw = raw
        self.metadata: Object = raw.get("metadata") or {}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @property
    def api_version(self) -> str:
        return self.raw.get("apiVersion") or ""

    @property
    def kind(self) -> str:
        return self.raw.get("kind") or ""

    @property
    def name(self) -> str:
        return self.metadata.get("name") or ""

    @property
    def namespace(self) -> str:
        return self.metadata.get("namespace") or ""

    @property
    def uid(self) -> str:
        return self.metadata.get("uid") or ""

    @property
    def reference(self) -> str:
        """The object as kubectl names it, such as `pod/gpt-0`."""
        return f"{self.kind.lower()}/{self.name}"

    @property
    def created(self) -> str:
        """When it was made, in RFC 3339."""
        return self.metadata.get("creationTimestamp") or ""

    @property
    def is_deleting(self) -> bool:
        """Whether it has been deleted, and has not gone yet."""
        return bool(self.metadata.get("deletionTimestamp"))

    @property
    def owner_uids(self) -> set[str]:
        return {owner["uid"] for owner in self.metadata.get("ownerReferences") or []}

    @property
    def labels(self) -> dict[str, str]:
        return self.metadata.get("labels") or {}

    @property
    def annotations(self) -> dict[str, str]:
        return self.metadata.get("annotations") or {}

    def label(self, key: str) -> str:
        """A label's value, or the empty string."""
        return self.labels.get(key) or ""

    def annotation(self, key: str) -> str:
        """An annotation's value, or the empty string."""
        return self.annotations.get(key) or ""

    @property
    def status(self) -> Object:
        return self.raw.get("status") or {}

    @property
    def phase(self) -> str:
        """`status.phase`, for the kinds that have one."""
        return self.status.get("phase") or ""

    @cached_property
    def conditions(self) -> dict[str, Condition]:
        """Its conditions, by type."""
        found = map(_condition, self.status.get("conditions") or [])
        return {condition.type: condition for condition in found}

    def holds(self, condition_type: str) -> bool:
        """Whether it has this condition, and the condition is true."""
        condition = self.conditions.get(condition_type)
        return condition is not None and condition.is_true

    def first_true(self, *condition_types: str) -> Condition | None:
        """The first of these conditions that is true."""
        return next((self.conditions[each] for each in condition_types if self.holds(each)), None)


def _condition(raw: Object) -> Condition:
    return Condition(
        type=raw.get("type") or "",
        status=raw.get("status") or "",
        reason=raw.get("reason") or "",
        message=raw.get("message") or "",
        since=raw.get("lastTransitionTime") or "",
    )
