"""What a backend gathers about a run, apart from its logs. Kubernetes objects are as the API sends them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from rankup.runs import Event, State

Object = dict[str, Any]


@dataclass
class Facts:
    """All that is optional: saved logs come with none of it, and a local run with no objects."""

    state: State | None = None
    message: str = ""  # the status line of the run
    fault: Event | None = None
    released: bool = False  # whether rankup itself suspended the workload and ended the pods that were left
    procs: int | None = None  # ranks per node
    nodes_wanted: int | None = None
    sockets_wanted: bool = False
    indexes: dict[str, int] = field(default_factory=dict)  # each pod's node rank
    hosts: dict[str, str] = field(default_factory=dict)  # each pod's Kubernetes node
    stacks: list[dict[int, str]] = field(default_factory=list)  # samples taken some seconds apart
    silent: bool = False  # whether nothing was printed between the first sample and the last
    workload: Object | None = None
    pods: list[Object] = field(default_factory=list)
    events: list[Object] = field(default_factory=list)  # of the run's objects and of its nodes
    admissions: list[Object] = field(default_factory=list)  # Kueue's Workload or Volcano's PodGroup
    nodes: list[Object] | None = None  # None if they may not be listed
    neighbours: list[Object] = field(default_factory=list)  # other pods that hold resources
    notes: list[str] = field(default_factory=list)  # what could not be gathered


def dig(item: Any, *keys: str) -> Any:
    """A nested value, or None where the way to it is missing."""
    for key in keys:
        item = item.get(key) if isinstance(item, dict) else None
    return item


def name_of(item: Object) -> str:
    """The object's name."""
    return str(item["metadata"]["name"])


def containers(pod: Object) -> list[Object]:
    """The statuses of all of a pod's containers."""
    return [*(dig(pod, "status", "initContainerStatuses") or []), *(dig(pod, "status", "containerStatuses") or [])]


def conditions(item: Object | None) -> dict[str, Object]:
    """An object's conditions by type."""
    return {condition["type"]: condition for condition in dig(item, "status", "conditions") or []}


def is_suspended(workload: Object | None) -> bool:
    """Whether the controller of any kind has been told to make no pods."""
    return bool(dig(workload, "spec", "suspend") or dig(workload, "spec", "runPolicy", "suspend"))


def when(event: Object) -> str:
    """When an event was last seen, to the second."""
    seen = dig(event, "series", "lastObservedTime") or event.get("lastTimestamp") or event.get("eventTime")
    return str(seen or dig(event, "metadata", "creationTimestamp") or "")[:19]


def subject(event: Object) -> str:
    """What an event is about, as kubectl names it."""
    about = event["involvedObject"]
    return f"{about.get('kind', '').lower()}/{about.get('name', '')}"
