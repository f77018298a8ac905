"""AWS Elastic Fabric Adapter, which NCCL and the Neuron runtime reach through libfabric.

aws-ofi-nccl tunes itself for each instance type, and pinning NCCL_ALGO or NCCL_PROTO turns its tuner off. So the
only variables here are those that make a slow path an error.
"""

from __future__ import annotations

from rankup.base.catalog.machines import Machine
from rankup.base.errors import SpecError
from rankup.plan.fabrics.common import check_count, on_host_network, only_transport
from rankup.plan.model import Setting, Tuning
from rankup.spec.model import Job

RESOURCE = "vpc.amazonaws.com/efa"
_PROVIDER = Setting("FI_PROVIDER", "efa", "keeps libfabric off its TCP provider")
_DEVICE_RDMA = Setting("FI_EFA_USE_DEVICE_RDMA", "1", "the NIC reads accelerator memory, with no host copy")
_GDR_CHECK = "OFI_NCCL_DISABLE_GDR_REQUIRED_CHECK"


def tune(job: Job, machine: Machine, gpus: int) -> Tuning:
    """Take every device, since each serves the GPUs nearest to it."""
    count = machine.nics if job.fabric.count is None else job.fabric.count
    if count is None:
        raise SpecError(
            "the number of EFA devices on each node is not known",
            "name the instance type, as in `machine: p5.48xlarge`, or write `fabric: {type: efa, count: 4}`",
            path=("fabric",),
        )
    warnings = check_count(count, machine)
    resource = job.fabric.resource or machine.fabric_resource or RESOURCE
    resources = [Setting(resource, str(count), "without EFA devices NCCL has only sockets")]
    if machine.hugepages_2mi:
        resources.append(Setting("hugepages-2Mi", machine.hugepages_2mi, "libfabric's message buffers"))
    return Tuning(
        env=_neuron_env(job) if machine.neuron else _nccl_env(job, machine),
        resources=tuple(resources),
        host_network=bool(job.fabric.host_network),
        topology="topology.kubernetes.io/zone",
        gpudirect=bool(machine.gpudirect_rdma and gpus and not machine.neuron and not job.fabric.fallback),
        warnings=warnings,
    )


def _nccl_env(job: Job, machine: Machine) -> tuple[Setting, ...]:
    # Every plugin release answers to this name; "Libfabric" fails before 1.13.
    env = [*only_transport(job, "AWS Libfabric"), _PROVIDER]
    if machine.efa_rdma_read and not job.fabric.fallback:  # libfabric aborts on it where the NIC has no RDMA read
        env.append(_DEVICE_RDMA)
    if machine.plugin_requires_gdr and job.fabric.fallback:
        env.append(Setting(_GDR_CHECK, "1", "`fallback: true` allows copies through host memory"))
    elif machine.plugin_requires_gdr:
        env.append(Setting(_GDR_CHECK, "0", "EFA without GPUDirect is an error, whatever the image sets"))
    return tuple(env)


def _neuron_env(job: Job) -> tuple[Setting, ...]:
    """Neuron has no socket fallback to forbid, and its plugin does not turn fork safety on by itself."""
    env = [
        _PROVIDER,
        _DEVICE_RDMA,
        Setting("FI_EFA_FORK_SAFE", "1", "before Linux 5.15 the Neuron runtime stays on one node without it"),
    ]
    if not on_host_network(job):
        env.append(Setting("CCOM_SOCKET_IFNAME", "eth0", "the collectives' control channel"))
    return tuple(env)
