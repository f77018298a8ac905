"""Why a run's pods are not running yet: each gate is tried in the order that a pod passes them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from rankup.tools.diagnose import capacity
from rankup.tools.diagnose.facts import Facts, Object, conditions, containers, dig, is_suspended, name_of, subject, when
from rankup.tools.diagnose.findings import quote
from rankup.tools.diagnose.model import Diagnosis
from rankup.tools.diagnose.scan import classify
from rankup.tools.diagnose.signatures import causes

_STARTING = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff")
_REFUSALS = ("FailedCreate", "FailedCreatePod", "ValidationError", "JobCreationFailed", "MPIJobFailed")
_SETUP_FAILURES = {
    "FailedMount": "mount-failed",
    "FailedAttachVolume": "mount-failed",
    "FailedCreatePodSandBox": "container-not-started",
}
# The kubelet retries these by itself within seconds.
_PASSING = re.compile(r"failed to sync \w+ cache|not registered|object has been modified")


def diagnose_pending(facts: Facts) -> Diagnosis | None:
    """What holds the pods back, or None if nothing does but time."""
    gates = [_queued, _refused, _stuck_on_node, _unscheduled]
    if facts.state == "failed":
        gates = [*gates[1:], _never_started]
    return next((found for gate in gates for found in gate(facts)), None)


def _answer(cause: str, source: str, text: str, pod: Object | None = None) -> Diagnosis:
    row = causes()[cause]
    return Diagnosis(
        row.summary,
        cause,
        pod=name_of(pod) if pod else None,
        node=dig(pod, "spec", "nodeName"),
        evidence=(quote(source, None, text),),
        fix=row.fix,
        retry=row.retry,
    )


def _cause_of(text: str, default: str) -> str:
    found = [causes()[signature.cause] for signature, _ in classify(text) if signature.cause]
    best = max((cause for cause in found if cause.pending), key=lambda cause: cause.weight, default=None)
    return best.id if best else default


def _queued(facts: Facts) -> Iterator[Diagnosis]:
    workload = facts.workload
    suspended = is_suspended(workload)
    gated = [pod for pod in facts.pods if pod["spec"].get("schedulingGates")]
    held = [item for item in facts.admissions if dig(item, "status", "phase") == "Pending"]
    if not (suspended or gated or held):
        return
    holder = workload if suspended and workload else (gated or held)[0]
    queue = dig(workload or holder, "metadata", "labels", "kueue.x-k8s.io/queue-name")
    state = "is suspended" if suspended else "has a scheduling gate" if gated else "is pending"
    source = f"{holder.get('kind', 'pod').lower()}/{name_of(holder)}"
    answer = _answer("queue-waiting", source, state + (f", in the queue {queue}" if queue else ""))
    reasons = [
        quote(f"{item.get('kind', 'workload').lower()}/{name_of(item)}", None, condition["message"])
        for item in facts.admissions
        for kind, condition in conditions(item).items()
        if condition.get("message") and (condition["status"] == "False" or kind in ("Unschedulable", "Evicted"))
    ]
    notes: tuple[str, ...] = ()
    if suspended and not facts.admissions:
        notes = (
            "No queue has taken the job up. Is Kueue installed?"
            if queue
            else "It names no queue, so it waits until someone resumes it.",
        )
    yield replace(answer, evidence=(*reasons[:3], *answer.evidence), notes=notes)


def _refused(facts: Facts) -> Iterator[Diagnosis]:
    """A controller that cannot make a pod says so only in events, which outlive the trouble."""
    refusals = sorted((event for event in facts.events if event.get("reason") in _REFUSALS), key=when)
    if not refusals:
        return
    if facts.nodes_wanted:
        lacking = len({index for index in facts.indexes.values() if index >= 0}) < facts.nodes_wanted
    else:
        lacking = all(pod["metadata"]["creationTimestamp"][:19] <= when(refusals[-1]) for pod in facts.pods)
    if lacking:
        text = refusals[-1].get("message", "")
        yield _answer(_cause_of(text, "pod-refused"), subject(refusals[-1]), text)


def _stuck_on_node(facts: Facts) -> Iterator[Diagnosis]:
    placed = [pod for pod in facts.pods if pod["spec"].get("nodeName") and dig(pod, "status", "phase") == "Pending"]
    warnings: dict[str, list[Object]] = {}
    for event in sorted(facts.events, key=when):
        if event.get("type") == "Warning" and not _PASSING.search(event.get("message", "")):
            warnings.setdefault(subject(event), []).append(event)
    stuck = [found for pod in placed if (found := _pod_trouble(pod, warnings.get(f"pod/{name_of(pod)}", [])))]
    if not stuck:
        return
    first = stuck[0]
    alike = [found for found in stuck if found.cause == first.cause]
    if len(alike) > 1:
        yield replace(first, pod=None, node=None, notes=(f"{len(alike)} pods are held up alike.",))
        return
    others_run = any(dig(pod, "status", "phase") == "Running" for pod in facts.pods)
    at_fault = first.node and others_run and causes()[first.cause or ""].node
    yield replace(first, exclude_nodes=(first.node or "",) if at_fault else ())


def _pod_trouble(pod: Object, warnings: list[Object]) -> Diagnosis | None:
    source = f"pod/{name_of(pod)}"
    for status in containers(pod):
        waiting = dig(status, "state", "waiting") or {}
        if waiting.get("reason") and waiting["reason"] not in _STARTING:
            text = f"{waiting['reason']}: {waiting.get('message', '')}"
            if _PASSING.search(text):
                continue
            # Back-off messages leave out what the registry answered.
            pulls = [event["message"] for event in warnings if "Failed to pull" in event.get("message", "")]
            return _answer(_cause_of(text, "container-not-started"), source, (pulls or [text])[-1], pod)
    begun = any(dig(status, "state", "waiting") is None for status in containers(pod))
    if begun or dig(conditions(pod), "PodReadyToStartContainers", "status") == "True":
        return None
    for event in reversed(warnings):
        if default := _SETUP_FAILURES.get(event.get("reason", "")):
            return _answer(_cause_of(event["message"], default), source, event["message"], pod)
    return None


def _never_started(facts: Facts) -> Iterator[Diagnosis]:
    """Once a run has been given up, only events remain of the pods that held it back."""
    started = {subject(event) for event in facts.events if event.get("reason") == "Started"}
    for event in sorted(facts.events, key=when, reverse=True):
        text = event.get("message", "").partition(" preemption:")[0]
        waited = subject(event).startswith("pod/") and subject(event) not in started
        if waited and event.get("type") == "Warning" and (cause := _cause_of(text, "")):
            yield _answer(cause, subject(event), text)


def _unscheduled(facts: Facts) -> Iterator[Diagnosis]:
    refused = [
        (pod, str(condition.get("message", "")))
        for pod in facts.pods
        if (condition := conditions(pod).get("PodScheduled")) and condition["status"] == "False"
    ]
    if not refused:
        return
    # The commonest message; those of a gang scheduler's other pods only refer to it.
    text = Counter(text for _, text in refused).most_common(1)[0][0]
    pod = next(pod for pod, said in refused if said == text)
    text = text.partition(" preemption:")[0].partition(" no new claims")[0]
    cause, notes = capacity.explain(_cause_of(text, "too-few-nodes"), pod, facts)
    answer = replace(_answer(cause, f"pod/{name_of(pod)}", text, pod), notes=tuple(notes))
    if cause == "insufficient-gpus" and capacity.is_too_large(pod, facts):
        summary, fix = "No node has as many GPUs as one pod asks for.", "Lower `gpus:`, or add larger nodes."
        answer = replace(answer, summary=summary, fix=fix, retry="no")
    placed = sum(
        bool(other["spec"].get("nodeName")) and dig(other, "status", "phase") in ("Pending", "Running")
        for other in facts.pods
    )
    if placed:
        answer = replace(
            answer,
            summary=f"{answer.summary} Only part of the gang is placed: {placed} of {placed + len(refused)} pods "
            "hold their nodes while they wait for the rest.",
            fix=f"{answer.fix} With `queue:`, no pod starts until all fit.",
        )
    yield answer
