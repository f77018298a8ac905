"""What several fabrics share."""

from __future__ import annotations

from rankup.base.catalog.machines import Machine
from rankup.base.errors import Problem, SpecError
from rankup.plan.model import Setting
from rankup.spec.model import Job


def only_transport(job: Job, name: str) -> tuple[Setting, ...]:
    """Admit one NCCL transport, because NCCL otherwise takes sockets and says so only in an INFO line."""
    if job.fabric.fallback:
        return ()
    return (Setting("NCCL_NET", name, "NCCL fails instead of falling back to sockets"),)


def on_host_network(job: Job) -> bool:
    """Whether the user put the pod on the node's network, where interface names depend on the node image."""
    return bool(job.fabric.host_network or job.pod.get("spec", {}).get("hostNetwork"))


def check_count(count: int, machine: Machine) -> tuple[Problem, ...]:
    """Refuse a number of NICs that cannot be had, and warn of one that leaves some idle."""
    path = ("fabric", "count")
    if count < 1:
        raise SpecError("a fabric needs at least one device", "ask for some, or write `fabric: tcp`", path=path)
    if machine.nics and count > machine.nics:
        raise SpecError(
            f"{machine.name or 'the machine'} has {machine.nics} fabric devices, so no node can give {count}",
            "leave `count` out to take them all",
            path=path,
        )
    if machine.nics and count < machine.nics:
        message = f"{count} of the machine's {machine.nics} fabric devices give only that share of its bandwidth"
        return (Problem(message, "leave `count` out to take them all", path, severity="warning"),)
    return ()
