"""Warnings about a job that will run, but probably not as its author wants."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import PurePosixPath

from rankup.base.catalog.machines import Machine
from rankup.base.catalog.variables import judge
from rankup.base.errors import FieldPath, Problem
from rankup.plan import warmth
from rankup.plan.command import masks_failure
from rankup.runs import Record
from rankup.spec.model import Job


def warnings(job: Job, machine: Machine, record: Record) -> Iterator[Problem]:
    """Each doubt, with the field that raises it."""
    for message, hint, path in (
        *_sizes(job, machine, record),
        *_variables(job, machine, record),
        *_features(job),
    ):
        yield Problem(message, hint, path, severity="warning")
    if job.gpus is None and job.machine is None:
        yield Problem(
            "the job asks for no GPUs",
            "set `machine` or `gpus`; `gpus: 0` says that you mean it",
            severity="note",
        )


Doubt = tuple[str, str, FieldPath]


def _sizes(job: Job, machine: Machine, record: Record) -> Iterator[Doubt]:
    if machine.neuron and job.procs is None and record.launcher != "none":
        hint = "set `procs` to the NeuronCores per node: 32 on trn1.32xlarge"
        yield (
            "a Neuron device holds several cores, so one rank per device leaves some idle",
            hint,
            ("machine",),
        )
    elif not machine.neuron and 0 < record.gpus < record.procs:
        message = f"{record.procs} ranks share {record.gpus} GPUs, and NCCL refuses two ranks on one GPU"
        yield message, "remove `procs`", ("procs",)
    if machine.name and not machine.node_labels and not job.node_selector:
        message = f"{machine.name} is not in the catalogue, so nothing keeps the pods on such nodes"
        yield message, "add a `node_selector`", ("machine",)
    if record.fabric == "tcp" and job.nodes > 1 and record.gpus and machine.fabric not in (None, "tcp"):
        message = f"{machine.name} has {machine.fabric}, which `fabric: tcp` leaves unused"
        yield message, "remove `fabric` for full speed", ("fabric",)


def _variables(job: Job, machine: Machine, record: Record) -> Iterator[Doubt]:
    for name, entry in job.env.items():
        value = None if entry.value is None or entry.private or "$" in entry.value else entry.value
        verdict = judge(name, value, record.fabric, machine if machine.name else None, multi_node=job.nodes > 1)
        if verdict and verdict.severity != "info":
            yield verdict.message, verdict.hint, ("env", name)


def _features(job: Job) -> Iterator[Doubt]:
    if isinstance(job.command, str) and (remedy := masks_failure(job.command)):
        yield (
            "the shell reports only the last step's exit code, so a crash would pass for success",
            remedy,
            ("command",),
        )
    lasting = [path for path, mount in job.mounts.items() if mount.pvc or mount.gcs]
    if job.results and not job.pod and not any(map(PurePosixPath(job.results).is_relative_to, lasting)):
        message = f"{job.results} is on no claim or bucket, so on a cluster it is gone when the pods end"
        yield message, "mount a claim there, as in `mounts: {/results: pvc:NAME}`", ("results",)
    if job.grace and job.grace.fault and job.grace.fault != job.grace.stop and not job.supervise:
        yield "`grace.fault` needs the agent, which is off", "remove `supervise: false`", ("grace",)
    if job.warm_restart and (obstacle := warmth.obstacle(job)):
        why, remedy = obstacle
        yield f"`warm_restart` does nothing, and a restart will be cold: {why}", remedy, ("warm_restart",)
    for field in ("timeout", "stall_timeout", "history", "health_check", "fail_on_nan", "notify"):
        if not job.supervise and getattr(job, field):
            yield f"`{field}` needs the agent, which is off", "remove `supervise: false`", (field,)
