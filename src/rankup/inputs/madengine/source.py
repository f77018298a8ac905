"""JSON that remembers where each value stood, also when it was copied from a web page.

Cleaning a paste only ever turns text into spaces, so lines and columns stay those of the file.
"""

from __future__ import annotations

import bisect
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from rankup.base.errors import InputError, Problem
from rankup.spec.model import Position

MAX_CHARACTERS = 4 * 2**20
MAX_DEPTH = 50

_SPACE = re.compile(r"[\s\u200b\ufeff]*")
_WORD = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?|true|false|null")
_START = re.compile(r"^[^\S\n]*(\{|\[(?=\s*[{\]]))", re.MULTILINE)
_GUTTER = re.compile(r"[^\S\n]*([0-9]{1,6})(?:[^\S\n]*[|:])?(?![0-9.,])")
_CAUSES = (
    (r"//|/\*|#", "JSON has no comments: remove it, or use a key that starts with _"),
    (r"[\u201c\u201d\u2018\u2019']", 'use plain double quotes (")'),
    (r"True|False|None", "JSON spells these true, false and null"),
    (r"\Z", "the file ends too soon: copy all of it, up to the last }"),
)


@dataclass
class Value:
    """One JSON value. A scalar keeps its text as typed, so `1e-4` and `0.10` reach the job unchanged."""

    kind: str  # object, list, string, number, boolean or null
    position: Position  # of its key, where it has one
    name: str = ""  # such as k8s.tolerations[0].key
    text: str = ""
    members: dict[str, Value] = field(default_factory=dict)
    items: list[Value] = field(default_factory=list)

    def problem(self, message: str, hint: str = "", severity: str = "error") -> Problem:
        """A problem at this value's place."""
        return Problem(message, hint, (), *self.position, severity)

    def plain(self) -> object:
        """The value as Python data."""
        if self.kind == "object":
            return {key: value.plain() for key, value in self.members.items()}
        if self.kind == "list":
            return [item.plain() for item in self.items]
        return self.text if self.kind == "string" else json.loads(self.text[:100])


def parse(text: str, file: str) -> tuple[Value, list[Problem]]:
    """The JSON document in `text`, and notes on what was passed over.

    Raises:
        InputError: when there is none, or it is broken.
    """
    try:
        return _Parser(text, file).document()
    except InputError:
        if (bare := _without_line_numbers(text)) == text:
            raise
        return _Parser(bare, file).document()


def preamble(text: str) -> str | None:
    """What stands above the JSON, or None if nothing in `text` looks like its start."""
    found = _START.search(text) or _START.search(_without_line_numbers(text))
    return text[: found.start()] if found else None


def _without_line_numbers(text: str) -> str:
    """Blank out a count 1, 2, 3... at the start of lines, as code viewers and `cat -n` add it."""
    lines, expected = text.split("\n"), 1
    for index, line in enumerate(lines):
        found = _GUTTER.match(line)
        if found and int(found[1]) == expected:
            lines[index], expected = " " * found.end() + line[found.end() :], expected + 1
    return "\n".join(lines) if expected > 2 else text


class _Parser:
    def __init__(self, text: str, file: str) -> None:
        self.text, self.file, self.at = text, file, 0
        self.starts = [0, *(found.end() for found in re.finditer("\n", text))]
        self.notes: list[Problem] = []

    def document(self) -> tuple[Value, list[Problem]]:
        found = _START.search(self.text)
        # A quoted key above the first line that opens a bracket means that the real start is missing.
        if not found or re.search(r'^[^\S\n]*"[^"\n]*"\s*:', self.text[: found.start()], re.MULTILINE):
            raise InputError("it holds no JSON object", "start the JSON on a line of its own, with {", file=self.file)
        self.at = found.start(1)
        if self.text[: self.at].strip():
            self._note(f"passed over the text above line {self._position()[1]}, where the JSON starts")
        root = self._value("", self._position(), 0)
        if self._peek() in tuple('{}],"'):
            raise self._error("more JSON follows the closing bracket", "check that the brackets pair up")
        if self._peek():
            self._note("passed over the text from here on, below the JSON")
        return root, self.notes

    def _position(self) -> Position:
        line = bisect.bisect_right(self.starts, self.at)
        return self.file, line, self.at - self.starts[line - 1] + 1

    def _note(self, message: str) -> None:
        self.notes.append(Problem(message, "", (), *self._position(), "note"))

    def _error(self, message: str, hint: str) -> InputError:
        hint = next((cause for sign, cause in _CAUSES if re.compile(sign).match(self.text, self.at)), hint)
        return InputError.of([Problem(f"not valid JSON: {message}", hint, (), *self._position())])

    def _peek(self) -> str:
        space = _SPACE.match(self.text, self.at)
        self.at = space.end() if space else self.at
        return self.text[self.at : self.at + 1]

    def _string(self) -> str:
        try:
            text, self.at = json.JSONDecoder().raw_decode(self.text, self.at)
            str(text).encode()
        except json.JSONDecodeError as error:
            self.at = error.pos
            raise self._error("a string is broken", "close it on its line, and write a backslash as \\\\") from None
        except UnicodeEncodeError:
            raise self._error("a string holds half a surrogate pair", "write the character itself") from None
        return str(text)

    def _entries(self, closing: str) -> Iterator[None]:
        self.at += 1
        while self._peek() != closing:
            yield
            if self._peek() == ",":
                comma, self.at = self.at, self.at + 1
                if self._peek() == closing:
                    self.at = comma
                    raise self._error(f"a comma comes before {closing}", "remove the comma")
            elif self._peek() != closing:
                raise self._error(f"expected , or {closing}", "add a comma after the value before this")
        self.at += 1

    def _value(self, name: str, position: Position, depth: int) -> Value:
        if depth > MAX_DEPTH:
            raise self._error(f"it nests more than {MAX_DEPTH} levels deep", "check its brackets")
        first = self._peek()
        if first == "{":
            return self._object(Value("object", position, name), depth)
        if first == "[":
            value = Value("list", position, name)
            for _ in self._entries("]"):
                value.items.append(self._value(f"{name}[{len(value.items)}]", self._position(), depth + 1))
            return value
        if first == '"':
            return Value("string", position, name, self._string())
        found = _WORD.match(self.text, self.at)
        if not found:
            raise self._error("expected a value", "put text in double quotes")
        self.at = found.end()
        kind = {"true": "boolean", "false": "boolean", "null": "null"}.get(found[0], "number")
        return Value(kind, position, name, found[0])

    def _object(self, value: Value, depth: int) -> Value:
        for _ in self._entries("}"):
            if self._peek() != '"':
                raise self._error("expected a key", "put the key in double quotes")
            position, key = self._position(), self._string()
            if self._peek() != ":":
                raise self._error("expected :", "put a colon between the key and its value")
            self.at += 1
            member = self._value(f"{value.name}.{key}" if value.name else key, position, depth + 1)
            if key in value.members and not key.startswith("_"):
                message = f"{member.name} is ignored: it is given again on line {position[1]}"
                self.notes.append(value.members[key].problem(message, "keep one", "warning"))
            value.members[key] = member
        return value
