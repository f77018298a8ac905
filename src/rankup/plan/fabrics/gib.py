"""gIB, Google's RoCE plugin, on A3 Ultra, A4 and A4X. It needs no sidecar and no special rights."""

from __future__ import annotations

from rankup.base.catalog.machines import Machine
from rankup.base.errors import Problem
from rankup.plan.fabrics import gke
from rankup.plan.fabrics.common import only_transport
from rankup.plan.model import Mount, Tuning
from rankup.plan.sources import HostFolder
from rankup.spec.model import Job

_HOST = "/home/kubernetes/bin"


def tune(job: Job, machine: Machine, gpus: int) -> Tuning:
    """The NICs come from `networks`, or from a resource claim that the job's `pod:` patch names."""
    count = machine.nics or len(job.fabric.networks) or 8
    claims = job.pod.get("spec", {}).get("resourceClaims")
    annotations = {}
    if job.fabric.networks or not claims:
        # eth1 is a second host NIC, so the RDMA ones start at eth2.
        annotations = gke.networks(job, "gib", count, 2, [f"rdma-{index}" for index in range(count)])
    warnings = gke.warnings(job, machine, gpus, gke.LIB_DIR)
    if machine.name.startswith("a4x") and not claims:
        message = "NVLink between A4X nodes stays unused without a ComputeDomain"
        hint = "create one, and name its claim under `pod:` in `resourceClaims` and main's `resources.claims`"
        warnings += (Problem(message, hint, ("machine",), severity="warning"),)
    script = [
        gke.library_path(gke.LIB_DIR),
        *gke.source_profile(job, "/usr/local/gib/scripts/set_nccl_env.sh", "nccl-rdma-installer"),
    ]
    if job.fabric.fallback:
        script.append("unset NCCL_NET")  # Google's script sets it, and that would forbid the fallback
    return Tuning(
        env=only_transport(job, "gIB"),
        mounts=(
            Mount(
                "nvidia",
                "/usr/local/nvidia",
                HostFolder(f"{_HOST}/nvidia"),
                why="the driver and NCCL",
            ),
            Mount("gib", "/usr/local/gib", HostFolder(f"{_HOST}/gib"), why="the plugin's settings"),
        ),
        script=tuple(script),
        annotations=annotations,
        gpudirect=bool(gpus and not job.fabric.fallback),
        warnings=warnings,
    )
