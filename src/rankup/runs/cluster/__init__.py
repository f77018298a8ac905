"""Typed views of what a cluster shows, shared by status, preflight, doctor and diagnosis.

A view wraps one object as the API sent it. It makes no request, copies nothing and reads a field only when
asked, so wrapping a thousand pods costs almost nothing. A field that the object lacks reads as empty.
"""

from rankup.runs.cluster.container import ContainerStatus, Exit, Wait
from rankup.runs.cluster.event import Event
from rankup.runs.cluster.node import Node, Taint
from rankup.runs.cluster.pod import LAUNCHER, Pod
from rankup.runs.cluster.spec import PodSpec
from rankup.runs.cluster.view import Condition, Object, View, dig
from rankup.runs.cluster.workload import Workload

__all__ = [
    "LAUNCHER",
    "Condition",
    "ContainerStatus",
    "Event",
    "Exit",
    "Node",
    "Object",
    "Pod",
    "PodSpec",
    "Taint",
    "View",
    "Wait",
    "Workload",
    "dig",
]
