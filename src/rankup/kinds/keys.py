"""The Secrets that a run needs. `run` makes them; rendered output never holds one, and says how to."""

from __future__ import annotations

import shlex

from rankup.plan.model import Plan
from rankup.runs.cluster.labels import MANAGED_BY, RUN_LABEL


def recipe(plan: Plan, ssh: bool, namespace: str | None) -> list[str]:
    """Commands that make the Secrets. Their labels let `rankup rm` remove them."""
    kubectl = "kubectl" + (f" -n {shlex.quote(namespace)}" if namespace else "")
    commands, names = [], []
    if ssh:
        names.append(f"{plan.id}-ssh")
        commands += [
            'key=$(mktemp -d) && ssh-keygen -q -t ed25519 -N "" -f "$key/id"',
            f'{kubectl} create secret generic {plan.id}-ssh --from-file="$key" && rm -r "$key"',
        ]
    if plan.private:
        names.append(f"{plan.id}-env")
        values = " ".join(f'--from-literal={name}="${name}"' for name in plan.private)
        commands.append(f"{kubectl} create secret generic {plan.id}-env {values}")
    if names:
        commands.append(f"{kubectl} label secret {' '.join(names)} {MANAGED_BY}=rankup {RUN_LABEL}={plan.id}")
    return commands
