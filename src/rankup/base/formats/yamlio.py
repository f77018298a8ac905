"""YAML as kubectl reads it.

PyYAML and kubectl disagree on plain scalars (`1e-4`, `y`, `08`, `1:30`, dates), so both directions use kubectl's
rules. Composed nodes keep positions, duplicate keys and each scalar's text as typed.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import yaml
from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from rankup.base.errors import InputError

MAX_DEPTH = 100
MAX_NODES = 1_000_000

TAG = "tag:yaml.org,2002:"
_TRUE = frozenset({"y", "Y", "yes", "Yes", "YES", "true", "True", "TRUE", "on", "On", "ON"})
_FALSE = frozenset({"n", "N", "no", "No", "NO", "false", "False", "FALSE", "off", "Off", "OFF"})
_WORDS = dict.fromkeys(_TRUE | _FALSE, "bool") | dict.fromkeys(("", "~", "null", "Null", "NULL"), "null")
_WORDS["<<"] = "merge"
_INT = re.compile(r"[-+]?(?:0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+|0[0-7]*|[1-9][0-9]*)\Z")
_FLOAT = re.compile(
    r"(?:[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))\Z"
)
_ENTRY_IN_AN_ENTRY = re.compile(r"[-?] (?=[-?] )")


def plain_type(text: str) -> str:
    """What kubectl makes of unquoted `text`: str, int, float, bool, null or merge."""
    if text in _WORDS:
        return _WORDS[text]
    if text[0] in "+-.0123456789" and len(text) < 400:
        digits = text.replace("_", "")
        if _INT.match(digits):
            return "int"
        if _FLOAT.match(digits):
            return "float"
    return "str"


_BaseLoader: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_BaseDumper: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


class _Loader(_BaseLoader):  # type: ignore[misc]
    def resolve(self, kind: type, value: str, implicit: tuple[bool, bool]) -> str:
        if kind is ScalarNode:
            return TAG + plain_type(value) if implicit[0] else TAG + "str"
        return TAG + ("map" if kind is MappingNode else "seq")


def scalar_type(node: Node) -> str:
    """The node's type without YAML's prefix: str, int, float, bool, null, map or seq."""
    return str(node.tag).removeprefix(TAG)


def line_of(node: Node) -> int:
    """The line, from 1, on which the node starts."""
    return int(node.start_mark.line) + 1


def compose(text: str, file: str | None = None) -> list[Node]:
    """Each document of `text` as a tree of nodes; empty documents are left out.

    Raises:
        InputError: for bad syntax, and past the limits of nesting and of size with aliases expanded.
    """
    try:
        if _may_exceed_limits(text):
            _check_limits(text, file)
        documents = list(yaml.compose_all(text, _Loader))
    except yaml.YAMLError as error:
        raise _syntax_error(error, text, file) from None
    return [node for node in documents if scalar_type(node) != "null"]


def _may_exceed_limits(text: str) -> bool:
    """A cheap test that spares most files a second pass: they have no alias and too few brackets to nest."""
    return (
        len(text) > MAX_NODES
        or ("&" in text and re.search(r"[\s\[{,:]\*[\w-]", text) is not None)
        or " " * MAX_DEPTH in text
        or text.count("[") + text.count("{") + len(_ENTRY_IN_AN_ENTRY.findall(text)) > MAX_DEPTH
    )


@dataclass
class _OpenCollection:
    anchor: str | None
    count_before: int
    height: int = 0  # that of its tallest child so far


def _check_limits(text: str, file: str | None) -> None:
    """Count on the event stream, because the C composer recurses and would crash on deep nesting."""
    anchors: dict[str | None, tuple[int, int]] = {}  # size and height
    stack: list[_OpenCollection] = []
    count = 0
    for event in yaml.parse(text, _Loader):
        height = 0
        if isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value) // 64
            count += size
            anchors[event.anchor] = (size, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = (MAX_NODES + 1, 0)  # an alias to an open collection never ends
            stack.append(_OpenCollection(event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            closed = stack.pop()
            height = closed.height + 1
            anchors[closed.anchor] = (count - closed.count_before, height)
        elif isinstance(event, yaml.AliasEvent):
            size, height = anchors.get(event.anchor, (0, 0))
            count += size
        if height and stack:
            stack[-1].height = max(stack[-1].height, height)
        line = event.start_mark.line + 1 if event.start_mark else None
        if count > MAX_NODES:
            message = f"with its aliases expanded it holds over {MAX_NODES:,} values"
            raise InputError(message, "split it, or use fewer aliases", file=file, line=line)
        if len(stack) + height > MAX_DEPTH:
            message = f"it nests more than {MAX_DEPTH} levels deep"
            raise InputError(message, "check its brackets and indentation", file=file, line=line)


def _syntax_error(error: yaml.YAMLError, text: str, file: str | None) -> InputError:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        found = re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]", text)
        line = text.count("\n", 0, found.start()) + 1 if found else None
        return InputError("not valid YAML: it holds a control character", "remove it", file=file, line=line)
    lines = text.split("\n")
    near = lines[max(0, mark.line - 1) : mark.line + 1]
    first = next((n for n, line in enumerate(lines) if line.strip() and line.lstrip()[0] not in "#%"), 0)
    hint = "check the indentation, and quote a value that holds `: ` or starts with a sign such as { [ * & @ `"
    if any(re.match(r" *\t", line) for line in near):
        hint = "indent with spaces: YAML forbids tabs there"
    elif any("\xa0" in line for line in near):
        hint = "replace the no-break spaces (often pasted from a web page) with plain spaces"
    elif not re.match(r"""\s*([-{\[]|["']?[\w./-]+["']?\s*:)""", lines[first]):
        hint = f"line {first + 1} looks like text pasted above the YAML; remove it, or start it with #"
    elif any("${{" in line for line in near):
        hint = "inside [ ] or { }, put a value that holds ${{ }} in quotes"
    problem = getattr(error, "problem", "")
    return InputError(f"not valid YAML: {problem}", hint, file=file, line=mark.line + 1, column=mark.column + 1)


def entries(node: MappingNode) -> list[tuple[Node, Node]]:
    """A mapping's keys and values with `<<` merged in. Duplicates stay, and the last one wins."""
    if not any(key.tag == TAG + "merge" for key, _ in node.value):
        return list(node.value)
    own = [(key, value) for key, value in node.value if key.tag != TAG + "merge"]
    seen = {str(key.value) for key, _ in own}
    merged = []
    for key, value in node.value:
        if key.tag == TAG + "merge":
            for source in value.value if isinstance(value, SequenceNode) else [value]:
                for pair in entries(source) if isinstance(source, MappingNode) else []:
                    if str(pair[0].value) not in seen:
                        seen.add(str(pair[0].value))
                        merged.append(pair)
    return merged + own


def scalar(text: str, kind: str | None = None) -> Any:
    """The value of a scalar of that type; by default, what kubectl makes of it unquoted."""
    kind = kind or plain_type(text)
    digits = text.replace("_", "")
    try:
        if kind == "int":
            return int(digits, 8) if re.fullmatch(r"[-+]?0[0-7]+", digits) else int(digits, 0)
        if kind == "float":
            return float(digits.lower().replace(".inf", "inf").replace(".nan", "nan"))
    except ValueError:  # an explicit tag on text that does not fit it
        return text
    if kind == "bool":
        return text in _TRUE
    return None if kind == "null" else text


def construct(node: Node) -> Any:
    """Plain dicts, lists and scalars, as kubectl would send them."""
    if isinstance(node, MappingNode):
        return {str(key.value): construct(value) for key, value in entries(node)}
    if isinstance(node, SequenceNode):
        return [construct(item) for item in node.value]
    return scalar(node.value, scalar_type(node))


def load_all(text: str, file: str | None = None) -> list[Any]:
    """Every document of `text` as plain data."""
    return [construct(node) for node in compose(text, file)]


class Flow(dict[str, Any]):
    """A mapping that is written on one line."""


class FlowList(list[Any]):
    """A list that is written on one line."""


class _Dumper(_BaseDumper):  # type: ignore[misc]
    def ignore_aliases(self, data: object) -> bool:
        return True


def _represent_text(dumper: Any, text: str) -> Node:
    # The dumper also quotes whatever PyYAML would misread, so the output suits both readers.
    style = None
    if re.search("[\x85\u2028\u2029]", text):  # line breaks that only an escape can carry
        style = '"'
    elif "\n" in text:
        style = "|"
    elif plain_type(text) != "str":
        style = '"'
    node: Node = dumper.represent_scalar(TAG + "str", text, style)
    return node


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(Flow, lambda dumper, data: dumper.represent_mapping(TAG + "map", data, flow_style=True))
_Dumper.add_representer(FlowList, lambda dumper, data: dumper.represent_sequence(TAG + "seq", data, flow_style=True))


def dump_all(documents: Iterable[Any]) -> str:
    """YAML that kubectl reads back as `documents`, with keys in their given order and no folded lines."""
    return str(yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30))


def dump(document: Any) -> str:
    """One document; see `dump_all`."""
    return dump_all([document])
