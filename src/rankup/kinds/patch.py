"""Kubernetes' strategic merge, for the one type that rankup patches: a pod template.

It differs from kubectl's in two ways. New list items go last, so that the main container stays first, where
operators look for it. And giving a volume or a variable another source replaces the old one, where kubectl
would keep both and make an invalid pod.
"""

from __future__ import annotations

import copy
from typing import Any

from rankup.base.errors import FieldPath, SpecError
from rankup.runs.cluster import Object

# Lists that merge, and the key that identifies an item. Any other list is replaced whole.
_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "volumes": "name",
    "env": "name",
    "imagePullSecrets": "name",
    "schedulingGates": "name",
    "resourceClaims": "name",
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
}
_ONE_SOURCE = ("volumes", "env")
_MAPPINGS = ("labels", "annotations", "affinity", "resources")  # those that rankup goes on to read


def merge(base: Object, patch: Object, path: FieldPath = ("pod",)) -> Object:
    """`base` with `patch` applied; neither is changed.

    Raises:
        SpecError: the patch has the wrong shape, with the path of the field at fault.
    """
    directive = patch.get("$patch", "merge")
    if directive not in ("merge", "replace"):
        raise SpecError(f"`$patch: {directive}` means nothing here", "use replace or delete", path=path)
    merged = {} if directive == "replace" else dict(base)
    if isinstance(kept := patch.get("$retainKeys"), list):
        merged = {key: value for key, value in merged.items() if key in kept}
    for key, value in patch.items():
        if key in ("$patch", "$retainKeys"):
            continue
        if str(key).startswith("$"):
            raise SpecError(f"{key} is not supported", "use `$patch: replace` on the list", path=(*path, key))
        if value is None or (isinstance(value, dict) and value.get("$patch") == "delete"):
            merged.pop(key, None)
        else:
            merged[key] = _merge_value(merged.get(key), value, (*path, key))
    return merged


def _merge_value(old: Any, new: Any, path: FieldPath) -> Any:
    name = str(path[-1])
    # A list merges only as a field of the pod's spec or of a list's item. Elsewhere its name may mean anything.
    merges = name in _MERGE_KEYS and (len(path) == 3 or isinstance(path[-2], int))
    hint = "write it as in a Kubernetes pod"
    if (merges or isinstance(old, list)) and not isinstance(new, list):
        raise SpecError(f"{name} must be a list", hint, path=path)
    if (name in _MAPPINGS or isinstance(old, dict)) and not isinstance(new, dict):
        raise SpecError(f"{name} must be a mapping", hint, path=path)
    if isinstance(new, dict):
        return merge(old if isinstance(old, dict) else {}, new, path)
    return _merge_list(old or [], new, path) if merges else copy.deepcopy(new)


def _merge_list(old: list[Object], new: list[Any], path: FieldPath) -> list[Object]:
    key = _MERGE_KEYS[str(path[-1])]
    replace = {"$patch": "replace"}
    items = {} if replace in new else {item[key]: item for item in old}
    for index, item in enumerate(new):
        if item == replace:
            continue
        if not isinstance(item, dict) or not isinstance(item.get(key), str | int):
            hint = f"items are matched by `{key}`, so give each one"
            raise SpecError(f"this item of {path[-1]} has no {key}", hint, path=(*path, index))
        if item.get("$patch") == "delete":
            items.pop(item[key], None)
            continue
        base = items.get(item[key], {})
        if path[-1] in _ONE_SOURCE and any(not str(name).startswith("$") for name in item.keys() - base.keys()):
            base = {}
        items[item[key]] = merge(base, item, (*path, index))
    return list(items.values())
