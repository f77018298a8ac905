"""Specs that a CRD stores without complaint, and that then never yield a pod."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from fractions import Fraction

from rankup.base.formats import quantity
from rankup.inputs.linter import edits
from rankup.inputs.linter.model import Fix
from rankup.inputs.linter.registry import Hit, rule
from rankup.inputs.linter.subject import Subject
from rankup.inputs.workload import Container, Role, Value
from rankup.inputs.workload.placeholders import is_unknown

_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_IMAGE = re.compile(
    r"(?:[A-Za-z0-9.-]+(?::\d+)?/|\[[0-9a-f:]+\](?::\d+)?/)?[a-z0-9]++(?:(?:[./]|__?|-+)[a-z0-9]++)*"
    r"(?::\w[\w.-]{0,127})?(?:@[a-z0-9]+:[0-9a-fA-F]{32,})?"
)
_UNFILLED = re.compile(
    r"<[A-Za-z][^<>]*>|\[\[ *\w+ *\]\]|(PLACEHOLDER|CHANGE_?ME|REPLACE_?ME|FIXME)[A-Z_]*"
    r"|__[A-Z][A-Z0-9_]*__|[@%][A-Z][A-Z0-9_]+[@%]|^[A-Z][A-Z0-9]*(_[A-Z0-9]+)+$"  # marks for sed and the like
)
_SAMPLE = re.compile(
    r"\b(your[-_](org|registry|repo|project|account|image)\w*|(?-i:YOUR[A-Z0-9_-]+)"
    r"|template-[a-z-]{0,60}(image|nodes|name))\b",
    re.IGNORECASE,
)
_BRACES = re.compile(r"(?<![${])\{[A-Z][A-Z0-9_]*\}")
_INJECTED = frozenset({"ssh-auth", "mpi-job-config", "mpi-job-kubectl", "mpi-ssh-auth", "mpi-hostfile"})


def amount(value: Value) -> Fraction | None:
    text = value.text
    return None if text is None else parse_quantity(text)


@functools.lru_cache(maxsize=1024)
def parse_quantity(text: str) -> Fraction | None:
    try:
        return quantity.parse(text)
    except ValueError:
        return None


def is_unfilled(text: str) -> bool:
    return any(pattern.search(text) for pattern in (_UNFILLED, _SAMPLE, _BRACES))


def _literal(value: Value) -> str | None:
    text = value.text
    return None if not text or is_unknown(text) or is_unfilled(text) else text


@rule("unfilled-placeholder", "error")
def unfilled_placeholder(subject: Subject) -> Iterator[Hit]:
    """Text that is still waiting for someone to fill it in.

    `<account>` is a warning, because a script may replace it. `{TAG}` in an envsubst template has lost its
    dollar sign and is an error. `${TAG}` itself is never reported.

    Bad: image: <account>.dkr.ecr.<region>.amazonaws.com/train:{TAG}
    Good: image: ${ACCOUNT}.dkr.ecr.${REGION}.amazonaws.com/train:${TAG}
    Fix: unsafe; it adds the dollar sign.
    """
    places = [container.at["image"] for container in subject.containers]
    for role in subject.roles:
        places += [role.replicas_at, role.root["metadata"]["name"], role.root["metadata"]["namespace"]]
        places += role.spec["nodeSelector"].fields().values()
        for volume in role.spec["volumes"]:
            places += [volume["hostPath"]["path"], volume["persistentVolumeClaim"]["claimName"]]
            places += volume["csi"]["volumeAttributes"].fields().values()
    for value in places:
        text = value.text or ""
        if (found := _BRACES.search(text)) and subject.template:
            fix = edits.fix("add the $", edits.replace_value(value, _BRACES.sub(r"$\g<0>", text)))
            message = f"{found[0]} has no dollar sign, so envsubst leaves it as it is"
            yield Hit(value, message, f"write ${found[0]}", fix)
        elif found := found or _UNFILLED.search(text) or _SAMPLE.search(text):
            message = f"{found[0]} is waiting to be filled in, and no pod starts until it is"
            yield Hit(value, message, "put the real value here", severity="warning")


@rule("invalid-image", "error")
def invalid_image(subject: Subject) -> Iterator[Hit]:
    """An image name that no registry can serve, or none at all.

    The pod is made, and stays in `InvalidImageName`.

    Bad: image: registry.example.com//train:1
    Good: image: registry.example.com/train:1
    Fix: safe, for a doubled slash or a URL scheme.
    """
    for container in subject.containers:
        at = container.at["image"]
        if (text := _literal(at)) and not _IMAGE.fullmatch(text):
            meant = re.sub("/+", "/", re.sub(r"^\w+://", "", text))
            sure = text.islower() or "/" in text or " " in text  # a bare IMAGE is a name for a tool to replace
            fix = edits.fix(f"write {meant}", edits.replace_value(at, meant), safe=True)
            message = f"{text!r} is not a valid image name, so the pod never starts"
            hint = "write REGISTRY/PATH:TAG, the path in lower case"
            yield Hit(at, message, hint, fix if _IMAGE.fullmatch(meant) else None, None if sure else "warning")
        elif not container.image and container.name and subject.kind not in ("runtime", "trainjob"):
            message = f"container {container.name} has no image, so no pod is made"
            yield Hit(container.at, message, "add `image`, unless this file is a patch", severity="warning")


@rule("invalid-name", "error")
def invalid_name(subject: Subject) -> Iterator[Hit]:
    """A name that Kubernetes refuses, or that grows too long once the operator adds to it.

    Containers, volumes and host names take at most 63 lower-case letters, digits and hyphens.

    Bad: volumes: [{name: io_benchmark}]
    Good: volumes: [{name: io-benchmark}]
    Fix: unsafe; a volume is renamed along with its mounts, but not in patches kept elsewhere.
    """
    for role in subject.roles:
        for what, items in (("volume", role.spec["volumes"]), ("container", role.spec["containers"])):
            seen = set()
            for at in (item["name"] for item in items):
                if (name := _literal(at)) and not _LABEL.fullmatch(name):
                    fix = _rename_volume(role, at) if what == "volume" else None
                    message = f"{name!r} is not a valid {what} name, so no pod is made"
                    yield Hit(at, message, "use lower-case letters, digits and hyphens, wherever it is named", fix)
                elif name and name in seen:
                    yield Hit(at, f"two {what}s are called {name}, so no pod is made", "rename or remove one")
                seen.add(name)
    at = subject.workload.root["metadata"]["name"]
    if name := _literal(at):
        longest = max((_derived(subject, role, name) for role in subject.roles), key=len, default=name)
        if not re.fullmatch(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?", name):
            yield Hit(at, f"{name!r} is not a valid name, so it is refused", "use lower case, digits and hyphens")
        elif longest and len(longest) > 63:
            message = f"the name grows to {longest}, over the limit of 63, so pods are not made"
            yield Hit(at, message, f"shorten it by {len(longest) - 63}")
        elif subject.kind in ("mpijob", "pytorchjob", "jobset", "trainjob") and ("." in name or name[0].isdigit()):
            message = f"{name} becomes a Service's name, which must start with a letter and hold no dot"
            yield Hit(at, message, "rename it")


def _rename_volume(role: Role, at: Value) -> Fix | None:
    name = re.sub("[_. ]", "-", (at.text or "").lower())
    if not _LABEL.fullmatch(name) or any(volume["name"].text == name for volume in role.spec["volumes"]):
        return None
    mounts = [mount for each in (*role.init_containers, *role.containers) for mount in each.mounts]
    places = [at, *(mount.at["name"] for mount in mounts if mount.name == at.text)]
    return edits.fix(f"write {name}", *(edits.replace_value(place, name) for place in places), lock=at.parent)


def _derived(subject: Subject, role: Role, name: str) -> str:
    last = max((role.replicas or 1) - 1, 0)
    if subject.kind == "mpijob" and role.launcher:
        return f"{name}-{role.name.lower()}"
    if subject.kind in ("mpijob", "pytorchjob", "volcano"):
        return f"{name}-{role.name.lower()}-{last}"
    if subject.kind in ("jobset", "trainjob"):
        return f"{name}-{role.name}-0-{max((role.owner['parallelism'].integer or 1) - 1, 0)}-abcde"
    return f"{name}-{last}" if role.owner["completionMode"].text == "Indexed" else ""


@rule("invalid-resources", "error")
def invalid_resources(subject: Subject) -> Iterator[Hit]:
    """Requests and limits that the pod rules refuse.

    A device or huge pages need a limit, equal to the request if there is one. No request may exceed its limit,
    and huge pages need a CPU or memory entry beside them.

    Bad: {requests: {nvidia.com/gpu: 8}}
    Good: {limits: {nvidia.com/gpu: 8}}
    """
    for container in subject.containers:
        if container.resources:
            yield from _resources(container, subject.kind == "trainjob")


def _resources(container: Container, merged: bool) -> Iterator[Hit]:
    requests, limits = container.resources["requests"], container.resources["limits"]
    for name, request in requests.fields().items():
        exact = ("/" in name and "kubernetes.io/" not in name) or name.startswith("hugepages-")
        asked, allowed = amount(request), amount(limits[name])
        if exact and request and not limits[name] and not merged and request.text != "0":
            message = f"{name} is requested with no limit, so no pod is made"
            yield Hit(limits.fields().get(name, request), message, "set the limit to the same number")
        elif asked is not None and allowed is not None and (asked != allowed if exact else asked > allowed):
            message = f"{name} requests {request.text} against a limit of {limits[name].text}, so no pod is made"
            yield Hit(request, message, "make them equal")
    named = {**requests.fields(), **limits.fields()}
    pages = next((value for name, value in named.items() if name.startswith("hugepages-")), None)
    if pages and not merged and "cpu" not in named and "memory" not in named:
        yield Hit(pages, "huge pages with no cpu or memory entry are refused", "add a memory request")


@rule("undeclared-volume", "error")
def undeclared_volume(subject: Subject) -> Iterator[Hit]:
    """A mount of a volume that the pod does not declare.

    Volumes that an operator adds, such as `ssh-auth`, and a StatefulSet's claim templates count as declared.

    Bad: {volumeMounts: [{name: shm, mountPath: /dev/shm}], volumes: [{name: dshm}]}
    Good: {volumeMounts: [{name: dshm, mountPath: /dev/shm}], volumes: [{name: dshm}]}
    """
    spec = subject.workload.spec
    claims = [
        *spec["volumeClaimTemplates"],
        *(each for rule in spec["volumeClaimPolicies"] for each in rule["templates"]),
    ]
    added = {claim["metadata"]["name"].text for claim in claims}
    added |= _INJECTED if subject.kind in ("mpijob", "runtime") else set()
    for role in subject.roles:
        if any(is_unknown(volume["name"].text or "$") for volume in role.spec["volumes"]) or role.spec["volumes"].text:
            continue
        for container in (*role.init_containers, *role.containers):
            for mount in container.mounts:
                if not mount.volume and _literal(mount.at["name"]) and mount.name not in added:
                    message = f"no volume is called {mount.name}, so no pod is made"
                    severity = "warning" if subject.kind == "runtime" else None  # a TrainJob can add it
                    yield Hit(mount.at["name"], message, "declare it under `volumes`", severity=severity)


@rule("invalid-restart-policy", "error")
def invalid_restart_policy(subject: Subject) -> Iterator[Hit]:
    """A restart policy that this kind does not allow.

    A StatefulSet takes only `Always`; a Job and an MPIJob v2beta1 only `Never` or `OnFailure`.

    Bad: {kind: StatefulSet, spec: {template: {spec: {restartPolicy: OnFailure}}}}
    Good: {kind: Job, spec: {template: {spec: {restartPolicy: OnFailure}}}}
    """
    for role in subject.roles:
        at = role.spec["restartPolicy"]
        if subject.kind == "statefulset" and at.text in ("Never", "OnFailure"):
            message = f"a StatefulSet refuses restartPolicy {at.text}"
            yield Hit(at, message, "use an Indexed Job for work that ends, or else `Always`")
        elif subject.kind in ("job", "jobset", "runtime") and at.text == "Always":
            yield Hit(at, "a Job refuses restartPolicy Always", "use Never")
        elif subject.kind == "job" and not at and role.main.image:
            yield Hit(role.spec, "a Job with no restartPolicy is refused", "add `restartPolicy: Never`")
        elif at.text == "OnFailure" and role.owner["podFailurePolicy"]:
            yield Hit(at, "a Job with a podFailurePolicy refuses restartPolicy OnFailure", "use Never")
        at = role.owner["restartPolicy"]
        if subject.workload.version == "v2beta1" and at.text in ("Always", "ExitCode"):
            yield Hit(at, f"the operator refuses restartPolicy {at.text}, and makes no pod", "use Never or OnFailure")


@rule("refused-by-operator", "error")
def refused_by_operator(subject: Subject) -> Iterator[Hit]:
    """Roles or containers that the operator's own checks refuse.

    A PyTorchJob has the roles `Master` (one replica) and `Worker`, each with a container called `pytorch`. An
    MPIJob has exactly one `Launcher`. An Indexed Job needs `completions`.

    Bad: Master: {replicas: 2}
    Good: Master: {replicas: 1}
    """
    workload = subject.workload
    leader = {"pytorchjob": "Master", "mpijob": "Launcher"}.get(subject.kind)
    if subject.kind == "mpijob" and workload.roles and workload.launcher is None:
        yield Hit(workload.spec["mpiReplicaSpecs"], "an MPIJob with no Launcher never starts", "add the role")
    for role in workload.roles if leader else ():
        if role.name.capitalize() not in (leader, "Worker"):
            yield Hit(role.owner, f"the operator knows no role {role.name!r}", f"use {leader} or Worker")
        elif role.name == leader and role.replicas not in (1, None):
            yield Hit(role.replicas_at, f"the operator refuses {role.replicas} {leader}s", "use 1")
        names = [_literal(each.at["name"]) for each in role.containers]
        if subject.kind == "pytorchjob" and names and all(names) and "pytorch" not in names:
            at = role.main.at["name"]
            fix = edits.fix("call it pytorch", edits.replace_value(at, "pytorch"))
            yield Hit(at, "the operator refuses a role with no container called `pytorch`", "rename it", fix)
    for owner in (role.owner for role in subject.roles):
        if owner["completionMode"].text == "Indexed" and owner["parallelism"] and not owner["completions"]:
            yield Hit(
                owner["completionMode"], "an Indexed Job with no `completions` is refused", "set it to `parallelism`"
            )
    for metric in workload.spec["elasticPolicy"]["metrics"]:
        at = metric["resource"]["name"]
        if _literal(at) not in (None, "cpu", "memory"):
            yield Hit(
                at,
                f"the autoscaler has no metric {at.text!r}, so it never acts",
                "use cpu or memory",
                severity="warning",
            )
