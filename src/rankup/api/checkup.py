"""Ask whether a cluster is ready."""

from pathlib import Path

from rankup.api.jobs import load
from rankup.backends import kube
from rankup.spec.model import Job
from rankup.tools.doctor.examine import examine
from rankup.tools.doctor.findings import Checkup


def check_cluster(
    job: Job | str | Path | None = None,
    *,
    namespace: str | None = None,
    context: str | None = None,
    kubeconfig: str | None = None,
) -> Checkup:
    """Make `rankup doctor`'s checks, for `job` where one is given. Nothing in the cluster is changed."""
    job = job if job is None or isinstance(job, Job) else load(job)
    with kube.connect(kubeconfig, context, namespace or (job.namespace if job else None)) as client:
        return examine(client, job and job.replace(namespace=client.namespace))
