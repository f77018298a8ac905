"""From the draft to the shortest job file: short forms, no defaults, and the manual's order of fields."""

from __future__ import annotations

from typing import Any

from rankup.base.formats import yamlio
from rankup.spec.model import Job

_FIRST_KEY = {"launcher": "type", "fabric": "type", "machine": "name"}
_WIDTH = 100


def shortest(fields: dict[str, Any]) -> dict[str, Any]:
    result = {}
    for name in Job.model_fields:
        value = fields.get(name)
        if name in (*_FIRST_KEY, "cpu", "memory") and isinstance(value, dict):
            value = {key: item for key, item in value.items() if item}
            if list(value) == [_FIRST_KEY.get(name)]:
                value = value[_FIRST_KEY[name]]
        if value not in (None, {}, []) and (name, value) not in (("launcher", "torchrun"), ("retries", 0)):
            result[name] = value
    return result


def text(fields: dict[str, Any]) -> str:
    laid_out = {}
    for name, value in fields.items():
        if name == "env":
            laid_out[name] = {key: _compact(item) for key, item in value.items()}
        elif name == "launcher" and isinstance(value, dict) and len(str(value)) > _WIDTH:
            laid_out[name] = {key: yamlio.FlowList(it) if key == "args" else it for key, it in value.items()}
        else:
            laid_out[name] = _compact(value)
    return yamlio.dump(laid_out)


def _compact(value: Any) -> Any:
    """Whatever fits on a line goes on one."""
    fits = len(str(value)) <= _WIDTH and "\\n" not in repr(value)
    if isinstance(value, dict):
        return yamlio.Flow(value) if fits else {key: _compact(item) for key, item in value.items()}
    if isinstance(value, list):
        return yamlio.FlowList(value) if fits else [_compact(item) for item in value]
    return value
