"""Saved logs as streams of UTF-8, whether they are files, folders, archives or a pipe.

Compression and encoding are told from the bytes, never from the name.
"""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from rankup.base.errors import InputError

Log = tuple[str, Iterable[bytes]]

BLOCK = 1 << 20
MAX_NESTING = 4

_COMPRESSED: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
_DAMAGED = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, RuntimeError)


class SavedLogs:
    """The logs at some paths or in open streams. `notes` says what could not be read, once they have been."""

    def __init__(self, sources: Iterable[str | os.PathLike[str] | IO[bytes]]) -> None:
        self._sources = list(sources)
        self.notes: list[str] = []
        self._unread: list[InputError] = []
        self._bytes = 0

    def __iter__(self) -> Iterator[Log]:
        for source in self._sources:
            if isinstance(source, str | os.PathLike) and not os.path.exists(source):
                raise InputError("there is no such file or folder", "check the path", file=os.fspath(source))
        for source in self._sources:
            if isinstance(source, str | os.PathLike):
                yield from self._path(Path(source))
            else:
                yield from self._unpack("stdin", source, 0)
        if not self._bytes:
            raise self._unread[0] if self._unread else InputError("the logs are empty", "save them again")
        problems = [error.problems[0] for error in self._unread]
        self.notes += [f"{problem.file}: {problem.message}" for problem in problems[:5]]
        if len(problems) > 5:
            self.notes.append(f"{len(problems) - 5} more files could not be read")

    def _path(self, path: Path) -> Iterator[Log]:
        files = [path]
        if path.is_dir():
            files = sorted(Path(top, name) for top, _, names in os.walk(path) for name in names)
            hidden = [any(part.startswith(".") for part in file.relative_to(path).parts) for file in files]
            files = [file for file, hide in zip(files, hidden, strict=True) if file.is_file() and not hide]
        for file in files:
            try:
                with file.open("rb") as stream:
                    yield from self._unpack(str(file), stream, 0)
            except OSError as error:
                self._skip(str(file), f"cannot be read: {error.strerror}", "check its permissions")

    def _unpack(self, name: str, stream: Any, depth: int) -> Iterator[Log]:
        try:
            head = _head(stream)
            whole = io.BufferedReader(_Rejoined(head, stream))
            opener = next((read for magic, read in _COMPRESSED.items() if head.startswith(magic)), None)
            if depth > MAX_NESTING:
                self._skip(name, f"is packed more than {MAX_NESTING} deep", "unpack it first")
            elif opener:
                yield from self._unpack(name, opener(whole), depth + 1)
            elif head[257:262] == b"ustar":
                with tarfile.open(fileobj=whole, mode="r|") as tar:
                    for member in filter(tarfile.TarInfo.isfile, tar):
                        yield from self._unpack(f"{name}/{member.name}", tar.extractfile(member), depth + 1)
            elif head.startswith(b"PK\x03\x04") and depth == 0 and stream.seekable():
                with zipfile.ZipFile(stream) as archive:
                    for entry in archive.namelist():
                        yield from self._unpack(f"{name}/{entry}", archive.open(entry), depth + 1)
            elif encoding := _encoding(head):
                yield name, self._blocks(name, whole, encoding)
            else:
                self._skip(name, "is not text", "give plain logs, or pack them as gz, bz2, xz, tar or zip")
        except _DAMAGED as error:
            self._skip(name, f"is damaged ({error})", "copy it again")

    def _blocks(self, name: str, stream: io.BufferedReader[Any], encoding: str) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder(encoding)("replace")
        try:
            while block := stream.read1(BLOCK):
                self._bytes += len(block)
                yield block if encoding == "utf-8" else decoder.decode(block).encode()
        except _DAMAGED as error:
            self._skip(name, f"is damaged or cut short ({error}); only its start was read", "copy it again")

    def _skip(self, name: str, message: str, hint: str) -> None:
        self._unread.append(InputError(message, hint, file=name))


class _Rejoined(io.RawIOBase):
    """A stream with the bytes that were read to recognise it put back, since pipes cannot seek."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head = head
        self._read = getattr(rest, "read1", rest.read)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head[: len(buffer)] or self._read(len(buffer))
        self._head = self._head[len(data) :]
        buffer[: len(data)] = data
        return len(data)


def _head(stream: Any) -> bytes:
    head, read = b"", getattr(stream, "read1", stream.read)
    try:
        while len(head) < 1024 and (more := read(1024 - len(head))):
            head += more
    except EOFError:
        if not head:  # otherwise what is there is worth reading, and the archive says so again at its end
            raise
    return head


def _encoding(head: bytes) -> str | None:
    """The encoding of a file that starts so, or None if it is not text."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 3 and min(even, odd) < len(head) / 20:
        return "utf-16-le" if odd > even else "utf-16-be"
    text = head.lstrip(b"\0")  # a log rotated by truncation starts with a hole
    controls = sum(byte < 7 or 13 < byte < 27 for byte in text)
    return "utf-8" if controls <= len(text) / 25 else None
