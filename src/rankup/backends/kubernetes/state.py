"""From a run's objects to its status. Pure, and the same for every kind.

The pods come first: the supervisor knows the outcome, and who failed first, long before a controller
writes a condition, and a controller that still has a sleeping pod never writes one.
"""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime

from rankup.backends.kube import Object
from rankup.backends.kubernetes import objects, pods
from rankup.backends.kubernetes.objects import annotation, label
from rankup.kinds.objects import KUEUE_QUEUE
from rankup.runs import Event, NodeStatus, Record, State, Status
from rankup.tools.diagnose.facts import dig

# With `retries`, a pod that was killed or taken away is replaced.
_REPLACED_CODES = (137, 143)
_CREATION_FAILURES = ("FailedCreate", "ValidationError", "MPIJobFailed", "JobCreationFailed")
_REFUSED_FOR_GOOD = re.compile(r"ValidationError|is invalid|Invalid value")
# Longer than any submission takes from its anchor to its workload, an upload to a claim aside.
_SUBMISSION_SECONDS = 120


@dataclass(frozen=True)
class Snapshot:
    """What the cluster holds of one run. Any part may be missing: people delete things."""

    id: str
    record: Record
    anchor: Object | None = None
    workload: Object | None = None
    pods: list[Object] = field(default_factory=list)
    events: list[Object] = field(default_factory=list)  # warnings about objects other than pods

    @property
    def gang(self) -> list[Object]:
        """The pods of the run's nodes, replaced ones included."""
        return [pod for pod in self.pods if pods.is_node(pod)]

    @property
    def size(self) -> int:
        """The number of nodes. Helm may have changed it since the record was written."""
        given = next((pods.variable(pod, "NNODES") for pod in self.pods if pods.is_node(pod)), "")
        return int(given) if given.isdecimal() else self.record.nodes

    @property
    def first(self) -> Object | None:
        """The object that speaks for the run."""
        return self.anchor or self.workload or next(iter(self.pods), None)

    @property
    def suspended(self) -> bool:
        """Whether the controller has been told to make no pods."""
        return bool(self.workload and objects.kind_of(self.record).suspended(self.workload))

    @property
    def outcome(self) -> tuple[State, str] | None:
        """How the controller says that the workload ended, and its message."""
        return objects.kind_of(self.record).outcome(self.workload) if self.workload else None

    @property
    def created(self) -> str | None:
        """When the run was submitted."""
        created: str | None = dig(self.first, "metadata", "creationTimestamp")
        return created


@dataclass(frozen=True)
class _Verdict:
    state: State
    message: str
    exit_code: int | None = None
    fault: Event | None = None


def status(snapshot: Snapshot) -> Status:
    """How the run stands."""
    current = current_pods(snapshot)
    found = {index: pods.node_status(pod) for index, pod in current.items()}
    indexes = sorted({*range(snapshot.size), *found})
    nodes = tuple(found.get(index) or NodeStatus(index, "pending") for index in indexes)
    verdict = _outcome(snapshot, current, nodes) or _progress(snapshot, nodes)
    attempts = [event.get("attempt") for pod in snapshot.gang if (event := pods.last_event(pod))]
    result = Status(
        id=snapshot.id,
        name=label(snapshot.first, objects.NAME) or snapshot.record.name,
        state=verdict.state,
        attempt=max((number for number in attempts if isinstance(number, int)), default=0),
        exit_code=verdict.exit_code,
        message=verdict.message,
        fault=verdict.fault,
        kind=snapshot.record.kind,
        namespace=dig(snapshot.first, "metadata", "namespace") or "",
        created=snapshot.created,
        nodes=nodes,
    )
    ends = [node.finished for node in nodes if node.finished]
    return dataclasses.replace(result, finished=max(ends)) if result.done and ends else result


def current_pods(snapshot: Snapshot) -> dict[int, Object]:
    """Each node's newest pod."""
    ordered = sorted(snapshot.gang, key=lambda pod: (pod["metadata"]["creationTimestamp"], pods.is_live(pod)))
    return {pods.node_index(pod): pod for pod in ordered}


def seconds_since(timestamp: str | None) -> float:
    """The age of an RFC 3339 time."""
    return (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds() if timestamp else 0.0


def _outcome(snapshot: Snapshot, current: dict[int, Object], nodes: tuple[NodeStatus, ...]) -> _Verdict | None:
    if snapshot.first is None:
        return _Verdict("stopped", "the run was removed")
    if ended := annotation(snapshot.anchor, objects.ENDED):
        written = json.loads(ended)
        if written["state"] == "stopped" and any(map(pods.is_running, current.values())):
            return _Verdict("running", "stopping")
        return _Verdict(written["state"], written["message"], written.get("exit_code"), written.get("fault"))
    reported, detail = snapshot.outcome or (None, "")
    deciding = nodes[:1] if nodes[0].index == pods.LAUNCHER else nodes
    events = {index: event for index, pod in current.items() if (event := pods.last_event(pod))}
    if stop := next((event for event in events.values() if event.get("state") == "stopped"), None):
        return _Verdict("stopped", stop["message"], fault=stop)
    if all(node.phase == "succeeded" for node in deciding) or reported == "succeeded":
        return _Verdict("succeeded", "", 0)
    closed = bool(reported or dig(snapshot.workload, "status", "failedIndexes"))
    failed = [node for node in nodes if node.phase == "failed"]
    if final := [node for node in failed if _is_final(snapshot, node, node.index in events)] or closed * failed:
        return _first_failure(final, events)
    if closed:
        return _Verdict("failed", detail or "a pod was deleted, and not replaced")
    return _never_starts(snapshot, nodes)


def _is_final(snapshot: Snapshot, node: NodeStatus, supervised: bool) -> bool:
    replaceable = snapshot.suspended or bool(snapshot.workload and snapshot.record.retries)
    return not replaceable or (supervised and node.exit_code not in _REPLACED_CODES)


def _first_failure(failed: list[NodeStatus], events: dict[int, Event]) -> _Verdict:
    """A node that died without a word outranks the others' report that it never came."""
    ordered = sorted(failed, key=lambda node: node.finished or "")
    first = ordered[0]
    for node in ordered:
        event = events.get(node.index)
        if event and (node is first or event.get("reason") != "start-timeout"):
            return _Verdict("failed", event["message"], event.get("code") or node.exit_code, event)
    who = "the launcher" if first.index == pods.LAUNCHER else f"node {first.index}"
    return _Verdict("failed", f"{who} (pod {first.pod}) failed: {first.message}", first.exit_code)


def _never_starts(snapshot: Snapshot, nodes: tuple[NodeStatus, ...]) -> _Verdict | None:
    if all(node.pod for node in nodes):
        return None
    if (refusal := _refusal(snapshot)) and _REFUSED_FOR_GOOD.search(refusal):
        return _Verdict("failed", f"the controller refused the workload: {refusal}")
    uploading = any(pods.is_live(pod) and not pods.is_node(pod) for pod in snapshot.pods)
    submitting = uploading or seconds_since(snapshot.created) < _SUBMISSION_SECONDS
    if snapshot.workload is None and not submitting and not any(map(pods.is_running, snapshot.gang)):
        return _Verdict("failed", "its pods were deleted, or its submission was cut short")
    return None


def _refusal(snapshot: Snapshot) -> str | None:
    """A controller that cannot make pods says so only in events, on the workload or on a Job under it."""
    names = (snapshot.id, f"{snapshot.id}-launcher", f"{snapshot.id}-node-0")
    own = [
        (when, f"{event['reason']}: {event.get('message', '')}")
        for event in snapshot.events
        if event["involvedObject"].get("name") in names and event.get("reason") in _CREATION_FAILURES
        if (when := event.get("lastTimestamp") or event["metadata"]["creationTimestamp"]) >= (snapshot.created or "")
    ]
    return max(own)[1] if own else None


def _progress(snapshot: Snapshot, nodes: tuple[NodeStatus, ...]) -> _Verdict:
    gated = snapshot.gang and all(pod["spec"].get("schedulingGates") for pod in snapshot.gang)
    if snapshot.suspended or gated:
        queue = label(snapshot.workload or snapshot.gang[0], KUEUE_QUEUE)
        return _Verdict("queued", f"waiting for admission by the queue {queue}" if queue else "suspended")
    if all(node.phase in ("running", "succeeded") for node in nodes):
        return _Verdict("running", "")
    if message := next((node.message for node in nodes if node.message), None):
        return _Verdict("pending", message)
    if not all(node.pod for node in nodes) and (refusal := _refusal(snapshot)):
        return _Verdict("pending", refusal)
    workload = snapshot.workload
    if workload and not workload.get("status") and not snapshot.gang and seconds_since(snapshot.created) > 10:
        return _Verdict("pending", f"no controller has acted on the {workload['kind']}; is its operator running?")
    return _Verdict("pending", "")
