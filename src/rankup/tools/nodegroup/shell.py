"""Pieces of the apply and remove scripts that the tools share."""

import shlex

from rankup.tools.nodegroup.model import NodeGroup

_MEANINGS = {
    "CLUSTER": "the name of the EKS cluster",
    "SUBNET": "the id of one private subnet",
    "ZONE": "one availability zone",
    "AWS_REGION": "the region of the cluster",
}
# What stands in a file for a value that was not given. Each is a legal value, so the file still validates.
MARKERS = {"CLUSTER": "CLUSTER-NAME", "ZONE": "AVAILABILITY-ZONE", "AWS_REGION": "AWS-REGION"}


def zone_input(group: NodeGroup) -> list[str]:
    """The zone is an input only where no subnet settles it."""
    return [] if group.subnet else ["ZONE"]


def inputs(group: NodeGroup, *names: str) -> list[str]:
    """Set each variable that a flag gave; stop before anything is made if another is missing."""
    given = {"CLUSTER": group.cluster, "SUBNET": group.subnet, "ZONE": group.zone, "AWS_REGION": group.region}
    lines = [f"export AWS_REGION={group.region}"] if group.region and "AWS_REGION" not in names else []
    for name in names:
        if value := given[name]:
            lines.append(f"export {name}={shlex.quote(value)}")
        else:
            lines.append(f': "${{{name}:?set it to {_MEANINGS[name]}}}"')
    return lines


def unfilled(text: str) -> list[str]:
    return [name for name, marker in MARKERS.items() if marker in text]


def filled(file: str, text: str, command: str, **more: str) -> str:
    """`command -f FILE`, through sed if the file holds markers; `more` maps further variables to theirs."""
    markers = {name: MARKERS[name] for name in unfilled(text)} | more
    if not markers:
        return f"{command} -f {file}"
    edits = " ".join(f'-e "s/{marker}/${name}/g"' for name, marker in markers.items())
    return f"sed {edits} {file} |\n  {command} -f -"


def marker_notes(text: str) -> list[str]:
    markers = [MARKERS[name] for name in unfilled(text)]
    if not markers:
        return []
    return [f"the commands fill in {', '.join(markers)}; --cluster and --zone write them into the file"]


def cluster_fact(variable: str, query: str) -> str:
    """An assignment of its own, because `set -e` does not see a lookup that fails inside an argument."""
    return f'{variable}=$(aws eks describe-cluster --name "$CLUSTER" --query cluster.{query} --output text)'


def stack_name(group: NodeGroup) -> str:
    """Holds the cluster's name, or the same group on a second cluster would take over the first's stack."""
    return f'STACK=$(printf %s "rankup-$CLUSTER-{group.title}" | tr _ -)'


def deploy(file: str, parameters: dict[str, str], *flags: str) -> str:
    overrides = " ".join(f'"{key}={value}"' for key, value in parameters.items())
    head = " ".join(['aws cloudformation deploy --stack-name "$STACK" --template-file', file, *flags])
    return f"{head} \\\n  --parameter-overrides {overrides}"


def stack_output(variable: str, key: str) -> str:
    return (
        f'{variable}=$(aws cloudformation describe-stacks --stack-name "$STACK" --output text \\\n'
        f"  --query \"Stacks[0].Outputs[?OutputKey=='{key}'].OutputValue\")"
    )


def delete_stack(group: NodeGroup) -> list[str]:
    return [
        stack_name(group),
        'aws cloudformation delete-stack --stack-name "$STACK"',
        'aws cloudformation wait stack-delete-complete --stack-name "$STACK"',
    ]
