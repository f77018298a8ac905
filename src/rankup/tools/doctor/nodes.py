"""Checks of the nodes, against their machine's catalogue entry and against the job's pod. Pure.

With a job they look at the nodes that it selects; without one, at every node.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction

from rankup.backends.kube import Object
from rankup.backends.kubernetes import fit, room
from rankup.backends.kubernetes.objects import label
from rankup.base.catalog import machines
from rankup.base.catalog.machines import INSTANCE_TYPE, Machine
from rankup.base.formats import quantity
from rankup.plan.model import Plan
from rankup.tools.diagnose.facts import dig
from rankup.tools.doctor.findings import Finding, Level, or_pass, some

_ZONE = "topology.kubernetes.io/zone"
_HUGE_PAGES = "hugepages-2Mi"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
# Labels by which feature discovery or the cloud says that a node has such a device.
_DEVICE_LABELS = {
    "nvidia.com/gpu.present": "nvidia.com/gpu",
    "nvidia.com/gpu.product": "nvidia.com/gpu",
    "cloud.google.com/gke-accelerator": "nvidia.com/gpu",
    "feature.node.kubernetes.io/amd-gpu": "amd.com/gpu",
}
_PLUGINS = {
    "nvidia.com/gpu": "NVIDIA's device plugin or GPU operator",
    "amd.com/gpu": "AMD's device plugin or GPU operator",
    "aws.amazon.com/neuron": "the Neuron device plugin",
    "vpc.amazonaws.com/efa": "the EFA device plugin, on nodes that were launched with EFA interfaces",
}


@dataclass(frozen=True)
class View:
    """The nodes in question. `plan` and `spec`, one node's pod, are there only with a job."""

    nodes: list[Object]
    plan: Plan | None
    spec: Object

    @classmethod
    def of(cls, nodes: list[Object], plan: Plan | None, spec: Object) -> "View":
        """A job that names GPUs but no machine selects every node, yet means only those with GPUs."""
        chosen = [node for node in nodes if plan is None or room.is_selected(spec, node)]
        if plan and plan.gpus and not plan.node_selector:
            wanted = plan.machine.gpu_resource
            having = [n for n in chosen if room.offered(n, wanted, "capacity") or wanted in _devices(n, None)]
            chosen = having or chosen
        return cls(chosen, plan, spec)

    def level(self, affected: Iterable[str]) -> Level:
        """A failure where the job has too few nodes without these, and otherwise a warning."""
        return "fail" if self.plan and len(self.nodes) - len(set(affected)) < self.plan.nodes else "warn"


def readiness(view: View) -> list[Finding]:
    """Nodes that are down or cordoned."""
    if not view.nodes:
        wanted = ", ".join(f"{key}={value}" for key, value in view.spec.get("nodeSelector", {}).items())
        message = "no node matches the job's selector" + f" ({wanted})" * bool(wanted)
        fix = "add nodes (see `rankup nodegroup`), unless an autoscaler will; or check `machine` and `node_selector`"
        return [Finding("nodes", "fail", message if view.plan else "the cluster has no nodes", fix)]
    down = [_name(node) for node in view.nodes if not room.is_ready(node)]
    cordoned = [_name(node) for node in view.nodes if dig(node, "spec", "unschedulable")]
    level = view.level(down + cordoned) if len(set(down + cordoned)) < len(view.nodes) else "fail"
    found = [
        *_about("nodes", level, down, "not Ready", "see `kubectl describe node`, and restart or replace it"),
        *_about("nodes", level, cordoned, "cordoned", "`kubectl uncordon` it once it is repaired"),
    ]
    return or_pass("nodes", found, f"{len(view.nodes)} Ready")


def devices(view: View) -> list[Finding]:
    """Nodes that advertise some of their GPUs or NICs, but not all.

    The catalogue cannot know an RDMA resource's name, which the administrator picks, so there a machine's
    nodes are held to the count that most of them have.
    """
    counts: dict[tuple[str, str], list[Fraction]] = defaultdict(list)
    for node in view.nodes:
        for resource in _extended(node) if (name := _machine(node, view.plan).name) else ():
            counts[name, resource].append(room.offered(node, resource, "capacity"))
    usual = {key: max(statistics.multimode(seen)) for key, seen in counts.items()}
    short, known = defaultdict(list), 0
    for node in view.nodes:
        expected, name = _devices(node, view.plan), _machine(node, view.plan).name
        known += any(expected.values())
        for resource in _extended(node):
            whole = expected.get(resource) or usual.get((name, resource), 0)
            whole = max(whole, room.offered(node, resource, "capacity"))
            if (count := room.offered(node, resource)) < whole:
                short[f"{count} of {whole} {resource}"].append(_name(node))
    fix = "a device is unhealthy or was never attached: reboot or replace the node, and --exclude-nodes meanwhile"
    if short or known:
        message = f"{known} of {len(view.nodes)} nodes are known machines, and none lacks a GPU or NIC"
        return or_pass("devices", _grouped("devices", "fail", short, fix), message)
    fix = f"label the nodes with {INSTANCE_TYPE}, or describe the machine in the job"
    return [Finding("devices", "unknown", "no node is a known machine, so there is no count to expect", fix)]


def plugins(view: View) -> list[Finding]:
    """Nodes that advertise none of a device that they have, or that the job asks for."""
    asked = {name for name, amount in fit.requests(view.spec).items() if "/" in name and amount}
    missing: dict[tuple[str, Level], list[str]] = defaultdict(list)
    for node in view.nodes:
        machine = _machine(node, view.plan)
        for resource in sorted(asked if view.plan else _devices(node, None)):
            # Small AWS machines are often launched without their one EFA, on purpose.
            optional = not view.plan and resource == machine.fabric_resource and not machine.gpudirect_rdma
            if not room.offered(node, resource, "capacity"):
                missing[resource, "warn" if optional else "fail"].append(_name(node))
    found = [
        finding
        for (resource, level), names in missing.items()
        for finding in _about(
            "plugins",
            level,
            names,
            f"no {resource} advertised",
            f"install {_PLUGINS.get(resource, 'its device plugin')}, with tolerations for these nodes' taints",
        )
    ]
    served = sorted({name for node in view.nodes for name in _extended(node)})
    return or_pass("plugins", found, f"advertised: {some(served, 5) or 'no devices'}")


def huge_pages(view: View) -> list[Finding]:
    """Nodes that reserve fewer huge pages than the job, or any job for their machine, asks for."""
    short, wanted = defaultdict(list), False
    for node in view.nodes:
        machine = _machine(node, None)
        usual = machine.hugepages_2mi if room.offered(node, machine.fabric_resource or "") else None
        need = fit.requests(view.spec).get(_HUGE_PAGES, Fraction()) if view.plan else quantity.parse(usual or 0)
        wanted |= bool(need)
        if (count := room.offered(node, _HUGE_PAGES)) < need:
            short[f"{quantity.of_bytes(count)} of the {quantity.of_bytes(need)} {_HUGE_PAGES} needed"].append(
                _name(node)
            )
    fix = "reserve them at boot (vm.nr_hugepages, as the EFA installer does), and restart the kubelet"
    return or_pass("hugepages", _grouped("hugepages", "fail", short, fix), "enough" if wanted else "none needed")


def zones(view: View) -> list[Finding]:
    """Fast fabrics end at the zone's edge, so nodes in several zones are several small clusters."""
    if view.plan and view.plan.nodes == 1:
        return [Finding("zones", "pass", "one node is always in one zone")]
    fleets = defaultdict(list)
    for node in view.nodes:
        machine = _machine(node, None)
        if view.plan or machine.fabric not in (None, "tcp"):
            fleets["the job's" if view.plan else f"the {machine.name}"].append(node)
    keys = dict.fromkeys([_ZONE, *_shared_keys(view)])
    found = [f for whose, nodes in fleets.items() for key in keys for f in _spread(view, whose, nodes, key)]
    if not found and view.plan and view.plan.fabric == "tcp":
        return [Finding("zones", "pass", "nothing holds the job to one zone")]
    if not found and fleets and not any(label(node, _ZONE) for node in view.nodes):
        return [Finding("zones", "unknown", f"the nodes have no {_ZONE} label", "label them, if they have zones")]
    return or_pass("zones", found, "no fabric is split" if fleets else "no node has a fast fabric")


def _spread(view: View, whose: str, nodes: list[Object], key: str) -> Iterator[Finding]:
    counts = Counter(filter(None, (label(node, key) for node in nodes)))
    places = some([f"{count} in {value}" for value, count in counts.most_common()], 4)
    fix = "keep the node group to one zone, in one placement group" if key == _ZONE else "add nodes, or drop `topology`"
    plan = view.plan
    binding = plan and (key in _shared_keys(view) or (plan.fabric != "tcp" and len(counts) > 1))
    if plan and binding and max(counts.values(), default=0) < plan.nodes <= len(nodes):
        message = f"the job needs {plan.nodes} nodes with one {key}; there are {places or 'none with that label'}"
        yield Finding("zones", "fail", message, fix if counts else f"label the nodes with {key}")
    elif len(counts) > 1 and key == _ZONE:
        yield Finding("zones", "warn", f"{whose} nodes are spread over zones: {places}", fix)


def taints(view: View) -> list[Finding]:
    """Taints that keep the job off its nodes; without a job, those that rankup does not tolerate unasked."""
    blocked = defaultdict(list)
    for node in view.nodes:
        for taint in dig(node, "spec", "taints") or []:
            # Readiness and cordons have a check of their own.
            own = taint["key"].removeprefix("node.kubernetes.io/") in ("not-ready", "unreachable", "unschedulable")
            usual = not view.plan and (taint["key"] in _extended(node) or not _extended(node))
            pod: Object = {"containers": [], "tolerations": view.spec.get("tolerations")}
            if not (own or usual) and fit.misfit(pod, {"metadata": node["metadata"], "spec": {"taints": [taint]}}):
                value = f"={taint['value']}" if taint.get("value") else ""
                blocked[f"the taint {taint['key']}{value}:{taint['effect']} is not tolerated"].append(_name(node))
    level = view.level(name for names in blocked.values() for name in names)
    fix = "add it under `tolerations:` if the nodes are meant for you, or have it removed"
    return or_pass("taints", _grouped("taints", level, blocked, fix), "none in the way")


def fits(view: View, held: room.Held | None) -> list[Finding]:
    """Whether all the job's pods would be placed right now. `held` is None where other pods cannot be seen."""
    assert view.plan is not None
    apart = view.spec.get("hostNetwork") or dig(view.spec, "affinity", "podAntiAffinity", _REQUIRED)
    keys = _shared_keys(view)
    places: Counter[tuple[str, ...]] = Counter()
    reasons: Counter[str] = Counter()
    for node in view.nodes:
        count, scarce = room.slots(view.spec, node, held or {})
        place = tuple(label(node, key) for key in keys)
        reason = fit.misfit(view.spec, node) if room.is_ready(node) else "not Ready"
        reason = reason or (None if all(place) else f"without the label {keys[place.index('')]}")
        if reason or not count:
            reasons[reason or f"whose {scarce} other pods hold"] += 1
        else:
            places[place] += 1 if apart else count
    most, need = max(places.values(), default=0), view.plan.nodes
    if most < need:
        why = "; ".join(f"{count} {reason}" for reason, count in reasons.most_common(3))
        message = f"there is room for {most} of its {need} nodes" + f" in one {', '.join(keys)}" * (len(places) > 1)
        fix = "wait for other runs (`rankup ls`), add nodes, or ask for less"
        return [Finding("fit", "fail", message + f" (nodes: {why})" * bool(why), fix)]
    if held is None:
        message = "enough nodes exist, but you may not list the pods that could be holding them"
        return [Finding("fit", "unknown", message, "ask for the right to list pods in all namespaces")]
    return [Finding("fit", "pass", f"there is room for its {need} node{'s' * (need > 1)} now")]


def _shared_keys(view: View) -> list[str]:
    """The labels whose value all of the job's nodes must share."""
    keys = [term["topologyKey"] for term in dig(view.spec, "affinity", "podAffinity", _REQUIRED) or []]
    asked = view.plan and view.plan.nodes > 1 and view.plan.job.topology
    return list(dict.fromkeys([*keys, asked] if asked else keys))


def _machine(node: Object, plan: Plan | None) -> Machine:
    """What the node says it is, unless the job describes or selects that very machine."""
    own = machines.find(label(node, INSTANCE_TYPE))
    return plan.machine if plan and (plan.machine.node_labels or own is None) else own or Machine()


def _devices(node: Object, plan: Plan | None) -> dict[str, int]:
    """The devices that the node ought to have, with 0 for an unknown count."""
    machine = _machine(node, plan)
    expected = {resource: 0 for key, resource in _DEVICE_LABELS.items() if label(node, key) not in ("", "false")}
    if machine.gpus:
        expected[machine.gpu_resource] = machine.gpus
    if machine.fabric_resource and machine.nics:
        expected[machine.fabric_resource] = machine.nics
    if any(name.startswith("nvidia.com/mig-") for name in _extended(node)):
        expected.pop("nvidia.com/gpu", None)  # its GPUs are advertised as their slices
    return expected


def _extended(node: Object) -> list[str]:
    return [name for name, count in (dig(node, "status", "capacity") or {}).items() if "/" in name and count != "0"]


def _name(node: Object) -> str:
    return str(node["metadata"]["name"])


def _about(check: str, level: Level, names: list[str], what: str, fix: str) -> list[Finding]:
    return [Finding(check, level, f"{some(names)}: {what}", fix, tuple(names))] if names else []


def _grouped(check: str, level: Level, groups: dict[str, list[str]], fix: str) -> list[Finding]:
    return [finding for what in sorted(groups) for finding in _about(check, level, groups[what], what, fix)]
