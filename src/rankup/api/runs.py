"""Start runs, and find them again."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Literal, overload

from rankup.base.errors import InputError, SpecError
from rankup.base.formats import names

if TYPE_CHECKING:
    from rankup.backends.kube import Client
    from rankup.backends.kubernetes.run import KubernetesRun
    from rankup.runs import Run, Status
    from rankup.spec.model import Job

PathLike = str | os.PathLike[str]


@overload
def run(
    job: Job | PathLike,
    local: Literal[False] = False,
    *,
    id: str | None = None,
    namespace: str | None = None,
    context: str | None = None,
    kubeconfig: PathLike | None = None,
    client: Client | None = None,
) -> KubernetesRun: ...


@overload
def run(
    job: Job | PathLike,
    local: bool,
    *,
    id: str | None = None,
    namespace: str | None = None,
    context: str | None = None,
    kubeconfig: PathLike | None = None,
) -> Run: ...


def run(
    job: Job | PathLike,
    local: bool = False,
    *,
    id: str | None = None,
    namespace: str | None = None,
    context: str | None = None,
    kubeconfig: PathLike | None = None,
    client: Client | None = None,
) -> Run:
    """Check a job, or the job in a file, and start it. Returns at once; see `Run.wait` and `Run.warnings`.

    With `local` the nodes are processes on this machine. `id` replaces the random `NAME-xxxxx`.
    `client` shares one connection between many runs, in place of the three arguments before it.

    Raises:
        InputError: the job is wrong.
        ClusterError: the cluster cannot be reached, lacks what the job needs, or refuses it. Nothing is left.
    """
    if isinstance(job, str | os.PathLike):
        from rankup.api.jobs import load

        job = load(job)
    if id is not None and not names.is_name(id, names.MAX_ID):
        raise InputError(
            f"{id!r} is not a valid run id",
            f"use at most {names.MAX_ID} lower-case letters, digits and hyphens, starting with a letter, "
            f"such as {names.to_name(id, names.MAX_ID)}",
        )
    run_id = id or names.new_id(job.name)
    try:
        if local:
            from rankup.backends.local import start

            return start(job, run_id)
        namespace = client.namespace if client else namespace or job.namespace
        job = job if namespace == job.namespace else job.replace(namespace=namespace)
        return _submit(job, run_id, client, context, kubeconfig)
    except SpecError as error:
        raise SpecError.of(job.locate(error.problems)) from None


def attach(
    run: str,
    *,
    unique: bool = False,
    namespace: str | None = None,
    context: str | None = None,
    kubeconfig: PathLike | None = None,
) -> KubernetesRun:
    """The run with this id, or the newest with this name, whoever started it.

    Raises:
        InputError: there is no such run or, with `unique`, there are several of that name.
    """
    from rankup.backends import kube
    from rankup.backends.kubernetes import observe
    from rankup.backends.kubernetes.run import KubernetesRun

    client = kube.connect(kubeconfig, context, namespace)
    try:
        found = observe.find(client, run, unique=unique)
    except BaseException:
        client.close()
        raise
    return KubernetesRun(client, found.id, found.record)


def ls(*, namespace: str | None = None, context: str | None = None, kubeconfig: PathLike | None = None) -> list[Status]:
    """The status of every run in the namespace, oldest first."""
    from concurrent.futures import ThreadPoolExecutor
    from functools import partial

    from rankup.backends import kube
    from rankup.backends.kubernetes import observe
    from rankup.backends.kubernetes.run import current_status

    with kube.connect(kubeconfig, context, namespace) as client, ThreadPoolExecutor(8) as pool:
        return list(pool.map(partial(current_status, client), observe.snapshots(client)))


def _submit(job: Job, run_id: str, shared: Client | None, context: str | None, kubeconfig: PathLike | None) -> Run:
    """The job's own mistakes come before the cluster's."""
    from rankup import plan
    from rankup.backends import kube
    from rankup.backends.kubernetes.submit import prepare, submit

    submission = prepare(plan.build(job, run_id))
    client = shared or kube.connect(kubeconfig, context, job.namespace)
    try:
        return submit(client, submission)
    except BaseException:
        if not shared:
            client.close()
        raise
