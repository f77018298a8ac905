"""What one pod says about its node of a run, whichever controller made it."""

import re

from rankup.backends.kube import Object
from rankup.backends.kubernetes.objects import ROLE, annotation, label
from rankup.runs import Event, NodeStatus, parse_event
from rankup.tools.diagnose.facts import dig

LAUNCHER = -1

_NO_SUCH_IMAGE = re.compile(
    r"not found|manifest unknown|name unknown|does not exist|no match for platform"
    r"|access denied|denied:|unauthorized|403 forbidden|authorization failed|no basic auth credentials",
    re.IGNORECASE,
)
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff")
_BAD_IMAGE_NAMES = ("InvalidImageName", "ErrImageNeverPull")
_STARTING = ("ContainerCreating", "PodInitializing")


def is_node(pod: Object) -> bool:
    """Whether the pod belongs to the gang, unlike one that only copies files for the run."""
    return label(pod, ROLE) == "launcher" or _node_script_runner(pod) is not None


def is_live(pod: Object) -> bool:
    """Whether the pod holds its resources, or will once it is placed."""
    return dig(pod, "status", "phase") not in ("Succeeded", "Failed")


def is_running(pod: Object) -> bool:
    """Whether a command can be run in the pod."""
    return is_live(pod) and dig(_main_status(pod), "state", "running") is not None


def main_spec(pod: Object) -> Object:
    """The container that runs the node."""
    return _node_script_runner(pod) or pod["spec"]["containers"][0]


def main_container(pod: Object) -> str:
    """The name of the container that runs the node. Some operators insist on their own."""
    return str(main_spec(pod)["name"])


def variable(pod: Object, name: str) -> str:
    """A variable that the pod's spec gives literally. As in Kubernetes, the last entry wins."""
    values = [entry.get("value", "") for entry in main_spec(pod).get("env") or [] if entry["name"] == name]
    return str(values[-1]) if values else ""


def node_index(pod: Object) -> int:
    """The pod's node rank, found as the node script finds it; LAUNCHER for a pod that holds no ranks."""
    if "launcher" in (label(pod, ROLE), variable(pod, "RANKUP_ROLE")):
        return LAUNCHER
    candidates = (
        variable(pod, "NODE_RANK"),
        annotation(pod, "batch.kubernetes.io/job-completion-index"),
        variable(pod, "PET_NODE_RANK"),
        pod["metadata"]["name"].rpartition("-")[2],
    )
    return next((int(text) for text in candidates if text.isdecimal()), 0)


def last_event(pod: Object) -> Event | None:
    """The `finished` event that the supervisor left as the termination message."""
    event = parse_event(dig(_main_status(pod), "state", "terminated", "message") or "")
    return event if event and event["event"] == "finished" else None


def unpullable(pod: Object) -> str | None:
    """Why an image of the pod will never arrive. A slow or rate-limited registry is no such reason."""
    for status in _statuses(pod):
        waiting = dig(status, "state", "waiting") or {}
        reason, message = waiting.get("reason"), waiting.get("message", "")
        if reason in _BAD_IMAGE_NAMES or (reason in _PULL_FAILURES and _NO_SUCH_IMAGE.search(message)):
            return f"the image {status['image']} cannot be pulled: {_registry_answer(message, status['image'])}"
    return None


def node_status(pod: Object) -> NodeStatus:
    """The pod as a node of the run."""
    state = _main_status(pod).get("state") or {}
    ended = state.get("terminated") or {}
    phase, message = _phase(pod, state)
    return NodeStatus(
        index=node_index(pod),
        phase=phase,
        pod=pod["metadata"]["name"],
        host=pod["spec"].get("nodeName", ""),
        exit_code=ended.get("exitCode"),
        message=message,
        started=(state.get("running") or ended).get("startedAt"),
        finished=ended.get("finishedAt"),
    )


def _phase(pod: Object, state: Object) -> tuple[str, str]:
    status = pod.get("status") or {}
    ended = state.get("terminated")
    if status.get("phase") == "Failed" or (ended and ended["exitCode"]):
        return "failed", _failure(pod, ended or {})
    if ended or status.get("phase") == "Succeeded":
        return "succeeded", ""
    if "running" in state or (not state and status.get("phase") == "Running"):
        return "running", ""
    if not pod["spec"].get("nodeName"):
        unmet = (c for c in status.get("conditions") or [] if c["type"] == "PodScheduled")
        return "pending", next((c.get("message", "").partition(" preemption:")[0] for c in unmet), "")
    for container in _statuses(pod):
        waiting = dig(container, "state", "waiting") or {}
        if waiting and waiting.get("reason") not in _STARTING:
            phase = "pulling" if waiting.get("reason") in _PULL_FAILURES else "scheduled"
            return phase, unpullable(pod) or f"{waiting.get('reason')}: {waiting.get('message', '')}"
    # The kubelet says no more than ContainerCreating; nearly all of that time goes to the image.
    return ("pulling" if state else "scheduled"), ""


def _failure(pod: Object, ended: Object) -> str:
    if event := last_event(pod):
        return str(event["message"])
    if reason := dig(pod, "status", "reason"):
        return f"{reason}: {pod['status'].get('message', '')}".rstrip(": ")
    for status in dig(pod, "status", "initContainerStatuses") or []:
        if not ended and (code := dig(status, "state", "terminated", "exitCode")):
            return f"its init container {status['name']} exited with code {code}"
    if not ended:
        return "its pod failed"
    last_words = (ended.get("message") or "").strip().rpartition("\n")[2][:300]
    detail = last_words or (ended.get("reason", "") if ended.get("reason") != "Error" else "")
    return f"exited with code {ended['exitCode']}" + f" ({detail})" * bool(detail)


def _registry_answer(message: str, image: str) -> str:
    """Each layer of the runtime repeats the image's name in front of the registry's few words."""
    return message.rpartition(f'{image}": ')[2].removeprefix(f"{image}: ")


def _node_script_runner(pod: Object) -> Object | None:
    containers: list[Object] = pod["spec"]["containers"]
    mounting = (c for c in containers if any(m["mountPath"] == "/rankup" for m in c.get("volumeMounts", [])))
    return next(mounting, None)


def _main_status(pod: Object) -> Object:
    name = main_container(pod)
    return next((s for s in dig(pod, "status", "containerStatuses") or [] if s["name"] == name), {})


def _statuses(pod: Object) -> list[Object]:
    status = pod.get("status") or {}
    return [*(status.get("initContainerStatuses") or []), *(status.get("containerStatuses") or [])]
