"""The one pod builder. Every kind wraps what it returns, so a fabric or a field works under all of them."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field

from rankup.base.errors import SpecError
from rankup.kinds import objects, patch, placement
from rankup.kinds.model import MAIN
from rankup.plan.model import FILES_DIR, SCRATCH_DIR, SSH_DIR, Mount, Object, Plan, Setting
from rankup.runs.cluster.labels import ROLE_LABEL

# mpirun and the lead's supervisor; no limit, because both grow with the number of nodes.
_LAUNCHER_REQUESTS = {"cpu": "500m", "memory": "512Mi"}


@dataclass(frozen=True)
class Wiring:
    """What a kind tells the builder about its pods."""

    env: tuple[Setting, ...]  # how a node finds its index and its peers
    spec: Object = field(default_factory=dict)  # such as `subdomain`
    container: str = MAIN  # the main container's name, where an operator insists on one
    master_port: str | None = None  # a name under which an operator looks for MASTER_PORT
    ssh_key: Object | None = None  # the key pair's volume; empty where MPI needs none, None for rankup's Secret
    has_launcher: bool = False


def escape(text: str) -> str:
    """`text` as the kubelet must see it: it expands `$(NAME)` in variables and commands, and halves `$$`."""
    return text.replace("$", "$$")


def from_field(name: str, path: str) -> Setting:
    """A variable that holds a field of the pod."""
    return Setting(name, value_from={"fieldRef": {"fieldPath": path}})


def peers(pattern: str) -> tuple[Setting, ...]:
    """The variables that name the nodes, from a DNS name with `%d` for the index."""
    return Setting("MASTER_ADDR", pattern % 0), Setting("RANKUP_PEERS", pattern)


def node(plan: Plan, code: Mount | None, wiring: Wiring) -> Object:
    """The pod template of a node, with the job's `pod:` patch applied.

    Raises:
        SpecError: the patch is malformed, or takes away what the run needs.
    """
    mounts = [*plan.mounts, *_own_mounts(plan, code, wiring)]
    metadata: Object = {"labels": objects.labels(plan) | plan.job.labels}
    if annotations := plan.annotations | plan.job.annotations:
        metadata["annotations"] = annotations
    template = {"metadata": metadata, "spec": _spec(plan, mounts, wiring)}
    placement.join_gang(plan, template)
    template = patch.merge(copy.deepcopy(template), plan.job.pod)
    main = _check_patched(template)
    template.setdefault("metadata", {}).setdefault("labels", {}).update(objects.labels(plan))
    placement.constrain(plan, template, wiring.has_launcher)
    _declare_ports(plan, template["spec"], main, wiring)
    main["name"] = wiring.container
    if wiring.container != MAIN:
        template["metadata"].setdefault("annotations", {})["kubectl.kubernetes.io/default-container"] = main["name"]
    return template


def launcher(plan: Plan, worker: Object) -> Object:
    """The pod that runs mpirun: a worker without its devices and sidecars.

    It keeps the workers' selector and tolerations, so it lands where the image is known to run.
    """
    template = copy.deepcopy(worker)
    metadata, spec = template["metadata"], template["spec"]
    metadata["labels"][ROLE_LABEL] = "launcher"
    annotations = metadata.pop("annotations", {})
    if kept := {k: v for k, v in annotations.items() if k not in (*plan.tuning.annotations, placement.KUEUE_TOPOLOGY)}:
        metadata["annotations"] = kept
    for key in ("hostNetwork", "dnsPolicy") * bool(spec.get("hostNetwork")) + ("resourceClaims",):
        spec.pop(key, None)
    affinity = spec.pop("affinity", {})
    if "nodeAffinity" in affinity:
        spec["affinity"] = {"nodeAffinity": affinity["nodeAffinity"]}
    fabric = {container["name"] for container in plan.tuning.init_containers}
    inits = [each for each in spec.pop("initContainers", []) if each["name"] not in fabric]
    if inits:
        spec["initContainers"] = [{k: v for k, v in each.items() if k != "resources"} for each in inits]
    main = spec["containers"][0]
    spec["containers"] = [main]
    main.pop("ports", None)
    main["resources"] = {"requests": dict(_LAUNCHER_REQUESTS)}
    main["env"] = [{"name": "RANKUP_ROLE", "value": "launcher"}, *main.get("env", [])]
    return template


def _own_mounts(plan: Plan, code: Mount | None, wiring: Wiring) -> list[Mount]:
    mounts = [
        Mount("rankup", FILES_DIR, {"configMap": {"name": plan.id}}),
        Mount("rankup-scratch", SCRATCH_DIR, {"emptyDir": {}}),
    ]
    if code:
        mounts.append(code)
    key = wiring.ssh_key
    if key is None:
        key = {"secret": {"secretName": f"{plan.id}-ssh", "defaultMode": 0o444}}
    if plan.ssh and key:
        mounts.append(Mount("rankup-ssh", SSH_DIR, key))
    for path in plan.job.mounts:
        if any(path.rstrip("/") == mount.path for mount in mounts):
            raise SpecError(f"{path} holds rankup's own files", "mount it elsewhere", path=("mounts", path))
    return mounts


def _spec(plan: Plan, mounts: list[Mount], wiring: Wiring) -> Object:
    job = plan.job
    volumes = {mount.name: {"name": mount.name, **mount.source} for mount in (*mounts, *plan.tuning.sidecar_mounts)}
    spec = {
        "restartPolicy": "Never",
        **wiring.spec,
        "terminationGracePeriodSeconds": plan.grace_seconds,
        "hostNetwork": plan.tuning.host_network,
        "dnsPolicy": plan.tuning.host_network and "ClusterFirstWithHostNet",
        "serviceAccountName": job.service_account,
        "priorityClassName": job.priority_class,
        "imagePullSecrets": [{"name": name} for name in job.image_pull_secrets],
        "nodeSelector": plan.node_selector,
        "tolerations": list(plan.tolerations),
        "affinity": placement.affinity(plan, wiring.has_launcher),
        "initContainers": list(plan.tuning.init_containers),
        "containers": [_main(plan, mounts, wiring)],
        "volumes": list(volumes.values()),
    }
    return {key: value for key, value in spec.items() if value}


def _main(plan: Plan, mounts: list[Mount], wiring: Wiring) -> Object:
    job, tuning = plan.job, plan.tuning
    resources = {"requests": _amounts(plan.requests), "limits": _amounts(plan.limits)}
    rights = {
        "privileged": tuning.privileged,
        "capabilities": tuning.capabilities and {"add": [*tuning.capabilities]},
    }
    # The job's own variable of the same name wins over the kind's.
    env = {setting.name: setting for setting in (*wiring.env, *plan.env)}
    container = {
        "name": MAIN,
        "image": job.image,
        "imagePullPolicy": job.image_pull_policy,
        "command": plan.command,
        "env": [_variable(setting) for setting in env.values()],
        "envFrom": [{"secretRef": {"name": name}} for name in job.secrets],
        "resources": {key: value for key, value in resources.items() if value},
        "securityContext": {key: value for key, value in rights.items() if value},
        "livenessProbe": plan.liveness,
        "volumeMounts": [_volume_mount(mount) for mount in mounts],
    }
    return {key: value for key, value in container.items() if value}


def _amounts(settings: Iterable[Setting]) -> Object:
    return {each.name: int(each.value) if each.value.isdecimal() else each.value for each in settings}


def _variable(setting: Setting) -> Object:
    if setting.value_from:
        return {"name": setting.name, "valueFrom": setting.value_from}
    return {"name": setting.name, "value": escape(setting.value)}


def _volume_mount(mount: Mount) -> Object:
    entry = {
        "name": mount.name,
        "mountPath": mount.path,
        "subPath": mount.sub_path,
        "readOnly": mount.read_only,
    }
    return {key: value for key, value in entry.items() if value}


def _check_patched(template: Object) -> Object:
    """The main container, moved first, once the patched pod is known to be able to run."""
    spec = template.get("spec", {})
    containers = spec.get("containers", [])
    path = ("pod", "spec", "containers")
    main = next((each for each in containers if each["name"] == MAIN), None)
    if main is None:
        raise SpecError("the patch removes the container `main`", "patch it by name instead", path=path)
    for each in (*containers, *spec.get("initContainers", [])):
        if each is main and not each.get("image"):
            hint = "add `image:` to the job, or pass --image; `run --local` needs none"
            raise SpecError("a job needs an image to run on a cluster", hint, path=("image",))
        if not each.get("image"):
            hint = "the job's own container is named `main`; a new one needs an image"
            raise SpecError(f"the patch adds a container {each['name']!r} that has no image", hint, path=path)
    if spec.get("restartPolicy") != "Never":
        hint = "use `retries:`, which restarts the whole gang"
        message = "a pod that restarts alone leaves its peers waiting"
        raise SpecError(message, hint, path=("pod", "spec", "restartPolicy"))
    containers.sort(key=lambda each: each is not main)
    found: Object = main
    return found


def _declare_ports(plan: Plan, spec: Object, main: Object, wiring: Wiring) -> None:
    """On the host's network, declared ports keep the scheduler from putting two runs on the same ones."""
    ports = {}
    if spec.get("hostNetwork"):
        spec.setdefault("dnsPolicy", "ClusterFirstWithHostNet")
        ports = {number: name for name, number in plan.ports.items()}
    if wiring.master_port:
        ports[plan.ports["master"]] = wiring.master_port
    if ports:
        others = [port for port in main.get("ports", []) if port["containerPort"] not in ports]
        main["ports"] = [{"name": name, "containerPort": number} for number, name in ports.items()] + others
