"""What a backend gathers about a run, apart from its logs."""

from __future__ import annotations

from dataclasses import dataclass, field

from rankup.runs import lines
from rankup.runs.cluster import Event, Node, Pod, View, Workload
from rankup.runs.status import State


@dataclass
class Facts:
    """All that is optional: saved logs come with none of it, and a local run with no objects."""

    state: State | None = None
    message: str = ""  # the status line of the run
    fault: lines.Event | None = None
    released: bool = False  # whether rankup itself suspended the workload and ended the pods that were left
    procs: int | None = None  # ranks per node
    nodes_wanted: int | None = None
    sockets_wanted: bool = False
    indexes: dict[str, int] = field(default_factory=dict)  # each pod's node rank
    hosts: dict[str, str] = field(default_factory=dict)  # each pod's Kubernetes node
    stacks: list[dict[int, str]] = field(default_factory=list)  # samples taken some seconds apart
    silent: bool = False  # whether nothing was printed between the first sample and the last
    workload: Workload | None = None
    pods: list[Pod] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)  # of the run's objects and of its nodes
    admissions: list[View] = field(default_factory=list)  # Kueue's Workload or Volcano's PodGroup
    nodes: list[Node] | None = None  # None if they may not be listed
    neighbours: list[Pod] = field(default_factory=list)  # other pods that hold resources
    notes: list[str] = field(default_factory=list)  # what could not be gathered

    def pod_on(self, host: str) -> str:
        """The name of the run's pod on that Kubernetes node, or the empty string."""
        return next((pod for pod, placed_on in self.hosts.items() if placed_on == host), "")
