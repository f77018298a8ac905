"""Other programs' text, made safe to show: it may colour itself, but not move, clear or retitle a terminal."""

from __future__ import annotations

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PLAIN_BYTES = bytes({*b"\t\n", *range(0x20, 0x100)} - {0x7F, 0xC2})  # in UTF-8, C1 controls begin with 0xC2
_SEQUENCE = re.compile(
    r"(\x1b\[[0-9;]{0,40}m)"  # colour
    r"|(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]"
    r"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)"
    r"|\x1b[ -/]*[0-~]"
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f]"
)


def is_plain(data: bytes) -> bool:
    """Whether `safe` would leave this UTF-8 as it is. Several times faster, and says no to a few harmless signs."""
    return not data.translate(None, _PLAIN_BYTES)


def safe(text: str, color: bool = False) -> str:
    """`text` without escape sequences and control characters. Of a line redrawn with `\\r`, the last state stays."""
    if not _CONTROL.search(text):
        return text
    if "\r" in text:
        text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    if not color:
        return _SEQUENCE.sub("", text)
    text = _SEQUENCE.sub(lambda found: found[1] or "", text)
    return text + "\x1b[0m" if "\x1b" in text else text
