"""The machine catalogue. A figure that no source gives is None, which never means zero or false."""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

INSTANCE_TYPE = "node.kubernetes.io/instance-type"
VENDORS = {"nvidia.com": "nvidia", "amd.com": "amd", "aws.amazon.com": "aws"}


@dataclass(frozen=True)
class Machine:
    """One node type. A job with no `machine:` is planned for `Machine()`, of which nothing is known."""

    name: str = ""
    cloud: str | None = None
    arch: str | None = None
    vendor: str = "nvidia"
    gpu_model: str | None = None
    gpus: int | None = None
    gpu_memory_gb: int | None = None
    gpu_resource: str = "nvidia.com/gpu"
    cpus: int | None = None
    memory_gib: int | None = None
    allocatable_cpu: str | None = None  # what pods may request, before DaemonSets and huge pages
    allocatable_memory: str | None = None
    fabric: str | None = None
    fabric_resource: str | None = None
    fabric_resource_options: Any = None  # names seen where the administrator chooses one
    nics: int | None = None  # devices that carry accelerator traffic
    network_cards: int | None = None
    network_gbps: float | None = None  # over all those devices
    gpudirect_rdma: bool | None = None
    efa_rdma_read: bool | None = None
    plugin_requires_gdr: bool | None = None  # aws-ofi-nccl refuses to run here without GPUDirect
    hugepages_2mi: str | None = None
    node_labels: dict[str, str] = field(default_factory=dict)
    hyperpod_name: str | None = None  # its instance type under SageMaker HyperPod
    vendor_env: dict[str, str] = field(default_factory=dict)  # the vendor's advice with host networking
    nccl_topology_file: str | None = None
    gfx: str | None = None
    unconfirmed: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()

    @property
    def neuron(self) -> bool:
        """Whether its accelerators are Trainium devices, which do not use NCCL."""
        return self.gpu_resource.startswith("aws.amazon.com/neuron")


@functools.cache
def machines() -> tuple[Machine, ...]:
    """Every machine of the catalogue."""
    table = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    for row in table["machines"]:
        row["sources"] = tuple(table["sources"][index] for index in row["sources"])
        row["unconfirmed"] = tuple(row.get("unconfirmed", ()))
    return tuple(Machine(**row) for row in table["machines"])


def find(name: str) -> Machine | None:
    """The machine of that name, in any letter case. A HyperPod name selects HyperPod's nodes."""
    wanted = name.strip().lower()
    for machine in machines():
        if machine.name.lower() == wanted:
            return machine
        if machine.hyperpod_name == wanted:
            return replace(machine, node_labels={INSTANCE_TYPE: wanted})
    return None
