"""Say why a run is pending, hung or dead."""

from __future__ import annotations

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import IO, TYPE_CHECKING

from rankup.base.errors import InputError
from rankup.runs import Run, Status
from rankup.runs.cluster import Workload
from rankup.runs.cluster.labels import RUN_LABEL
from rankup.runs.facts import Facts
from rankup.runs.lines import EVENT_PREFIX
from rankup.tools.diagnose import Diagnosis
from rankup.tools.diagnose.analysis import diagnose, diagnose_logs
from rankup.tools.diagnose.saved import SavedLogs
from rankup.tools.diagnose.scan import Scanner

if TYPE_CHECKING:
    from rankup.backends.kube import Client
    from rankup.backends.kubernetes.run import KubernetesRun

Source = str | os.PathLike[str] | IO[bytes]

# A run counts as hung only if its ranks stand still, and it prints nothing, through this many samples.
STACK_SAMPLES, SAMPLE_PAUSE = 3, 1.5

_RUN = re.compile(r"[a-z][a-z0-9-]*")


def why(
    target: Run | Source | Iterable[Source],
    *,
    namespace: str | None = None,
    context: str | None = None,
    kubeconfig: str | os.PathLike[str] | None = None,
) -> Diagnosis:
    """The first cause of a failure, a hang or a wait. A running job is not disturbed.

    `target` is a `Run`, a run's id or name, any job as kubectl names it (`mpijob/NAME`), or saved logs: files,
    folders and open binary streams, with `-` for standard input. A file that exists wins over a run of its name.

    Raises:
        InputError: there is no such run or file.
        ClusterError: the cluster cannot be reached.
    """
    if isinstance(target, Run):
        return _why_run(target)
    if isinstance(target, str) and target != "-" and not os.path.exists(target):
        return _why_named(target, namespace, context, kubeconfig)
    single = isinstance(target, str | os.PathLike) or hasattr(target, "read")
    sources: Iterable[Source] = [target] if single else target  # type: ignore[list-item,assignment]
    logs = SavedLogs(sys.stdin.buffer if source == "-" else source for source in sources)
    found = diagnose_logs(logs)
    return replace(found, notes=(*found.notes, *logs.notes))


def _why_named(
    name: str, namespace: str | None, context: str | None, kubeconfig: str | os.PathLike[str] | None
) -> Diagnosis:
    from rankup.api.runs import attach
    from rankup.backends import kube
    from rankup.backends.kubernetes import foreign

    if kind := foreign.kind_of(name):
        with kube.connect(kubeconfig, context, namespace) as client:
            workload, pods = foreign.find(client, name)
            name = workload.label(RUN_LABEL)
            if not name or kind == "pod":
                state, message = foreign.state_of(workload, pods)
                return _why_foreign(client, workload, Facts(state, message, workload=workload, pods=pods))
    elif not _RUN.fullmatch(name):
        kinds = ", ".join(foreign.KINDS)
        raise InputError(
            "there is no such file or folder", f"or give a run, or KIND/NAME with one of {kinds}", file=name
        )
    run = attach(name, namespace=namespace, context=context, kubeconfig=kubeconfig)
    with run.client:
        return _why_run(run)


def _why_foreign(client: Client, workload: Workload, facts: Facts) -> Diagnosis:
    from rankup.backends.kubernetes import evidence

    scanner = Scanner()
    evidence.add_objects(client, workload.name, facts, workload.created)
    for log in evidence.logs(client, facts, supervised=False):
        scanner.scan(log.source, log.chunks, log.pod)
    if facts.state == "running":
        facts.notes.append("Stacks can be taken only in runs that rankup started, so a hang would not show.")
    return diagnose(scanner.findings, facts)


def _why_run(run: Run) -> Diagnosis:
    from rankup.backends.kubernetes.run import KubernetesRun

    if isinstance(run, KubernetesRun):
        return _why_cluster_run(run)
    facts, scanner = _facts(run, run.status()), Scanner()
    _sample_stacks(run, facts, lambda: sum(1 for _ in run.logs()))
    facts.indexes = {f"node{index}": index for index in range(run.record.nodes)}
    scanner.scan(run.id, _as_saved(run))
    return replace(diagnose(scanner.findings, facts), pod=None)


def _as_saved(run: Run) -> Iterable[bytes]:
    """A local run's lines as if each node were a pod."""
    for line in run.logs():
        text = EVENT_PREFIX + json.dumps(line.event) if line.event else line.text if line.rank is None else line
        yield f"[pod/node{line.node}] {line.time} {text}\n".encode(errors="replace")


def _why_cluster_run(run: KubernetesRun) -> Diagnosis:
    from rankup.backends.kubernetes import evidence, state

    snapshot = run.snapshot()
    facts, scanner = _facts(run, state.status(snapshot)), Scanner()
    facts.workload, facts.nodes_wanted = snapshot.workload, snapshot.size
    facts.released = bool(snapshot.ended)
    facts.pods = snapshot.gang or snapshot.pods
    facts.indexes = {pod.name: pod.index for pod in snapshot.gang}
    evidence.add_objects(run.client, run.id, facts, snapshot.created or "")
    _sample_stacks(run, facts, lambda: evidence.last_lines(run.client, facts))
    for log in evidence.logs(run.client, facts, run.record.supervised):
        scanner.scan(log.source, log.chunks, log.pod)
    return diagnose(scanner.findings, facts)


def _facts(run: Run, status: Status) -> Facts:
    record = run.record
    return Facts(
        status.state,
        status.message,
        status.fault,
        procs=None if record.launcher == "none" else record.procs,
        nodes_wanted=record.nodes,
        sockets_wanted=record.fabric == "tcp" or record.fallback,
    )


def _sample_stacks(run: Run, facts: Facts, output: Callable[[], object]) -> None:
    """`output` gives something that changes whenever the run prints."""
    if facts.state != "running":
        return
    before = output()
    for taken in range(STACK_SAMPLES):
        time.sleep(SAMPLE_PAUSE * bool(taken))
        if not (sample := run.stacks()):
            facts.notes.append("No stacks could be taken: that needs the supervisor, and ranks that run Python.")
            return
        facts.stacks.append(sample)
        facts.silent = output() == before
        if not facts.silent:
            return
