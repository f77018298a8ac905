"""Find a job that rankup did not start, named as kubectl names it, and its pods."""

from __future__ import annotations

from dataclasses import dataclass

from rankup.backends import kube
from rankup.backends.kube import Client, Object
from rankup.base.errors import InputError
from rankup.runs import State
from rankup.tools.diagnose.facts import conditions, dig, is_suspended


@dataclass(frozen=True)
class _Kind:
    kind: str
    versions: tuple[str, ...]
    pod_labels: tuple[str, ...] = ()  # that hold the job's name, in the operator's newer versions first


_JOBSET = ("jobset.sigs.k8s.io/jobset-name",)
_KUBEFLOW = ("training.kubeflow.org/job-name", "mpi-job-name", "mpi_job_name", "job-name")

KINDS = {
    "job": _Kind("Job", ("batch/v1",)),
    "pod": _Kind("Pod", ("v1",)),
    "statefulset": _Kind("StatefulSet", ("apps/v1",)),
    "mpijob": _Kind("MPIJob", ("kubeflow.org/v2beta1", "kubeflow.org/v1", "kubeflow.org/v1alpha2"), _KUBEFLOW),
    "pytorchjob": _Kind("PyTorchJob", ("kubeflow.org/v1",), _KUBEFLOW),
    "jobset": _Kind("JobSet", ("jobset.x-k8s.io/v1alpha2",), _JOBSET),
    "trainjob": _Kind("TrainJob", ("trainer.kubeflow.org/v1alpha1",), _JOBSET),
    "vcjob": _Kind("Job", ("batch.volcano.sh/v1alpha1",), ("volcano.sh/job-name",)),
}
_ALIASES = {"po": "pod", "sts": "statefulset", "vj": "vcjob", "job.batch.volcano.sh": "vcjob"}


def kind_of(reference: str) -> str | None:
    """The key in KINDS that `mpijob/NAME` or `mpijobs.kubeflow.org/NAME` means, if it is such a reference."""
    kind, _, name = reference.lower().partition("/")
    short = kind.partition(".")[0]
    key = _ALIASES.get(kind) or _ALIASES.get(short) or short.removesuffix("s")
    return key if key in KINDS and name and "/" not in name else None


def find(client: Client, reference: str) -> tuple[Object, list[Object]]:
    """The object, and the pods that are its own."""
    kind, name = KINDS[kind_of(reference) or ""], reference.partition("/")[2]
    served = [version for version in kind.versions if client.serves(version, kind.kind)]
    found = (client.find(client.resource(version, kind.kind), name) for version in served)
    workload = next(filter(None, found), None)
    if workload is None:
        reason = f"in the namespace {client.namespace}" if served else "since the cluster does not serve that kind"
        raise InputError(f"there is no {kind.kind} named {name} {reason}", "check the name, -n and --context")
    if kind.kind == "Pod":
        return workload, [workload]
    selectors = [f"{label}={name}" for label in kind.pod_labels] or [
        ",".join(f"{key}={value}" for key, value in workload["spec"]["selector"].get("matchLabels", {}).items())
    ]
    pods = (client.list(kube.PODS, labels=selector) for selector in selectors if selector)
    return workload, next(filter(None, pods), [])


def state_of(workload: Object, pods: list[Object]) -> tuple[State, str]:
    """How the job stands, and its controller's words for it."""
    closing = (conditions(workload).get(kind, {}) for kind in ("Failed", "Complete", "Completed", "Succeeded"))
    if condition := next((found for found in closing if found.get("status") == "True"), None):
        words = f"{condition.get('reason', '')}: {condition.get('message', '')}"
        return "failed" if condition["type"] == "Failed" else "succeeded", words
    if is_suspended(workload):
        return "queued", ""
    phases = {dig(pod, "status", "phase") for pod in pods}
    if "Failed" in phases:
        return "failed", ""
    if phases == {"Succeeded"}:
        return "succeeded", ""
    if not pods and not workload.get("status"):
        return "pending", f"No controller has acted on the {workload['kind']} yet; is its operator running?"
    return "running" if phases and "Pending" not in phases else "pending", ""
