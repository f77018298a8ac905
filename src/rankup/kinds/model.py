"""A row of the table of kinds: how to write the workload, and how to read it back from a cluster."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from rankup.base.errors import Problem
from rankup.plan.model import Mount, Object, Plan

MANAGED_BY = "app.kubernetes.io/managed-by"
RUN_LABEL = "rankup.dev/run"
NAME_LABEL = "rankup.dev/name"
FORMAT_LABEL = "rankup.dev/format"
ROLE_LABEL = "rankup.dev/role"  # "launcher", on a pod that holds no ranks
NODE_LABEL = "rankup.dev/node"  # the node's index, where no controller labels it
RECORD = "rankup.dev/run-record"
MAIN = "main"


@dataclass(frozen=True)
class Resource:
    """A namespaced type of the API."""

    api_version: str
    kind: str
    plural: str


def _no_problems(plan: Plan) -> Iterable[Problem]:
    return ()


@dataclass(frozen=True)
class Kind:
    """One way to wrap a plan. The workload is named by the run's id, and its pods carry RUN_LABEL."""

    resource: Resource  # the workload; for `pods`, each Pod
    build: Callable[[Plan, Mount | None], list[Object]]  # from the plan and its code's volume; the workload last
    succeeded: str | None = "Complete"  # the condition of success; None where only the pods tell
    suspend: tuple[str, ...] = ("spec", "suspend")  # the field that deletes the pods and makes no more
    container: str = MAIN
    operator: str | None = None  # what the cluster must have installed
    extra: tuple[Resource, ...] = ()  # other custom resources that it makes
    ssh_key: bool = True  # whether MPI needs a key pair from rankup
    recreates: bool = False  # whether its controller can restart a gang that has no supervisor
    check: Callable[[Plan], Iterable[Problem]] = _no_problems  # errors for what cannot work, and warnings

    def outcome(self, workload: Object) -> tuple[Literal["succeeded", "failed"], str] | None:
        """How the controller says that the workload ended, and its message; None until it has."""
        for condition in (workload.get("status") or {}).get("conditions") or ():
            if self.succeeded and condition.get("status") == "True":
                message = str(condition.get("message") or condition.get("reason") or "")
                if condition.get("type") == self.succeeded:
                    return "succeeded", message
                if condition.get("type") == "Failed":
                    return "failed", message
        return None

    def suspended(self, workload: Object) -> bool:
        """Whether a queue or a user holds the workload back."""
        if not self.suspend:
            return bool(workload.get("spec", {}).get("schedulingGates"))
        for key in self.suspend[:-1]:
            workload = workload.get(key) or {}
        return bool(workload.get(self.suspend[-1]))

    def suspend_patch(self) -> Object | None:
        """The merge patch that suspends the workload, or None where the pods must be deleted instead."""
        patch: Object | None = None
        for key in reversed(self.suspend):
            patch = {key: patch or True}
        return patch
