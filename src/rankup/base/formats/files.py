"""Text files as people really save them.

A file is decoded once, here, to text with no byte-order mark and `\\n` line ends. It remembers how it was saved,
so that an edited copy can be written back the same way.
"""

from __future__ import annotations

import codecs
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from rankup.base.errors import InputError

MAX_BYTES = 16 * 2**20

# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


@dataclass(frozen=True)
class TextFile:
    """A decoded file. `name` is what messages call it."""

    name: str
    text: str
    encoding: str = "utf-8"
    mark: bytes = b""
    newline: str = "\n"

    def encode(self, text: str) -> bytes:
        """`text` in this file's encoding and line ends."""
        return self.mark + text.replace("\n", self.newline).encode(self.encoding)


def sniff(head: bytes) -> tuple[str, bytes]:
    """The encoding that a file's first bytes suggest, and its byte-order mark."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding, mark
    sample = head[:512]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 4 and min(even, odd) < len(sample) / 16:
        return ("utf-16-le" if odd > even else "utf-16-be"), b""
    return "utf-8", b""


def decode(data: bytes, name: str) -> TextFile:
    """Decode `data`. A legacy code page is refused, since guessing one would change the user's values."""
    encoding, mark = sniff(data)
    body = data[len(mark) :]
    try:
        text = body.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(
            f"this is not {encoding.upper()} text (byte 0x{body[error.start]:02x})",
            "save the file as UTF-8",
            file=name,
            line=body[: error.start].decode(encoding, "replace").count("\n") + 1,
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError("this is not text: it holds a NUL byte", "name a text file", file=name, line=line)
    newline = "\n"
    if "\r" in text:
        pairs = text.count("\r\n")
        counts = {"\n": text.count("\n") - pairs, "\r\n": pairs, "\r": text.count("\r") - pairs}
        newline = max(counts, key=counts.__getitem__)
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return TextFile(name, text, encoding, mark, newline)


def read(path: str | Path, limit: int = MAX_BYTES) -> TextFile:
    """Read a text file, or standard input for `-`."""
    name = "<stdin>" if str(path) == "-" else str(path)
    try:
        if str(path) == "-":
            data = sys.stdin.buffer.read(limit + 1)
        else:
            with open(path, "rb") as stream:
                data = stream.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}", "check the path", file=name) from None
    if len(data) > limit:
        raise InputError(f"it is over the limit of {limit / 2**20:g} MiB", "split it, or check the path", file=name)
    return decode(data, name)


def write(path: str | Path, data: bytes) -> None:
    """Replace a file in one step, keeping its mode and any link to it."""
    target = Path(os.path.realpath(path))
    try:
        if not target.is_file():  # new, or a device such as /dev/stdout
            target.parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_bytes(data)
            return
        handle, temporary = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
        try:
            with os.fdopen(handle, "wb") as stream:
                stream.write(data)
            os.chmod(temporary, target.stat().st_mode)
            os.replace(temporary, target)
        except BaseException:
            os.unlink(temporary)
            raise
    except OSError as error:
        raise InputError(f"cannot write it: {error.strerror}", "choose another path", file=str(path)) from None
