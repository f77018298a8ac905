"""Build text edits that leave the rest of a file, comments included, as it was.

Each builder gives no edits where it cannot be sure of the result; the finding then has no fix.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from yaml import MappingNode, Node, ScalarNode

from rankup.base.formats import yamlio
from rankup.inputs.linter.model import Edit, Fix
from rankup.inputs.workload import Setting, Value, Word


def fix(title: str, *parts: list[Edit], safe: bool = False, lock: Value | None = None) -> Fix | None:
    """A fix made of all the parts, or None if any of them could not be built."""
    if not all(parts):
        return None
    return Fix(title, tuple(edit for part in parts for edit in part), safe, lock.head if lock else None)


def replace(word: Word, text: str) -> list[Edit]:
    """Respell a word, or part of one, inside whatever quotes it has."""
    span = word.span
    if span is None or word.raw != word.text or not re.fullmatch(r"[\w.,/=${}()^:;-]+", text):
        return []
    whole = span == (word.at.start, word.at.end)
    return [Edit(*span, f'"{text}"' if whole and yamlio.plain_type(text) != "str" else text)]


def replace_value(value: Value, text: str) -> list[Edit]:
    return replace(Word(value.text or "", value.text or "", value), text)


def rename_key(value: Value, name: str) -> list[Edit]:
    taken = value.parent is not None and name in value.parent
    return [] if taken else replace_value(Value(value.source, value.key), name)


def quote(value: Value) -> list[Edit]:
    """Quote the text as typed, so that `010` does not become `8`."""
    typed = value.source.text[value.start : value.end]
    return [Edit(value.start, value.end, f'"{typed}"')] if typed == value.text else []


def unquote(value: Value) -> list[Edit]:
    typed = value.source.text[value.start : value.end]
    return [Edit(value.start, value.end, typed[1:-1])] if typed[1:-1] == value.text else []


def _is_flow(node: Node | None) -> bool:
    return bool(getattr(node, "flow_style", False))


def _children(node: Node) -> list[Node]:
    return [each for pair in node.value for each in pair] if isinstance(node, MappingNode) else list(node.value)


def content_end(node: Node, text: str) -> int | None:
    """Where a node's last character is; a block's own end mark lies past any comments. None for an alias."""
    while not isinstance(node, ScalarNode) and not _is_flow(node):
        *earlier, last = _children(node)
        if last.start_mark.index < (earlier[-1].end_mark.index if earlier else node.start_mark.index):
            return None
        node = last
    end = int(node.end_mark.index)
    while end > node.start_mark.index and text[end - 1] in " \n":
        end -= 1
    return end


def _scalars(node: Node) -> Iterator[Node]:
    if isinstance(node, ScalarNode):
        yield node
    else:
        for child in _children(node):
            yield from _scalars(child)


def _line_start(text: str, offset: int) -> int:
    return text.rfind("\n", 0, offset) + 1


def _line_end(text: str, offset: int) -> int:
    return text.find("\n", offset) + 1 or len(text)


def _last_visible(text: str, offset: int) -> int:
    """The place of the last character before `offset` that is not white space, or -1."""
    offset -= 1
    while offset >= 0 and text[offset].isspace():
        offset -= 1
    return offset


def _comments(value: Value, start: int, end: int) -> list[str]:
    characters = list(value.source.text[start:end])
    for node in (value.key, *(_scalars(value.node) if value.node else ())):
        if node is not None:
            first = max(node.start_mark.index - start, 0)
            last = min(node.end_mark.index, end) - start
            characters[first:last] = ["\n" if each == "\n" else "x" for each in characters[first:last]]
    return re.findall(r"(?:^|(?<=\s))#.*", "".join(characters))


def remove(value: Value, keep_comments: bool = True) -> list[Edit]:
    """Delete an entry or a list item. The last one takes its parent's key with it."""
    parent, text = value.parent, value.source.text
    if parent is None or parent.node is None or value.node is None:
        return []
    end = content_end(value.node, text)
    if end is None or not parent.start <= value.head <= value.start <= end:
        return []
    if _is_flow(parent.node):
        return _remove_inline(value, end)
    if len(parent.node.value) == 1:
        return remove(parent, keep_comments) if parent.key is not None else []
    start = _line_start(text, value.head)
    lead = re.fullmatch(r"( *)" if value.key is not None else r"( *)- +", text[start : value.head])
    if lead is None:  # the first key of a list item: the next key moves up
        following = re.compile(r" *\n *(?=[^#\s])").match(text, end)
        return [Edit(value.head, following.end(), "")] if following and value.key is not None else []
    stop = _line_end(text, end)
    kept = "".join(f"{lead[1]}{comment}\n" for comment in _comments(value, start, stop) if keep_comments)
    return [Edit(start, stop, kept)]


def _remove_inline(value: Value, end: int) -> list[Edit]:
    text = value.source.text
    if _comments(value, value.head, end):
        return []
    start = _line_start(text, value.head)
    if not text[start : value.head].strip() and (rest := re.compile(r" *, *\n").match(text, end)):
        return [Edit(start, rest.end(), "")]
    if comma := re.compile(r" *, *").match(text, end):
        return [Edit(value.head, comma.end(), "")]
    before = _last_visible(text, value.head)
    if text[before] == "," and "#" not in text[_line_start(text, before) : before]:
        return [] if "#" in text[end : _line_end(text, end)] else [Edit(before, end, "")]
    return [Edit(value.head, end, "")] if text[before] in "[{" else []


def append(block: Value, lines: list[str]) -> list[Edit]:
    """Add lines to the end of a block mapping or list, at its own indentation."""
    text = block.source.text
    if block.kind not in ("mapping", "list") or block.node is None or _is_flow(block.node):
        return []
    end = content_end(block.node, text)
    if end is None or block.start < block.head or text[block.start] in "&!":
        return []
    return [_insert_after(text, end, block.start - _line_start(text, block.start), lines)]


def _insert_after(text: str, offset: int, indent: int, lines: list[str]) -> Edit:
    added = "\n".join(" " * indent + line for line in lines)
    at = _line_end(text, offset)
    return Edit(at, at, f"{added}\n" if text.endswith("\n", 0, at) else f"\n{added}")


def add_under(mapping: Value, key: str, lines: list[str]) -> list[Edit]:
    """Add lines under `key`, making the key if it is absent."""
    if key in mapping:
        wanted = "list" if lines[0].startswith("- ") else "mapping"
        return append(mapping[key], lines) if mapping[key].kind == wanted else []
    return append(mapping, [f"{key}:", *(f"  {line}" for line in lines)]) if mapping.kind == "mapping" else []


def entry_line(value: Value) -> str | None:
    """A one-line entry as typed, with its comment."""
    text = value.source.text
    line = text[value.head : _line_end(text, value.head)].rstrip()
    simple = value.text is not None and value.head < value.start and value.end <= value.head + len(line)
    return line if simple and value.parent is not None and not _is_flow(value.parent.node) else None


def remove_setting(setting: Setting, safe: bool = False) -> Fix | None:
    """Delete an `env` entry, a `-x NAME=value`, or an `export` that has its line to itself."""
    title = f"remove {setting.name}"
    if setting.entry is not None:
        return fix(title, remove(setting.entry), safe=safe, lock=setting.entry.parent)
    if setting.option is not None:
        words = [setting.option.flag, *setting.option.values]
        if words[0].shell:
            return fix(title, _remove_words(words), safe=safe, lock=words[0].at)
        return fix(title, _remove_items([word.at for word in words]), safe=safe, lock=words[0].at.parent)
    command = setting.command
    if setting.origin == "export" and command and len(command.words) == 2:
        alone = command.then == ";" and not (command.conditional or command.loop)
        before = _last_visible(command.script, command.start)
        chained = command.script.endswith(("&&", "||", "|", "\\", "{", "("), 0, before + 1)
        return fix(title, _remove_words(command.words, whole_line=True)) if alone and not chained else None
    return None


def _remove_items(items: list[Value]) -> list[Edit]:
    found = [remove(item) for item in items]
    if not all(found) or items[0].parent is None or items[-1].node is _last_child(items[0].parent):
        return []
    return [edit for part in found for edit in part]


def _last_child(value: Value) -> Node | None:
    return value.node.value[-1] if value.node else None


def _remove_words(words: list[Word], whole_line: bool = False) -> list[Edit]:
    first, last, text = words[0].span, words[-1].span, words[0].at.source.text
    if first is None or last is None or "\n" in text[first[0] : last[1]]:
        return []
    start, stop = _line_start(text, first[0]), _line_end(text, last[1])
    rest = text[last[1] : stop].strip()
    if not text[start : first[0]].strip() and rest == ("" if whole_line else "\\"):
        literal = getattr(words[0].at.node, "style", None) == "|"
        return [Edit(start, stop, "")] if literal else []
    if whole_line:
        return []
    if text[start : first[0]].strip():
        return [Edit(first[0] - 1, last[1], "")] if text[first[0] - 1] == " " else []
    return [Edit(first[0], last[1] + 1, "")] if rest else [Edit(start, stop, "")]


def insert_words(after: Word, words: list[str]) -> list[Edit]:
    """Add arguments after a word of a script or an item of a list."""
    span, item = after.span, after.at
    if span is None or item.parent is None:
        return []
    if after.shell:
        return [Edit(span[1], span[1], " " + " ".join(words))]
    if _is_flow(item.parent.node):
        return [Edit(item.end, item.end, "".join(f', "{word}"' for word in words))]
    text = item.source.text
    lead = re.fullmatch(r"( *)- +", text[_line_start(text, item.start) : item.start])
    lines = [f"- {word}" if yamlio.plain_type(word) == "str" else f'- "{word}"' for word in words]
    return [_insert_after(text, span[1], len(lead[1]), lines)] if lead else []
