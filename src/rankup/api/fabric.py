"""Prove the network between nodes, and find the nodes that hold it back."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rankup import kinds
from rankup.api import runs
from rankup.api.jobs import load, render
from rankup.backends import kube
from rankup.backends import local as local_backend
from rankup.backends.kubernetes import objects, room
from rankup.backends.kubernetes.run import KubernetesRun
from rankup.backends.local import fit
from rankup.base.errors import ClusterError, InputError
from rankup.runs import Run
from rankup.runs.cluster import Node
from rankup.spec.model import Job
from rankup.tools.fabrictest import baselines, fleet, jobs
from rankup.tools.fabrictest.hunt import Hunt, hunt
from rankup.tools.fabrictest.judge import Check, Report
from rankup.tools.fabrictest.runner import Runner
from rankup.tools.fabrictest.saved import collective_name
from rankup.tools.fabrictest.search import TOLERANCE

LABEL = "rankup.dev/fabric"

Progress = Callable[[str], None]


def fabric_test(
    job: Job | str | Path,
    *,
    nodes: int = 2,
    collective: str = "all_reduce",
    local: bool = False,
    logs: str | Path | None = None,
    namespace: str | None = None,
    context: str | None = None,
    kubeconfig: str | None = None,
    progress: Progress = lambda text: None,
    **options: Any,
) -> Report:
    """Run one collective on `nodes` nodes with the job's image and settings, and judge it.

    `options` are `tool`, `min_busbw` (GB/s), `min_size` and `max_size` (bytes), `timeout` and
    `start_timeout` (seconds). The run is removed afterwards; `logs` is a folder that keeps its output.
    """
    job = _job(job).replace(nodes=nodes)
    how = jobs.Options(collective_name(collective), **options)
    folder = Path(logs) if logs else None
    if local:
        return _test_here(job, how, folder, progress)
    with kube.connect(kubeconfig, context, namespace or job.namespace) as client:
        return _runner(client, how, folder, progress).test(job).report


def find_bad_nodes(
    job: Job | str | Path,
    *,
    nodes: int | None = None,
    only_nodes: Sequence[str] = (),
    all_pairs: bool = False,
    tolerance: float = TOLERANCE,
    label: bool = False,
    cordon: bool = False,
    collective: str = "all_reduce",
    logs: str | Path | None = None,
    namespace: str | None = None,
    context: str | None = None,
    kubeconfig: str | None = None,
    progress: Progress = lambda text: None,
    **options: Any,
) -> Hunt:
    """Test the free nodes that the job could run on, in pairs: all of them, the first `nodes`, or `only_nodes`.

    A pair is slow when it is `tolerance` below the healthy pairs. Nodes are changed only by `label`
    (rankup.dev/fabric=good or bad) and `cordon`. `options` are those of `fabric_test`.
    """
    if not 0 < tolerance < 1 or (nodes is not None and nodes < 2):
        raise InputError("a search needs 2 nodes or more, and a tolerance between 0 and 1", "try --tolerance 0.25")
    job = _job(job).replace(nodes=2)
    options.setdefault("timeout", jobs.PAIR_TIMEOUT)
    how = jobs.Options(collective_name(collective), quick=True, **options)
    test = jobs.build(job, how)
    with kube.connect(kubeconfig, context, namespace or job.namespace) as client:
        if (label or cordon) and not client.can("patch", kube.NODES):
            raise ClusterError("you may not patch nodes", "leave out --label and --cordon")
        chosen = _choose(client, test, only_nodes, nodes, progress)
        baseline = baselines.find(test.expected.machine, how.collective, 2)
        floor = how.min_busbw or (baseline.floor if baseline else None)
        runner = _runner(client, how, Path(logs) if logs else None, progress)
        found = hunt(runner, job, chosen.groups, floor, tolerance, all_pairs)
        found.findings.skipped.update(chosen.skipped)
        return dataclasses.replace(found, unmarked=_mark(client, found, label, cordon, progress))


def fabric_test_yaml(job: Job | str | Path, *, nodes: int = 2, collective: str = "all_reduce", **options: Any) -> str:
    """The manifests of the run that `fabric_test` would start. It needs no cluster."""
    test = jobs.build(_job(job).replace(nodes=nodes), jobs.Options(collective_name(collective), **options))
    return render(test.job)


def _job(job: Job | str | Path) -> Job:
    return job if isinstance(job, Job) else load(job)


def _stop(run: Run) -> None:
    if not run.status().done:
        run.stop()


def _test_here(job: Job, how: jobs.Options, logs: Path | None, progress: Progress) -> Report:
    """A local run has only loopback, so it passes only a job that asks for no more."""
    asked = jobs.build(job, how).plan.fabric
    fitted = fit.fit(job, fit.find_gpus(), fit.cores())
    for note in fitted.notes:
        progress(str(note))
    report = Runner(local_backend.start, _stop, how, True, logs, progress).test(fitted.job).report
    if asked == "tcp":
        return report
    message = f"a local run's traffic stays on this machine, so it cannot prove {asked}"
    wrong = Check("transport", "fail", message, "leave out --local, or add --fabric tcp")
    return dataclasses.replace(report, checks=(*(c for c in report.checks if c.name != "transport"), wrong))


def _runner(client: kube.Client, how: jobs.Options, logs: Path | None, progress: Progress) -> Runner:
    def remove(run: Run) -> None:
        assert isinstance(run, KubernetesRun)
        try:
            run.remove()
        except ClusterError as error:  # a dead node keeps its pod, and that must not cost the findings
            progress(f"warning: {error.message}; `rankup rm {run.id}` tries again")

    client.session.on_notice = progress
    return Runner(lambda job, run_id: runs.run(job, id=run_id, client=client), remove, how, False, logs, progress)


def _choose(
    client: kube.Client, test: jobs.Test, only: Sequence[str], limit: int | None, progress: Progress
) -> fleet.Fleet:
    try:
        nodes = [Node(node) for node in client.list(kube.NODES)]
    except kube.Forbidden as error:
        raise ClusterError(f"the search must list the nodes: {error.message}", "ask for that right") from error
    try:
        held = room.held(client, all_namespaces=True)
    except kube.Forbidden:
        progress("you may not list other namespaces' pods, so a busy node costs a minute to recognise")
        held = room.held(client, all_namespaces=False)
    # A search replaces the pod's node affinity with the pair's names, so the job's own is applied here.
    spec = objects.node_spec(kinds.manifests(test.plan, None))
    return fleet.choose(test.plan, spec, nodes, held, only, limit)


def _mark(client: kube.Client, found: Hunt, label: bool, cordon: bool, progress: Progress) -> dict[str, str]:
    """Label and cordon. Returns the nodes that refused, since an error here must not cost the findings."""
    verdicts = dict.fromkeys(found.findings.good if label else [], "good") | dict.fromkeys(found.bad_nodes, "bad")
    refused = {}
    for node, verdict in verdicts.items() if label or cordon else ():
        patch: dict[str, Any] = {"metadata": {"labels": {LABEL: verdict}}} if label else {}
        if cordon and verdict == "bad":
            patch["spec"] = {"unschedulable": True}
        try:
            client.patch(kube.NODES, node, patch)
        except ClusterError as error:
            refused[node] = error.message
            continue
        if "spec" in patch:
            progress(f"cordoned {node}; undo it with `kubectl uncordon {node}`")
    if label:
        progress(f"labelled {len(verdicts) - len(refused)} nodes {LABEL}=good or bad")
    return refused
