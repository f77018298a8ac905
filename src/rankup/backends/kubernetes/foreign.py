"""Find a job that rankup did not start, named as kubectl names it, and its pods."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from rankup.backends import kube
from rankup.backends.kube import Client
from rankup.backends.kubernetes import evidence
from rankup.base.errors import InputError
from rankup.runs import State
from rankup.runs.cluster import Pod, Workload
from rankup.runs.facts import Facts
from rankup.runs.run import Log, Subject


@dataclass(frozen=True)
class _Kind:
    kind: str
    versions: tuple[str, ...]
    name_labels: tuple[str, ...] = ()  # the pod labels that hold the job's name, the newest operator's first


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


class ForeignJob(Subject):
    """Only the cluster and the logs can tell of it. It closes its client."""

    def __init__(self, client: Client, workload: Workload, pods: list[Pod]) -> None:
        self._client, self._workload, self._pods = client, workload, pods

    def facts(self) -> Facts:
        state, message = state_of(self._workload, self._pods)
        facts = Facts(state, message, has_stacks=False, workload=self._workload, pods=self._pods)
        evidence.add_objects(self._client, self._workload.name, facts, self._workload.created)
        if state == "running":
            facts.notes.append("Stacks can be taken only in runs that rankup started, so a hang would not show.")
        return facts

    def evidence(self, facts: Facts) -> Iterator[Log]:
        return evidence.logs(self._client, facts, supervised=False)

    def stacks(self) -> dict[int, str]:
        return {}

    def last_output(self, facts: Facts) -> object:
        return evidence.last_lines(self._client, facts)

    def close(self) -> None:
        self._client.close()


def kind_of(reference: str) -> str | None:
    """The key in KINDS that `mpijob/NAME` or `mpijobs.kubeflow.org/NAME` means, if it is such a reference."""
    kind, _, name = reference.lower().partition("/")
    short = kind.partition(".")[0]
    key = _ALIASES.get(kind) or _ALIASES.get(short) or short.removesuffix("s")
    return key if key in KINDS and name and "/" not in name else None


def find(client: Client, reference: str) -> tuple[Workload, list[Pod]]:
    """The object, and the pods that are its own."""
    kind = KINDS[kind_of(reference) or ""]
    workload = _fetch(client, kind, reference.partition("/")[2])
    if kind.kind == "Pod":
        return workload, [Pod(workload.raw)]
    for selector in _pod_selectors(kind, workload):
        if pods := client.list(kube.PODS, labels=selector):
            return workload, [Pod(pod) for pod in pods]
    return workload, []


def _fetch(client: Client, kind: _Kind, name: str) -> Workload:
    served = [version for version in kind.versions if client.serves(version, kind.kind)]
    for version in served:
        if found := client.find(client.resource(version, kind.kind), name):
            return Workload(found)
    reason = f"in the namespace {client.namespace}" if served else "since the cluster does not serve that kind"
    raise InputError(f"there is no {kind.kind} named {name} {reason}", "check the name, -n and --context")


def _pod_selectors(kind: _Kind, workload: Workload) -> list[str]:
    """The label selectors to try. An empty one would match every pod of the namespace, so there is none such."""
    if kind.name_labels:
        return [f"{label}={workload.name}" for label in kind.name_labels]
    if workload.pod_labels:
        return [",".join(f"{key}={value}" for key, value in workload.pod_labels.items())]
    return []


def state_of(workload: Workload, pods: list[Pod]) -> tuple[State, str]:
    """How the job stands, and its controller's words for it."""
    if closing := workload.first_true("Failed", "Complete", "Completed", "Succeeded"):
        state: State = "failed" if closing.type == "Failed" else "succeeded"
        return state, f"{closing.reason}: {closing.message}"
    if workload.is_suspended:
        return "queued", ""
    phases = {pod.phase for pod in pods}
    if "Failed" in phases:
        return "failed", ""
    if phases == {"Succeeded"}:
        return "succeeded", ""
    if not pods and workload.is_untouched:
        return "pending", f"No controller has acted on the {workload.kind} yet; is its operator running?"
    if not pods or "Pending" in phases:
        return "pending", ""
    return "running", ""
