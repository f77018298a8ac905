"""A TrainJob laid over its runtime, as Kubeflow Trainer would, giving roles like any other workload's."""

from __future__ import annotations

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from rankup.base.formats import yamlio
from rankup.inputs.importer.draft import ManifestDraft
from rankup.inputs.workload import Role, Value, Workload

_STEP = "trainer.kubeflow.org/trainjob-ancestor-step"
_FROM_TRAINER = {"image": "image", "command": "command", "args": "args", "env": "env", "resources": "resourcesPerNode"}


def roles(workload: Workload, draft: ManifestDraft) -> list[Role]:
    """The runtime's `node` and `launcher` jobs with the TrainJob's changes; without a runtime, just those."""
    runtime = workload if workload.kind == "runtime" else workload.runtime
    trainer = workload.spec["trainer"]
    if runtime is None:
        draft.warn(
            workload.spec["runtimeRef"],
            "its runtime is not in this file, so the image, volumes, devices and launcher set there are missing",
            "import both together: `(cat runtime.yaml; echo ---; cat trainjob.yaml) | rankup import -`",
        )
    known = runtime.roles if runtime else workload.roles
    labelled = [role for role in known if role.owner.parent and _step(role.owner.parent) == "trainer"]
    nodes = trainer["numNodes"] or (runtime or workload).spec["mlPolicy"]["numNodes"]
    merged = []
    for role in known:
        if role.name not in ("node", "launcher") and role not in labelled:
            draft.gap(role.owner, f"the runtime's job {role.name} is not carried", "do its work in `setup`")
            continue
        trains = role in labelled or not labelled
        keys = _FROM_TRAINER if trains else ("env", "resources")
        changes = {key: trainer[_FROM_TRAINER[key]].node for key in keys}
        node = role.template.node
        for patch in _patches(workload, role.name):
            node = _overlay(node, patch)
        container = {"name": _text(role.main.name or "node", workload.root), **changes}
        node = _overlay(node, _build({"spec": {"containers": [container]}}, trainer or workload.root))
        template = Value(workload.root.source, node, role.owner)
        merged.append(
            Role(role.name, role.root, role.owner, template, nodes.integer if nodes else 1, nodes, role.launcher)
        )
    return merged


def _step(job: Value) -> str | None:
    return job["metadata"]["labels"][_STEP].text


def _patches(workload: Workload, job: str) -> list[Node | None]:
    """Pod template patches, in the spellings of Trainer 2.0, 2.1 and 2.2."""
    spec, found = workload.spec, []
    for key in ("podSpecOverrides", "podTemplateOverrides"):
        for each in spec[key]:
            if any(target["name"].text == job for target in each["targetJobs"]):
                body = {name: item.node for name, item in each.fields().items() if name != "targetJobs"}
                found.append(_build({"spec": body} if key == "podSpecOverrides" else body, each))
    found.append(_build({"metadata": {key: spec[key].node for key in ("labels", "annotations")}}, spec))
    for each in spec["runtimePatches"]:
        template = each["trainingRuntimeSpec"]["template"]
        found.append(_build({"metadata": template["metadata"].node}, each))
        for entry in template["spec"]["replicatedJobs"]:
            if entry["name"].text == job:
                found.append(entry["template"]["spec"]["template"].node)
    return found


def _text(text: str, at: Value) -> Node:
    assert at.node is not None
    return ScalarNode(yamlio.TAG + "str", text, at.node.start_mark, at.node.end_mark)


def _build(shape: object, at: Value) -> Node | None:
    """Nodes for dicts and lists of nodes, which report the position of `at`."""
    if at.node is None:
        return None
    span = (at.node.start_mark, at.node.end_mark)
    if isinstance(shape, dict):
        pairs = [(_text(key, at), _build(item, at)) for key, item in shape.items() if item is not None]
        return MappingNode(yamlio.TAG + "map", pairs, *span)
    if isinstance(shape, list):
        return SequenceNode(yamlio.TAG + "seq", [_build(item, at) for item in shape], *span)
    return shape if isinstance(shape, Node) else None


def _overlay(base: Node | None, patch: Node | None) -> Node | None:
    """Mappings merge by key, lists of named things by mount path or name; anything else is replaced."""
    if isinstance(base, MappingNode) and isinstance(patch, MappingNode):
        merged: dict[str, tuple[Node, Node | None]] = {str(k.value): (k, v) for k, v in yamlio.entries(base)}
        for key, value in yamlio.entries(patch):
            old_key, old = merged.get(str(key.value), (key, None))
            merged[str(key.value)] = (old_key, _overlay(old, value))
        return MappingNode(base.tag, list(merged.values()), base.start_mark, base.end_mark)
    if isinstance(base, SequenceNode) and isinstance(patch, SequenceNode):
        items = {_identity(item): item for item in base.value}
        if None not in items and all(map(_identity, patch.value)):
            for item in patch.value:
                name = _identity(item)
                whole = {"value", "valueFrom"} & {str(key.value) for key, _ in yamlio.entries(item)}
                items[name] = item if whole else _overlay(items.get(name), item)
            return SequenceNode(base.tag, list(items.values()), base.start_mark, base.end_mark)
    return patch or base


def _identity(item: Node) -> str | None:
    fields = {str(key.value): value for key, value in yamlio.entries(item)} if isinstance(item, MappingNode) else {}
    found = fields.get("mountPath") or fields.get("name")
    return str(found.value) if found else None
