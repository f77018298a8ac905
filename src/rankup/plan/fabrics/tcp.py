"""Plain TCP: no devices, and nothing to fall back from."""

from __future__ import annotations

from rankup.base.catalog.machines import Machine
from rankup.plan.fabrics.common import on_host_network
from rankup.plan.model import Setting, Tuning
from rankup.spec.model import Job


def tune(job: Job, machine: Machine, gpus: int) -> Tuning:
    """Name the interface only on the pod network, where it is always eth0. With `fallback`, NCCL picks."""
    env = []
    if job.nodes > 1 and gpus and not machine.neuron and not job.fabric.fallback:
        env.append(Setting("NCCL_NET", "Socket", "NCCL does not try a plugin that has no devices"))
        if not on_host_network(job):
            env.append(Setting("NCCL_SOCKET_IFNAME", "eth0", "the pod network's interface"))
    return Tuning(env=tuple(env), host_network=bool(job.fabric.host_network))
