"""One name in DNS for all of a run's pods, where its operator gives rankup none for each.

When the run has no key, the lead admits only peers whose address this name gives.
"""

from __future__ import annotations

from rankup.kinds import objects
from rankup.plan.model import Plan, Setting
from rankup.runs.cluster import Object


def variables(plan: Plan) -> tuple[Setting, ...]:
    return (Setting("RANKUP_MEMBERS", f"{plan.id}-nodes"),) if plan.job.supervise else ()


def service(plan: Plan) -> list[Object]:
    return [objects.service(plan, f"{plan.id}-nodes")] if plan.job.supervise else []
