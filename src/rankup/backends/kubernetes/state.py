"""From a run's objects to its status. Pure, and the same for every kind.

The pods come first: the supervisor knows the outcome, and who failed first, long before a controller
writes a condition, and a controller that still has a sleeping pod never writes one.
"""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime

from rankup.backends.kubernetes import objects
from rankup.runs import Event, NodeStatus, Record, State, Status, cluster
from rankup.runs.cluster import LAUNCHER, Pod, View, Workload
from rankup.runs.cluster.event import CREATION_FAILURES
from rankup.runs.cluster.labels import KUEUE_QUEUE, NAME_LABEL

# With `retries`, a pod that was killed or taken away is replaced.
_REPLACED_CODES = (137, 143)
_REFUSED_FOR_GOOD = re.compile(r"ValidationError|is invalid|Invalid value")
# Longer than any submission takes from its anchor to its workload, an upload to a claim aside.
_SUBMISSION_SECONDS = 120


@dataclass(frozen=True)
class Snapshot:
    """What the cluster holds of one run. Any part may be missing: people delete things."""

    id: str
    record: Record
    anchor: View | None = None
    workload: Workload | None = None
    pods: list[Pod] = field(default_factory=list)
    events: list[cluster.Event] = field(default_factory=list)  # warnings about objects other than pods

    @property
    def gang(self) -> list[Pod]:
        """The pods of the run's nodes, replaced ones included."""
        return [pod for pod in self.pods if pod.in_gang]

    @property
    def size(self) -> int:
        """The number of nodes. Helm may have changed it since the record was written."""
        given = next((pod.spec.variable("NNODES") for pod in self.pods if pod.in_gang), "")
        return int(given) if given.isdecimal() else self.record.nodes

    @property
    def first(self) -> View | None:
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
        return self.first.created if self.first else None

    @property
    def ended(self) -> str:
        """The outcome, as JSON, that a client wrote on the anchor when it ended the run; else empty."""
        return self.anchor.annotation(objects.ENDED) if self.anchor else ""

    @property
    def submission(self) -> str:
        """The mark of the submitter whose anchor is stored; else empty."""
        return self.anchor.annotation(objects.SUBMISSION) if self.anchor else ""


@dataclass(frozen=True)
class _Verdict:
    state: State
    message: str
    exit_code: int | None = None
    fault: Event | None = None


def status(snapshot: Snapshot) -> Status:
    """How the run stands."""
    current = current_pods(snapshot)
    found = {index: pod.node_status for index, pod in current.items()}
    indexes = sorted({*range(snapshot.size), *found})
    nodes = tuple(found.get(index) or NodeStatus(index, "pending") for index in indexes)
    verdict = _outcome(snapshot, current, nodes) or _progress(snapshot, nodes)
    attempts = [event.get("attempt") for pod in snapshot.gang if (event := pod.last_event)]
    first = snapshot.first or View({})
    result = Status(
        id=snapshot.id,
        name=first.label(NAME_LABEL) or snapshot.record.name,
        state=verdict.state,
        attempt=max((number for number in attempts if isinstance(number, int)), default=0),
        exit_code=verdict.exit_code,
        message=verdict.message,
        fault=verdict.fault,
        kind=snapshot.record.kind,
        namespace=first.namespace,
        created=snapshot.created,
        nodes=nodes,
    )
    ends = [node.finished for node in nodes if node.finished]
    return dataclasses.replace(result, finished=max(ends)) if result.done and ends else result


def current_pods(snapshot: Snapshot) -> dict[int, Pod]:
    """Each node's newest pod."""
    ordered = sorted(snapshot.gang, key=lambda pod: (pod.created, pod.is_live))
    return {pod.index: pod for pod in ordered}


def seconds_since(timestamp: str | None) -> float:
    """The age of an RFC 3339 time."""
    return (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds() if timestamp else 0.0


def _outcome(snapshot: Snapshot, current: dict[int, Pod], nodes: tuple[NodeStatus, ...]) -> _Verdict | None:
    if snapshot.first is None:
        return _Verdict("stopped", "the run was removed")
    if snapshot.ended:
        written = json.loads(snapshot.ended)
        if written["state"] == "stopped" and any(pod.is_running for pod in current.values()):
            return _Verdict("running", "stopping")
        return _Verdict(written["state"], written["message"], written.get("exit_code"), written.get("fault"))
    reported, detail = snapshot.outcome or (None, "")
    deciding = nodes[:1] if nodes[0].index == LAUNCHER else nodes
    events = {index: event for index, pod in current.items() if (event := pod.last_event)}
    if stop := next((event for event in events.values() if event.get("state") == "stopped"), None):
        return _Verdict("stopped", stop["message"], fault=stop)
    if all(node.phase == "succeeded" for node in deciding) or reported == "succeeded":
        return _Verdict("succeeded", "", 0)
    closed = bool(reported or (snapshot.workload and snapshot.workload.has_failed_indexes))
    failed = [node for node in nodes if node.phase == "failed"]
    if final := [node for node in failed if _is_final(snapshot, node, node.index in events)]:
        return _first_failure(final, events)
    if closed and failed:
        return _first_failure(failed, events)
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
    who = "the launcher" if first.index == LAUNCHER else f"node {first.index}"
    return _Verdict("failed", f"{who} (pod {first.pod}) failed: {first.message}", first.exit_code)


def _never_starts(snapshot: Snapshot, nodes: tuple[NodeStatus, ...]) -> _Verdict | None:
    if all(node.pod for node in nodes):
        return None
    if (refusal := _refusal(snapshot)) and _REFUSED_FOR_GOOD.search(refusal):
        return _Verdict("failed", f"the controller refused the workload: {refusal}")
    uploading = any(pod.is_live and not pod.in_gang for pod in snapshot.pods)
    submitting = uploading or seconds_since(snapshot.created) < _SUBMISSION_SECONDS
    if snapshot.workload is None and not submitting and not any(pod.is_running for pod in snapshot.gang):
        return _Verdict("failed", "its pods were deleted, or its submission was cut short")
    return None


def _refusal(snapshot: Snapshot) -> str | None:
    """A controller that cannot make pods says so only in events, on the workload or on a Job under it."""
    names = (snapshot.id, f"{snapshot.id}-launcher", f"{snapshot.id}-node-0")
    own = [
        (event.last_seen, f"{event.reason}: {event.message}")
        for event in snapshot.events
        if event.about_name in names and event.reason in CREATION_FAILURES
        if event.happened_since(snapshot.created or "")
    ]
    return max(own)[1] if own else None


def _progress(snapshot: Snapshot, nodes: tuple[NodeStatus, ...]) -> _Verdict:
    gated = snapshot.gang and all(pod.spec.is_gated for pod in snapshot.gang)
    if snapshot.suspended or gated:
        queue = (snapshot.workload or snapshot.gang[0]).label(KUEUE_QUEUE)
        return _Verdict("queued", f"waiting for admission by the queue {queue}" if queue else "suspended")
    if all(node.phase in ("running", "succeeded") for node in nodes):
        return _Verdict("running", "")
    if message := next((node.message for node in nodes if node.message), None):
        return _Verdict("pending", message)
    if not all(node.pod for node in nodes) and (refusal := _refusal(snapshot)):
        return _Verdict("pending", refusal)
    workload = snapshot.workload
    if workload and workload.is_untouched and not snapshot.gang and seconds_since(snapshot.created) > 10:
        return _Verdict("pending", f"no controller has acted on the {workload.kind}; is its operator running?")
    return _Verdict("pending", "")
