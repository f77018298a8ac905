"""Dataclasses to JSON and back. Reading checks every type, so later code can trust what it is handed."""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import typing
from typing import Any, Callable, TypeVar

T = TypeVar("T")

_LARGEST_NUMBER = 10**11  # more than any count, and than any time in seconds that a date can show


class Malformed(ValueError):
    """The data is not a value of the expected type."""


def to_plain(value: Any) -> Any:
    """`value` as JSON's types. A field that holds its default is left out, so a default can never change."""
    if isinstance(value, tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.value
    if not dataclasses.is_dataclass(value):
        return value
    fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    return {field.name: to_plain(item) for field, item in fields if item != field.default}


def from_plain(kind: type[T], data: object) -> T:
    """Check `data` against the dataclass `kind`. Keys that a later release added are passed over."""
    if not isinstance(data, dict):
        raise Malformed(f"a {kind.__name__} must be an object")
    fields = {name: _checked(hint, data[name]) for name, hint in _hints(kind).items() if name in data}
    try:
        return kind(**fields)
    except TypeError as error:
        raise Malformed(str(error)) from None


def dumps(value: Any) -> str:
    """A dataclass as one line of ASCII."""
    return json.dumps(to_plain(value), separators=(",", ":"))


def loads(kind: type[T], text: str | bytes) -> T:
    """The inverse of `dumps`."""
    return from_plain(kind, parse(text))


def parse(text: str | bytes) -> object:
    """JSON from anyone."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Malformed("it is not JSON") from None


_hints: Callable[[Any], dict[str, Any]] = functools.lru_cache(maxsize=None)(typing.get_type_hints)


def _checked(hint: Any, data: Any) -> Any:
    if hint in (str, bool) and type(data) is hint:
        return data
    if hint in (int, float) and type(data) in (int, hint) and abs(data) < _LARGEST_NUMBER:
        return data
    origin = typing.get_origin(hint)
    if origin is typing.Union:  # the only unions are Optional
        return None if data is None else _checked(typing.get_args(hint)[0], data)
    if origin is tuple and isinstance(data, list):
        item_hint = typing.get_args(hint)[0]
        return tuple(_checked(item_hint, item) for item in data)
    if dataclasses.is_dataclass(hint):
        return from_plain(typing.cast(type, hint), data)
    if isinstance(hint, enum.EnumMeta) and isinstance(data, str):
        try:
            return hint(data)
        except ValueError:
            pass
    raise Malformed(f"expected {hint}, got {type(data).__name__}")
