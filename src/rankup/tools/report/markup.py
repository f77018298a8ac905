"""HTML in which text stays text: whatever is not built by `tag` is escaped."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape

from rankup.base.formats.terminal import safe


class Markup(str):
    """A string that is already HTML."""


Content = str | Iterable["Content"] | None


def tag(name: str, /, *children: Content, **attributes: object) -> Markup:
    """An element. In attribute names `_` stands for `-`, and a trailing one is dropped, as in `class_`."""
    written = "".join(_attribute(key, value) for key, value in attributes.items())
    if name in ("meta", "input"):  # these have no content and no end tag
        return Markup(f"<{name}{written}>")
    return Markup(f"<{name}{written}>{join(children)}</{name}>")


def _attribute(key: str, value: object) -> str:
    name = key.rstrip("_").replace("_", "-")
    text = f"{value:.1f}" if isinstance(value, float) else str(value)
    return f' {name}="{escape(text)}"'


def join(content: Content) -> Markup:
    """Several pieces as one. None and empty strings add nothing."""
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return Markup(escape(safe(content)))
    return Markup("".join(map(join, content or ())))
