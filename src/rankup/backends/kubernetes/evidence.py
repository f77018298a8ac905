"""Gather what the cluster knows about a job, for `rankup.tools.diagnose` to reason about.

Objects come from a few paged lists. Logs cost a request per pod, so a large job's are read only once, only
their ends, and only for a sample of its pods when the supervisor has already named the node at fault. Rights
that the user lacks cost detail, never the answer.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

from rankup.backends import kube
from rankup.backends.kube import Client, Object
from rankup.backends.kubernetes import pods as pod_facts
from rankup.tools.diagnose.facts import Facts, conditions, containers, dig, name_of, when
from rankup.tools.diagnose.scan import Scanner

WHOLE_LOGS = 8  # pods whose logs are read from the start
SAMPLE = 32  # pods whose logs are read at all, where the fault is known or there is none
LINE_BUDGET = 200_000  # shared among the other pods
MIN_TAIL = 200
READERS = 16

_ADMISSIONS = (
    ("kueue.x-k8s.io/v1beta2", "Workload"),
    ("kueue.x-k8s.io/v1beta1", "Workload"),
    ("scheduling.volcano.sh/v1beta1", "PodGroup"),
)
_LIVE = "status.phase!=Succeeded,status.phase!=Failed"


def add_objects(client: Client, name: str, facts: Facts, since: str) -> None:
    """Add the events, nodes and queue entries around `facts.pods`, for the job `name` made at `since`."""
    facts.hosts.update({name_of(pod): pod["spec"]["nodeName"] for pod in facts.pods if pod["spec"].get("nodeName")})
    if facts.state in ("succeeded", "stopped"):
        return
    ours = re.compile(rf"{re.escape(name)}(-(launcher|master|worker|node|trainer))?(-\d+){{0,2}}(-\w{{5}})?")
    names = {name_of(pod) for pod in facts.pods}
    for event in _listed(client, kube.EVENTS, facts) or []:
        about = event["involvedObject"]
        found = ours.fullmatch(about.get("name", ""))
        # A run's id is another job's name plus five characters, so only pods may have that ending.
        related = found and (not found[4] or (about.get("kind") == "Pod" and (found[1] or found[3])))
        if (related or about.get("name") in names) and when(event) >= since[:19]:
            facts.events.append(event)
            if event.get("reason") == "Scheduled":
                facts.hosts.setdefault(about["name"], event.get("message", "").rpartition(" to ")[2])
    unplaced = [
        str(dig(conditions(pod), "PodScheduled", "message")) for pod in facts.pods if not pod["spec"].get("nodeName")
    ]
    if facts.state == "queued" or (facts.state == "pending" and not facts.hosts):
        facts.admissions = _admissions(client, name, facts)
    if unplaced or facts.state in ("running", "failed"):
        facts.nodes = _listed(client, kube.NODES, facts, quiet=not unplaced)
    if any("Insufficient" in message for message in unplaced):
        everyone = _listed(client, kube.PODS, facts, fields=_LIVE, everywhere=True)
        neighbours = _listed(client, kube.PODS, facts, fields=_LIVE) if everyone is None else everyone
        own = {pod["metadata"]["uid"] for pod in facts.pods}
        facts.neighbours = [pod for pod in neighbours or [] if pod["metadata"]["uid"] not in own]
    if facts.state == "failed" and facts.nodes is not None:
        events = _listed(client, kube.EVENTS, facts, fields="involvedObject.kind=Node", everywhere=True, quiet=True)
        facts.events += [event for event in events or [] if when(event) >= since[:19]]


def _listed(
    client: Client,
    resource: kube.Resource,
    facts: Facts,
    *,
    fields: str | None = None,
    everywhere: bool = False,
    quiet: bool = False,
) -> list[Object] | None:
    try:
        return client.list(resource, fields=fields, all_namespaces=everywhere)
    except kube.Forbidden:
        if not quiet:
            where = " in other namespaces" if everywhere else ""
            facts.notes.append(f"You may not list {resource.plural}{where}, so they were not looked at.")
        return None


def _admissions(client: Client, name: str, facts: Facts) -> list[Object]:
    owners = {dig(item, "metadata", "uid") for item in (facts.workload, *facts.pods)}
    for version, kind in _ADMISSIONS:
        if client.serves(version, kind):
            found = [
                item
                for item in _listed(client, client.resource(version, kind), facts) or []
                if name_of(item) == name
                or any(owner["uid"] in owners for owner in dig(item, "metadata", "ownerReferences") or [])
            ]
            if found:
                return found
    return []


@dataclass(frozen=True)
class _Read:
    pod: str
    container: str
    previous: bool
    tail: int | None

    @property
    def source(self) -> str:
        details = ["previous"] * self.previous + [f"last {self.tail} lines"] * bool(self.tail)
        return f"pod/{self.pod}/{self.container}" + (f" ({', '.join(details)})" if details else "")


def scan_logs(client: Client, facts: Facts, scanner: Scanner, supervised: bool) -> None:
    """Feed `scanner` the pods' logs, the likeliest culprits' in full."""
    started = [pod for pod in facts.pods if _logs_of(pod, supervised)]
    broken = [
        pod
        for pod in started
        if any(
            dig(status, "restartCount") or dig(status, "state", "terminated", "exitCode") for status in containers(pod)
        )
    ]
    if facts.state in ("queued", "pending") and not broken:
        return
    at = dig(facts.fault, "at")
    started.sort(key=lambda pod: _suspicion(pod, facts.indexes.get(name_of(pod)), at))
    if len(started) > SAMPLE and (at is not None or (facts.state != "failed" and not broken)):
        facts.notes.append(f"The logs of {SAMPLE} of the {len(started)} pods were read.")
        started = started[:SAMPLE]
    tail = max(LINE_BUDGET // max(len(started), 1), MIN_TAIL)
    reads = [
        _Read(name_of(pod), container, previous, None if place < WHOLE_LOGS else tail)
        for place, pod in enumerate(started)
        for container, previous in _logs_of(pod, supervised)
    ]
    unread = []
    for read, log in _fetch(client, reads):
        if isinstance(log, kube.ApiError):
            unread.append(f"{read.source}: {log.message}")
        else:
            scanner.scan(read.source, log, read.pod)
    if unread:
        facts.notes.append(f"{len(unread)} of {len(reads)} logs could not be read, such as {unread[0]}")


def _suspicion(pod: Object, index: int | None, at: int | None) -> tuple[bool, bool, str, int]:
    """Lowest for the node that the supervisor blames, then the launcher and node 0, then the first to fail."""
    ends = [dig(status, "state", "terminated") or {} for status in containers(pod)]
    failed_at = min((end.get("finishedAt") or "~" for end in ends if end.get("exitCode")), default="~")
    leads = (index is not None and index <= 0) or "launcher" in name_of(pod)
    return at is None or index != at, not leads, failed_at, index or 0


def _logs_of(pod: Object, supervised: bool) -> list[tuple[str, bool]]:
    """Containers worth reading, and whether it is their previous run: the main one, and others that failed."""
    found = []
    main = pod_facts.main_container(pod)
    for status in containers(pod):
        name, state = status["name"], status.get("state") or {}
        if dig(status, "lastState", "terminated", "exitCode"):
            found.append((name, True))
        wanted = name == main or not supervised or dig(state, "terminated", "exitCode")
        if wanted and ("running" in state or "terminated" in state):
            found.append((name, False))
    if not containers(pod) and dig(pod, "status", "phase") in ("Running", "Failed", "Succeeded"):
        found.append((main, False))
    return found


def _fetch(client: Client, reads: list[_Read]) -> Iterator[tuple[_Read, list[bytes] | kube.ApiError]]:
    """A few at a time, so that memory holds a few logs however many there are. The kubelet keeps 10 MiB of each."""

    def fetch(read: _Read) -> list[bytes] | kube.ApiError:
        try:
            return list(
                client.log(read.pod, container=read.container, tail=read.tail, previous=read.previous, timestamps=True)
            )
        except kube.ApiError as error:
            return error

    remaining = iter(reads)
    with ThreadPoolExecutor(READERS) as pool:
        while batch := list(islice(remaining, READERS)):
            yield from zip(batch, pool.map(fetch, batch), strict=True)


def last_lines(client: Client, facts: Facts) -> list[object]:
    """The newest line of the first and the last nodes, where programs print. It changes unless the run is silent."""
    running = sorted(filter(pod_facts.is_running, facts.pods), key=pod_facts.node_index)
    chosen = running if len(running) <= WHOLE_LOGS else running[: WHOLE_LOGS - 2] + running[-2:]
    reads = [_Read(name_of(pod), pod_facts.main_container(pod), False, 1) for pod in chosen]
    return [b"".join(log) if isinstance(log, list) else None for _, log in _fetch(client, reads)]
