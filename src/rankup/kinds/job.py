"""An Indexed Job and a headless Service: nothing to install, and one namespace's rights."""

from __future__ import annotations

from rankup.kinds import objects, placement, pod
from rankup.kinds.model import Kind, Resource
from rankup.plan.model import Mount, Plan
from rankup.runs.cluster import Object

JOB = Resource("batch/v1", "Job", "jobs")


def indexed(plan: Plan, template: Object) -> Object:
    """A Job's spec that replaces lost pods and never deletes one.

    Passing `backoffLimit` or a deadline would make the controller delete the running pods and their logs, so
    failures count per index, and the supervisor keeps the time.
    """
    retries = plan.job.retries if plan.job.supervise else 0  # a bare launcher cannot take a new peer in
    spec: Object = {
        "completionMode": "Indexed",
        "completions": plan.nodes,
        "parallelism": plan.nodes,
        "backoffLimitPerIndex": retries,
    }
    if retries:
        main = template["spec"]["containers"][0]["name"]
        spec["podReplacementPolicy"] = "Failed"
        spec["podFailurePolicy"] = {
            "rules": [
                {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                {
                    "action": "Ignore",
                    "onExitCodes": {"containerName": main, "operator": "In", "values": [143]},
                },
                {
                    "action": "FailIndex",
                    "onExitCodes": {"containerName": main, "operator": "NotIn", "values": [137]},
                },
            ]
        }
    return spec | {"template": template}


def build(plan: Plan, code: Mount | None) -> list[Object]:
    """The Job's controller gives each pod its index and the host name `ID-INDEX`."""
    wiring = pod.Wiring(pod.peers(f"{plan.id}-%d.{plan.id}"), {"subdomain": plan.id})
    return [
        objects.service(plan, plan.id),
        *placement.pod_group(plan, plan.nodes),
        objects.workload(plan, JOB, indexed(plan, pod.node(plan, code, wiring))),
    ]


KIND = Kind(JOB, build)
