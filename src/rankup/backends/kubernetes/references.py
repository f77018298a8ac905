"""The claims, Secrets and ConfigMaps that a pod needs. Without them it is accepted, and waits for ever."""

from collections.abc import Iterator
from dataclasses import dataclass

from rankup.backends.kube import CLAIMS, CONFIGMAPS, SECRETS, Object, Resource
from rankup.base.errors import FieldPath, Problem
from rankup.runs.cluster import PodSpec, View, dig
from rankup.spec.model import Job

_NOUNS = {CLAIMS: "claim", SECRETS: "Secret", CONFIGMAPS: "ConfigMap"}


@dataclass(frozen=True)
class Reference:
    """An object that a pod names. A pull secret is not `vital`: the kubelet carries on without it."""

    resource: Resource
    name: str
    key: str | None = None
    vital: bool = True

    def __str__(self) -> str:
        return f"the {_NOUNS[self.resource]} {self.name}"


def references(spec: PodSpec) -> list[Reference]:
    """What a pod spec names and does not mark as optional."""
    found = [
        Reference(resource, name, source.get("key"))
        for resource, source in _sources(spec)
        if source and not source.get("optional")
        if (name := source.get("name") or source.get("secretName") or source.get("claimName"))
    ]
    found += [Reference(SECRETS, entry["name"], vital=False) for entry in spec.raw.get("imagePullSecrets") or []]
    return list(dict.fromkeys(found))


def check_reference(reference: Reference, found: Object | None, job: Job, namespace: str) -> list[Problem]:
    """What is wrong with the object that `reference` names, given as `found`."""
    path = _field(reference, job)
    if found is None:
        return [
            Problem(
                f"{reference} does not exist in the namespace {namespace}",
                f"create it, or choose one from `kubectl get {reference.resource.plural} -n {namespace}`",
                path,
                severity="error" if reference.vital else "warning",
            )
        ]
    if reference.resource == CLAIMS:
        troubles = _claim(View(found), job)
        return [Problem(f"{reference} {text}", hint, path, severity=level) for level, text, hint in troubles]
    keys = sorted({*(found.get("data") or {}), *(found.get("binaryData") or {})})
    if reference.key and reference.key not in keys:
        return [Problem(f"{reference} has no key {reference.key}", f"it has: {', '.join(keys) or 'none'}", path)]
    return []


def _claim(claim: View, job: Job) -> Iterator[tuple[str, str, str]]:
    """Each thing that keeps the claim from serving the job: its severity, what it is, and a hint."""
    modes = set(dig(claim.raw, "spec", "accessModes") or [])
    shared = "use a ReadWriteMany claim, on a file system such as FSx, Filestore or NFS"
    if claim.is_deleting:
        yield "error", "is being deleted", "wait until it is gone, and create it again"
    elif claim.phase == "Lost":
        yield "error", "has lost its volume", "create it again"
    elif claim.phase == "Pending" and not dig(claim.raw, "spec", "storageClassName"):
        yield "warning", "has no volume and no storage class", "the pods wait until it is bound"
    if job.nodes > 1 and modes == {"ReadWriteOncePod"}:
        yield "error", f"serves one pod, and the job has {job.nodes}", shared
    elif job.nodes > 1 and modes == {"ReadWriteOnce"}:
        yield "warning", "is ReadWriteOnce, which most storage attaches to one node only", shared


def _sources(spec: PodSpec) -> Iterator[tuple[Resource, Object | None]]:
    for volume in spec.volumes:
        yield CLAIMS, volume.get("persistentVolumeClaim")
        for source in [volume, *(dig(volume, "projected", "sources") or [])]:
            yield SECRETS, source.get("secret")
            yield CONFIGMAPS, source.get("configMap")
    for container in [*spec.init_containers, *spec.containers]:
        for entry in container.get("env") or []:
            yield SECRETS, dig(entry, "valueFrom", "secretKeyRef")
            yield CONFIGMAPS, dig(entry, "valueFrom", "configMapKeyRef")
        for entry in container.get("envFrom") or []:
            yield SECRETS, entry.get("secretRef")
            yield CONFIGMAPS, entry.get("configMapRef")


def _field(reference: Reference, job: Job) -> FieldPath:
    """The job field that asked for the object, so that the message can name its line."""
    source = {CLAIMS: "pvc", SECRETS: "secret", CONFIGMAPS: "configmap"}[reference.resource]
    candidates: list[tuple[FieldPath, object]] = [
        *((("mounts", path), getattr(mount, source)) for path, mount in job.mounts.items()),
        *((("env", name), getattr(value, source, None)) for name, value in job.env.items()),
        *((("secrets", index), name) for index, name in enumerate(job.secrets)),
        *((("image_pull_secrets", index), name) for index, name in enumerate(job.image_pull_secrets)),
        (("code", "pvc"), job.code and job.code.pvc),
        (("history",), job.history and job.history.pvc),
    ]
    return next((path for path, name in candidates if name == reference.name), ("pod",))
