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
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(f"{value:.1f}" if isinstance(value, float) else str(value))}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{written}>" + ("" if name in ("meta", "input") else f"{join(children)}</{name}>"))


def join(content: Content) -> Markup:
    """Several pieces as one. None and empty strings add nothing."""
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return Markup(escape(safe(content)))
    return Markup("".join(map(join, content or ())))
