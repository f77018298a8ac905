"""How many nodes, GPUs and ranks a config means, and which of madengine's profiles that selects."""

from __future__ import annotations

from dataclasses import dataclass

from rankup.base.formats.names import nearest
from rankup.inputs.madengine import tables
from rankup.inputs.madengine.keys import NOT_FOR_RANKUP, Section
from rankup.inputs.madengine.source import Value


@dataclass(frozen=True)
class Shape:
    """`launcher` is madengine's name for it."""

    vendor: str
    profile: str
    launcher: str
    nodes: int
    gpus: int
    procs: int


def read_shape(top: Section, k8s: Section, distributed: Section, model: Section) -> Shape:
    """Read the sizes into the draft. The `launcher` block beats `distributed`, key by key."""
    draft, block = top.draft, top.section("launcher")
    launcher = _launcher(top, _winner(top, [block.text("type"), distributed.text("launcher")]))
    nodes, procs, port = (
        _first_number(top, [block.number(key, 1), distributed.number(key, 1)])
        for key in ("nnodes", "nproc_per_node", "master_port")
    )
    gpus = _first_number(top, [section.number(key) for section in (top, k8s) for key in tables.GPU_KEYS])
    enabled = distributed.flag("enabled")
    if enabled and not enabled[0] and (launcher or (nodes and nodes[0] > 1)):
        draft.say(enabled[1], f"{enabled[1].name} is ignored: as under madengine, false does not stop the launcher")

    count = gpus[0] if gpus else 1
    if nodes and nodes[0] > 1:
        profile = "multi-node"
    elif count > 1 or launcher or (enabled and enabled[0]):
        profile = "multi-gpu"
    else:
        profile = "single-gpu" if count else "cpu-only"
    several = profile.startswith("multi")
    gpus = gpus or _model_gpus(model, several)
    count = gpus[0] if gpus else 1
    if not procs and count > 1:
        draft.say(
            gpus and gpus[1],
            f"starting {count} ranks per node, one per GPU; madengine takes the model's n_gpus",
        )
    shape = Shape(
        _vendor(top),
        profile,
        launcher or ("torchrun" if several else "native"),
        nodes[0] if nodes else 1,
        count,
        procs[0] if procs else max(count, 1),
    )
    draft.put(("nodes",), shape.nodes, nodes and nodes[1])
    draft.put(("gpus",), shape.gpus, gpus and gpus[1])
    draft.put(("procs",), shape.procs, procs and procs[1])
    if port:
        draft.put(("launcher", "port"), *port)
        if port[0] != 29500 and "distributed" in port[1].name:
            draft.say(port[1], f"{port[1].name} acts here; madengine ignores it and uses 29500")
    return shape


def _winner(top: Section, given: list[Value | None]) -> Value | None:
    first = next(filter(None, given), None)
    for other in given:
        if first and other and other.text != first.text:
            top.draft.say(other, f"{other.name} is ignored: {first.name} overrides it", severity="warning")
    return first


def _first_number(top: Section, given: list[tuple[int, Value] | None]) -> tuple[int, Value] | None:
    _winner(top, [pair[1] for pair in given if pair])
    return next(filter(None, given), None)


def _launcher(top: Section, value: Value | None) -> str | None:
    if value is None:
        return None
    name = value.text.strip().lower().replace("_", "-")
    if name in tables.SERVING:
        message = f"{value.text} is a serving launcher, and rankup runs only training jobs"
        top.draft.say(
            value, message, "run this config with madengine, or with the server's own operator", "error", NOT_FOR_RANKUP
        )
    elif name not in tables.LAUNCHERS:
        match = nearest(name, tables.LAUNCHERS)
        hint = f"did you mean `{match}`?" if match else f"use one of {', '.join(tables.LAUNCHERS)}"
        top.draft.say(
            value,
            f"unknown launcher {value.text!r}; madengine would leave the pods unconnected",
            hint,
            "error",
        )
    elif name == "megatron-lm":
        top.draft.say(value, "megatron-lm acts as megatron; madengine would leave the pods unconnected")
    top.draft.positions[("launcher",)] = value.position
    return name.removesuffix("-lm") if name in tables.LAUNCHERS else "torchrun"


def _vendor(top: Section) -> str:
    value = top.text("gpu_vendor")
    vendor = value.text.strip().upper() if value else "AMD"
    if vendor not in tables.GPU_RESOURCES:
        top.draft.say(value, f"unknown gpu_vendor {vendor!r}", "write AMD or NVIDIA", "error")
        return "AMD"
    return vendor


def _model_gpus(model: Section, several: bool) -> tuple[int, Value] | None:
    found = next(filter(None, (model.number(key, -1) for key in tables.GPU_KEYS)), None)
    if found and found[0] != 1 and not several:
        message = "the model's GPU count is ignored: as under madengine, a config with no launcher gets 1 GPU"
        model.draft.say(found[1], message, "set k8s.gpu_count", "warning")
        return None
    if found and found[0] < 0:
        model.draft.say(found[1], "the model asks for all GPUs, and a pod needs a number", "set k8s.gpu_count", "error")
        return None
    return found
