"""What was asked for, checked once, and what each tool gives back.

Every value is matched against the form AWS allows before it is used, so none can mean anything special
to YAML, to CloudFormation's `Fn::Sub` or to the shell.
"""

import re
from dataclasses import dataclass, field

from rankup.base.catalog.machines import Machine
from rankup.base.errors import InputError

GROUP_LABEL = "rankup.dev/nodegroup"
MAX_NODES = 10_000

# Field: the pattern it must match and, for the error, a value that does.
_FORMS = {
    "name": (r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", "up to 40 lower-case letters, digits and dashes"),
    "cluster": (r"[0-9A-Za-z][\w-]{0,99}", "an EKS cluster's name, such as training"),
    "zone": (r"[a-z]{2,4}(-[a-z]+)+-\d+(-[a-z]+-\d+)?[a-z]", "one availability zone, such as us-west-2b"),
    "subnet": (r"subnet-([0-9a-f]{8}|[0-9a-f]{17})", "one subnet id, such as subnet-0123456789abcdef0"),
    "reservation": (r"cr-[0-9a-f]{8,17}", "a reservation id, such as cr-0123456789abcdef0"),
    "placement_group": (r"\w[\w.-]{0,254}", "the name of an existing placement group"),
    "node_role": (r"\w[\w+=,.@-]{0,63}", "an IAM role's name, not its ARN"),
}


@dataclass(frozen=True)
class NodeGroup:
    """Nodes of one type in one zone. What is left as None is asked for when the commands run."""

    machine: Machine
    nodes: int
    name: str | None = None
    efa: bool | None = None
    cluster: str | None = None
    zone: str | None = None
    subnet: str | None = None
    reservation: str | None = None
    capacity_block: bool = False
    placement_group: str | None = None
    node_role: str | None = None
    disk: int = 500
    taint: bool = True

    def __post_init__(self) -> None:
        if self.machine.cloud != "aws":
            raise InputError(
                f"{self.machine.name} is not an AWS machine, and node groups are written for EKS only",
                hint="`rankup machines` lists the AWS ones, such as p5.48xlarge",
            )
        if not 1 <= self.nodes <= MAX_NODES:
            raise InputError(f"--nodes is {self.nodes}", hint=f"give a number from 1 to {MAX_NODES}")
        if not 20 <= self.disk <= 16_384:
            raise InputError(f"--disk is {self.disk}", hint="give a size from 20 to 16384 GiB")
        if self.efa and self.machine.fabric != "efa":
            raise InputError(f"{self.machine.name} has no EFA", hint="leave out --efa")
        if self.capacity_block and not self.reservation:
            raise InputError("a Capacity Block needs its id", hint="add --reservation cr-...")
        if self.capacity_block and self.placement_group:
            raise InputError("a Capacity Block places its own instances", hint="leave out --placement-group")
        for key, (pattern, wanted) in _FORMS.items():
            value = getattr(self, key)
            if value is not None and not re.fullmatch(pattern, value, re.ASCII):
                raise InputError(f"--{key.replace('_', '-')} cannot be {value!r}", hint=f"give {wanted}")

    @property
    def title(self) -> str:
        """The name of the group, and the stem of its files, stacks and Helm releases."""
        return self.name or self.machine.name.replace(".", "-")

    @property
    def has_efa(self) -> bool:
        return self.machine.fabric == "efa" and self.efa is not False

    @property
    def makes_placement_group(self) -> bool:
        """Reserved capacity already sits somewhere, and a new placement group would fail to reach it."""
        return not self.reservation and not self.placement_group

    @property
    def region(self) -> str | None:
        found = re.match(r".*?-\d+", self.zone or "")
        return found[0] if found else None

    @property
    def labels(self) -> dict[str, str]:
        labels = {GROUP_LABEL: self.title}
        if not self.machine.neuron:
            # NVIDIA's chart selects on this, and nodeadm sets it only from Kubernetes 1.35.
            labels["nvidia.com/gpu.present"] = "true"
        return labels

    @property
    def taints(self) -> list[dict[str, str]]:
        """Keeps ordinary pods off; jobs that name the machine tolerate its accelerator's key."""
        if not self.taint:
            return []
        return [{"key": self.machine.gpu_resource, "value": "true", "effect": "NoSchedule"}]


@dataclass(frozen=True)
class Bundle:
    """Files by name, the tool's own template first, and POSIX shell lines to run beside them."""

    files: dict[str, str]
    apply: list[str]
    remove: list[str]
    notes: list[str] = field(default_factory=list)
    apply_inputs: list[str] = field(default_factory=list)
    remove_inputs: list[str] = field(default_factory=list)

    @property
    def template(self) -> str:
        return next(iter(self.files.values()))

    @property
    def apply_script(self) -> str:
        return "\n".join(["set -eu", *self.apply_inputs, *self.apply, ""])

    @property
    def remove_script(self) -> str:
        return "\n".join(["set -eu", *self.remove_inputs, *self.remove, ""])
