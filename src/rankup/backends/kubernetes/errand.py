"""A small pod that lives for one errand, because only a pod can read or write a volume."""

import contextlib
import time
from collections.abc import Iterator

from rankup.backends.kube import PODS, Client, Object
from rankup.base.errors import ClusterError
from rankup.runs.cluster import Pod

CONTAINER = "errand"
LIFETIME_SECONDS = 6 * 3600  # in case the client dies before it can delete the pod

_START_SECONDS = 900
_NOBODY = 65534
_AS_THE_RUN = ("serviceAccountName", "securityContext", "imagePullSecrets", "tolerations")


def spec(node: Pod, volume: Object, mount: Object) -> Object:
    """It asks for no GPUs, and borrows the image and identity of a node's pod, which the cluster is known to admit."""
    main = node.spec.main
    made = _spec(main["image"], _same_user(main.get("securityContext") or {}), volume, mount)
    if main.get("imagePullPolicy") == "Never":
        made["containers"][0]["imagePullPolicy"] = "Never"
    return {key: node.spec.raw[key] for key in _AS_THE_RUN if key in node.spec.raw} | made


def standalone(image: str, volume: Object, mount: Object, as_nobody: bool) -> Object:
    """With no run to borrow from. `as_nobody` suits the strictest Pod Security level, and can read shared files."""
    context: Object = {"allowPrivilegeEscalation": False, "seccompProfile": {"type": "RuntimeDefault"}}
    if as_nobody:
        context |= {"runAsNonRoot": True, "runAsUser": _NOBODY, "capabilities": {"drop": ["ALL"]}}
    return _spec(image, context, volume, mount)


def _spec(image: str, security_context: Object, volume: Object, mount: Object) -> Object:
    size = {"cpu": "500m", "memory": "256Mi"}
    idle = {
        "name": CONTAINER,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["sh", "-c", f"trap exit TERM; sleep {LIFETIME_SECONDS} & wait"],
        "resources": {"requests": size, "limits": size},
        "securityContext": security_context,
        "volumeMounts": [mount],
    }
    return {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "containers": [idle], "volumes": [volume]}


@contextlib.contextmanager
def running(client: Client, metadata: Object, spec: Object, purpose: str) -> Iterator[str]:
    """The pod's name, once it runs. `purpose` completes "the pod that ..."."""
    name = metadata["name"]
    try:
        client.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        deadline = time.monotonic() + _START_SECONDS
        while not (pod := Pod(client.get(PODS, name))).is_running:
            state = pod.node_status
            lost_claim = "persistentvolumeclaim" in state.message and "not found" in state.message
            if pod.missing_image or lost_claim or not pod.is_live or time.monotonic() > deadline:
                message = f"the pod that {purpose} did not start: {state.message or state.phase}"
                raise ClusterError(message, "check that the run's claim and image exist")
            time.sleep(0.3)
        yield name
    finally:
        with contextlib.suppress(ClusterError):  # it ends by itself, and `rm` takes it with the run
            client.delete(PODS, name)


def _same_user(context: Object) -> Object:
    """The node's user and restrictions, with none of its privileges."""
    user = {key: value for key, value in context.items() if key.startswith(("runAs", "seccomp", "seLinux"))}
    dropped = (context.get("capabilities") or {}).get("drop") or []
    return user | {"allowPrivilegeEscalation": False, "capabilities": {"drop": dropped}}
