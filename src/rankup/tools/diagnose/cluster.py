"""What pod statuses, events and node conditions say of a death, as hits to weigh with those from the logs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from rankup.tools.diagnose.facts import Facts, Object, conditions, containers, dig, name_of, subject
from rankup.tools.diagnose.findings import Hit, deleted, stated
from rankup.tools.diagnose.scan import classify
from rankup.tools.diagnose.signatures import causes

# What a node's own events and conditions can prove about the pods on it.
_NODE_CAUSES = ("gpu-ecc", "gpu-off-bus", "nvlink-fabric-manager", "preemption")
_DELETED_WEIGHT = 47  # controllers delete pods too, so anything that a rank said comes first
_DELETED_BY_CONTROLLER = re.compile(r"Deleted pod: (\S+)")


def hits(facts: Facts) -> list[Hit]:
    """Everything that the cluster holds against the run's pods and their nodes."""
    found = [hit for pod in facts.pods for hit in _pod(pod)]
    found += [hit for event in facts.events for hit in _event(event, facts)]
    found += [hit for node in facts.nodes or [] for hit in _node(node, facts)]
    if facts.released:  # its own kills prove nothing
        return [hit for hit in found if not (hit.signature.cause == "host-oom" and hit.signature.weight)]
    return found + list(_deleted(facts))


def _said(source: str, text: str, pod: str) -> Iterator[Hit]:
    for signature, groups in classify(text):
        if signature.cause and not signature.rule and not causes()[signature.cause].pending:
            yield Hit(signature, source, None, text, pod, groups=groups)


def _pod(pod: Object) -> Iterator[Hit]:
    name, status = name_of(pod), pod.get("status") or {}
    source = f"pod/{name}"
    if status.get("reason"):
        text = f"Reason: {status['reason']}. {status.get('message', '')}"
        yield from _said(source, text, name)
        if re.match("OutOf|UnexpectedAdmissionError|NodeAffinity", status["reason"]):
            yield replace(stated("container-not-started", source, text, weight=80), pod=name)
    disruption = conditions(pod).get("DisruptionTarget")
    if disruption and disruption["status"] == "True":
        text = f"DisruptionTarget: {disruption.get('reason', '')}: {disruption.get('message', '')}"
        yield replace(stated("preemption", source, text), pod=name)
    for container in containers(pod):
        ended = dig(container, "state", "terminated") or dig(container, "lastState", "terminated")
        if not ended or not ended.get("exitCode"):
            continue
        text = f"container {container['name']} ended: {ended.get('reason', '')}, exit code {ended['exitCode']}"
        if ended.get("reason") in ("StartError", "ContainerCannotRun"):
            text += f": {ended.get('message', '')}"
            missing = re.search("executable file not found|no such file", text)
            cause = "command-not-found" if missing else "container-not-started"
            yield replace(stated(cause, source, text, weight=51), pod=name)
        elif (
            ended["exitCode"] == 137
            and ended.get("reason") == "Error"
            and not dig(pod, "metadata", "deletionTimestamp")
        ):
            yield from (replace(hit, text=text) for hit in _said(source, "exitcode: 137", name))
        yield from _said(source, text, name)


def _event(event: Object, facts: Facts) -> Iterator[Hit]:
    about, reason = event["involvedObject"], event.get("reason", "")
    text = f"{event.get('type', 'Normal')}  {reason}  {event.get('message', '')}"
    if about.get("kind") == "Node":
        pod = next((pod for pod, host in facts.hosts.items() if host == about.get("name")), "")
        yield from (hit for hit in _said(subject(event), text, pod) if pod and hit.signature.cause in _NODE_CAUSES)
    elif reason == "DeadlineExceeded" and not facts.released:
        yield stated("timeout", subject(event), text)
    elif reason not in ("FailedScheduling", "Unhealthy"):
        yield from _said(subject(event), text, about.get("name", "") if about.get("kind") == "Pod" else "")


def _node(node: Object, facts: Facts) -> Iterator[Hit]:
    pod = next((pod for pod, host in facts.hosts.items() if host == name_of(node)), None)
    for kind, condition in conditions(node).items() if pod else ():
        source, text = f"node/{name_of(node)}", f"{kind}={condition['status']}: {condition.get('message', '')}"
        found = [hit for hit in _said(source, text, pod or "") if hit.signature.cause in _NODE_CAUSES]
        if kind == "Ready" and condition["status"] != "True" and not found:
            found = [replace(stated("node-lost", source, text, weight=49), pod=pod or "")]
        yield from found


def _deleted(facts: Facts) -> Iterator[Hit]:
    """A pod that was stopped and is gone, and that no controller owns up to deleting."""
    there = {name_of(pod) for pod in facts.pods if not dig(pod, "metadata", "deletionTimestamp")}
    by_controller = {
        name for event in facts.events for name in _DELETED_BY_CONTROLLER.findall(event.get("message", ""))
    }
    stopped = {
        event["involvedObject"]["name"]: event
        for event in facts.events
        if event.get("reason") == "Killing" and event["involvedObject"].get("kind") == "Pod"
    }
    gone = sorted(stopped.keys() - there - by_controller)
    # Operators clean up all the workers at once, and say nothing.
    if len(gone) == 1 and any("launcher" not in name for name in there | by_controller):
        text = f"the pod is gone: {stopped[gone[0]].get('message', '')}"
        yield replace(deleted(f"pod/{gone[0]}", text, _DELETED_WEIGHT), pod=gone[0])
