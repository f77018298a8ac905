"""The parts of a history folder: its instances, and each one's writers."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rankup.agent.journal import Journal
from rankup.agent.protocol import codec, stored
from rankup.base.errors import InputError
from rankup.base.formats import files
from rankup.runs import Record, Status, account

STATUS = "status.json"  # beside an instance's writers: what a client knew of the run when it saved it

_BLOCK = 1 << 16  # a thousand logs may be open at once
_LOG = re.compile(r"log-([0-9]{12})\.txt")
_WRITER = re.compile(r"(?:launcher|node-[0-9]{1,6})-[0-9a-z]+")


@dataclass(frozen=True)
class Segment:
    """One file of a log. Only its first `size` bytes count, because a write that failed may have left more."""

    path: Path
    size: int
    follows_hole: bool
    is_converted: bool = False  # an editor, or git, has changed its encoding or its line ends

    def blocks(self) -> Iterator[bytes]:
        """The file is open only while a block is read, so no limit on open files is met."""
        if self.is_converted:
            yield _as_written(self.path)
            return
        for offset in range(0, self.size, _BLOCK):
            try:
                with self.path.open("rb") as stream:
                    stream.seek(offset)
                    block = stream.read(min(_BLOCK, self.size - offset))
            except OSError as error:
                raise _unreadable(self.path, error) from None
            yield block


@dataclass(frozen=True)
class Writer:
    """One agent's folder."""

    path: Path
    about: stored.About

    @property
    def is_closed(self) -> bool:
        return (self.path / stored.CLOSED).exists()

    @property
    def title(self) -> str:
        seat = self.about.seat
        return f"pod {seat.pod}" if seat.pod else f"node {seat.node}"

    @property
    def lacks_lines(self) -> bool:
        """Whether there is a hole in its log, or the log is shorter than it was when it was closed."""
        return self.is_cut_short or any(segment.follows_hole for segment in self.segments())

    @property
    def is_cut_short(self) -> bool:
        return self._layout()[1] < (self._number(stored.CLOSED) or 0)

    @property
    def last_alive(self) -> float:
        return self._number(stored.ALIVE) or self.about.started

    def segments(self) -> list[Segment]:
        return self._layout()[0]

    def append(self, lines: bytes) -> None:
        """Add to a copy of the log what its pod wrote afterwards."""
        end = max(self._layout()[1], self._number(stored.CLOSED) or 0)
        (self.path / stored.log_name(end)).write_bytes(lines)

    def close(self) -> None:
        (self.path / stored.CLOSED).write_text(str(self._layout()[1]))

    def _number(self, name: str) -> int | None:
        try:
            return int(files.decode((self.path / name).read_bytes(), name).text)
        except (OSError, ValueError, InputError):
            return None

    def _layout(self) -> tuple[list[Segment], int]:
        """The log's files, and the place in it that they reach."""
        found = sorted((int(name[1]), path) for path in self.path.iterdir() if (name := _LOG.fullmatch(path.name)))
        ends = [*(offset for offset, _ in found[1:]), self._number(stored.CLOSED)]
        segments, reached = [], 0
        for (offset, path), end in zip(found, ends, strict=False):
            size = path.stat().st_size
            is_converted = end != offset + size and _was_converted(path)
            if is_converted:
                size = len(_as_written(path))
            elif end is not None and path != found[-1][1]:
                size = min(size, end - offset)
            segments.append(Segment(path, size, offset > reached, is_converted))
            reached = offset + size
        return segments, reached


def _was_converted(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            head = stream.read(_BLOCK)
    except OSError as error:
        raise _unreadable(path, error) from None
    return files.sniff(head) != ("utf-8", b"") or 0 < head.count(b"\r\n") == head.count(b"\n")


def _as_written(path: Path) -> bytes:
    data = path.read_bytes()
    encoding, mark = files.sniff(data)
    return data[len(mark) :].decode(encoding, "replace").replace("\r\n", "\n").encode()


class Instance:
    """One run's folder. A run that reuses an id has an instance of its own."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.writers: list[Writer] = []  # oldest first
        self.damaged: list[str] = []  # the writers that cannot say whose they are
        for folder in _folders(path):
            if _WRITER.fullmatch(folder.name):
                self._add(folder)
        self.writers.sort(key=lambda writer: (writer.about.started, writer.about.seat.node))

    def _add(self, folder: Path) -> None:
        try:
            about = codec.loads(stored.About, (folder / stored.ABOUT).read_bytes())
        except (OSError, ValueError):
            self.damaged.append(folder.name)
            return
        if about.version > stored.VERSION:
            message = f"this history is in format {about.version}, and this release reads {stored.VERSION}"
            raise InputError(message, "upgrade rankup", file=str(folder / stored.ABOUT))
        self.writers.append(Writer(folder, about))

    @property
    def started(self) -> float:
        return self.writers[0].about.started

    @property
    def run_id(self) -> str:
        return self.writers[0].about.run

    @cached_property
    def record(self) -> Record:
        about = self.writers[-1].about
        try:
            return Record.loads(json.dumps(json.loads(about.record or "{}") | {"nodes": about.nodes}))
        except (ValueError, TypeError):
            file = str(self.writers[-1].path / stored.ABOUT)
            raise InputError("the run's record is damaged", "save the run again", file=file) from None

    @cached_property
    def journal(self) -> Journal | None:
        lead_first = sorted(self.writers, key=lambda writer: writer.about.seat.node)
        return account.merge(stored.read_journal(str(writer.path)) for writer in lead_first)

    @cached_property
    def noted(self) -> Status | None:
        """The status that was saved with it, if any."""
        path = self.path / STATUS
        if not path.exists():
            return None
        try:
            return Status.from_json(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError, AttributeError, RecursionError):
            raise InputError("it is damaged", "delete it, or save the run again", file=str(path)) from None

    def note(self, status: Status) -> None:
        (self.path / STATUS).write_text(json.dumps(status.to_json(), indent=1) + "\n")


def instances(folder: Path) -> list[Instance]:
    """Those in a run's folder, or the folder itself if it is one; oldest first."""
    found = [Instance(path) for path in (folder, *_folders(folder))]
    return sorted((instance for instance in found if instance.writers), key=lambda instance: instance.started)


def is_history(path: str | os.PathLike[str]) -> bool:
    """Whether this is what `rankup save` writes, or a run's folder on a history's volume."""
    folder = Path(path)
    if not os.path.isdir(folder):
        return False
    return bool(about_files(folder))


def about_files(folder: Path) -> list[Path]:
    """Each writer's, in an instance's folder or in a run's."""
    return sorted(path for above in ("", "*/") for path in folder.glob(f"{above}node-*-*/{stored.ABOUT}"))


def history_inside(folder: Path) -> Path | None:
    """A history one level down, as unpacking an archive leaves it."""
    return next(filter(is_history, _folders(folder)), None)


def _folders(path: Path) -> list[Path]:
    try:
        return sorted(child for child in path.iterdir() if child.is_dir())
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"cannot read it: {error.strerror}", "check its permissions", file=str(path))
