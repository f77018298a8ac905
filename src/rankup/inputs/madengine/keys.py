"""Typed access to a config's keys that remembers which were read, so that none is dropped in silence."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from rankup.base.errors import FieldPath, Problem
from rankup.base.formats.names import nearest
from rankup.inputs.madengine.source import Value
from rankup.spec.model import Position

# The code of a problem with a config that is sound, but is for Slurm or for serving.
NOT_FOR_RANKUP = "not-for-rankup"

_KINDS = {"object": "an object, in { }", "list": "a list, in [ ]"}


class ConfigDraft:
    """The job's fields and problems while a config is read. At the end `read` makes a `Draft` of it."""

    def __init__(self, start: Position) -> None:
        self.fields: dict[str, Any] = {}
        self.positions: dict[FieldPath, Position] = {(): start}
        self.problems: list[Problem] = []

    def put(self, path: tuple[str, ...], value: object, source: Value | None = None) -> None:
        """Set a field, or a key within one."""
        holder = self.fields
        for key in path[:-1]:
            holder = holder.setdefault(key, {})
        holder[path[-1]] = value
        if source:
            self.positions[path] = source.position
            self.positions.setdefault(path[:1], source.position)

    def default_env(self, **values: object) -> None:
        """Set the variables that the config does not."""
        for name, value in values.items():
            self.fields.setdefault("env", {}).setdefault(name, escape(value) if isinstance(value, str) else value)

    def say(self, source: Value | None, message: str, hint: str = "", severity: str = "note", code: str = "") -> None:
        """Record a note, warning or error at `source`, or about the whole file."""
        position = source.position if source else self.positions[()]
        self.problems.append(Problem(message, hint, (), *position, severity, code))


def escape(text: str) -> str:
    """madengine expands nothing in a variable's value, and a job's `env` would. `${{ }}` stays usable."""
    return re.sub(r"\$(?!\{\{)", "$$", text)


class Section:
    """One JSON object. A key that is null counts as absent; a value of the wrong type is an error."""

    def __init__(self, value: Value | None, draft: ConfigDraft) -> None:
        self.value, self.draft = value, draft
        self._members = value.members if value else {}
        self._asked: set[str] = set()
        self._parts: list[Section] = []

    def __iter__(self) -> Iterator[str]:
        """The keys, less the `_` ones, which are comments by convention."""
        return (key for key in self._members if not key.startswith("_"))

    def get(self, key: str, kind: str | None = None) -> Value | None:
        """The key's value, if it is of `kind`: object, list or scalar."""
        self._asked.add(key)
        value = self._members.get(key)
        return None if value is None or value.kind == "null" else self._checked(value, kind)

    def _checked(self, value: Value, kind: str | None) -> Value | None:
        if kind in (None, value.kind if value.kind in _KINDS else "scalar"):
            return value
        self.draft.say(
            value, f"{value.name} has the wrong type", f"write {_KINDS.get(kind or '', 'one value')}", "error"
        )
        return None

    def text(self, key: str) -> Value | None:
        """A scalar that is not empty."""
        value = self.get(key, "scalar")
        return value if value and value.text.strip() else None

    def number(self, key: str, least: int = 0) -> tuple[int, Value] | None:
        """A whole number, which may be in quotes."""
        value = self.text(key)
        found = value and re.fullmatch(r"(-?[0-9]{1,9})(?:\.0*)?", value.text.strip())
        if value and found and int(found[1]) >= least:
            return int(found[1]), value
        if value:
            self.draft.say(value, f"{value.name} must be a whole number", f"write {max(least, 0)} or more", "error")
        return None

    def flag(self, key: str) -> tuple[bool, Value] | None:
        """True or false."""
        value = self.text(key)
        if value and value.text.lower() in ("true", "false"):
            return value.text.lower() == "true", value
        if value:
            self.draft.say(value, f"{value.name} must be true or false", "write true or false", "error")
        return None

    def section(self, key: str) -> Section:
        """An object within this one; empty where there is none."""
        return self.within(self.get(key, "object"))

    def within(self, value: Value | None) -> Section:
        """`value` as a section whose unread keys are reported with this one's."""
        self._parts.append(Section(value, self.draft))
        return self._parts[-1]

    def items(self, key: str, kind: str | None = None) -> list[Value]:
        """A list's items that are of `kind`."""
        value = self.get(key, "list")
        return [item for item in (value.items if value else ()) if self._checked(item, kind)]

    def ignore(self, reasons: dict[str, str], severity: str = "note") -> None:
        """Report these keys, where present, as ignored for these reasons."""
        for key, reason in reasons.items():
            if value := self.get(key):
                self.draft.say(value, f"{value.name} is ignored: {reason}", severity=severity)

    def report_unread(self) -> None:
        """Warn of every key that nothing asked for, here and below."""
        for key in self:
            if key not in self._asked:
                value, match = self._members[key], nearest(key, self._asked)
                hint = f"did you mean `{match}`?" if match else "remove it, or start it with _ to keep it as a comment"
                self.draft.say(value, f"{value.name} is ignored: it is not a known madengine key", hint, "warning")
        for part in self._parts:
            part.report_unread()
