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

    def blocks(self) -> Iterator[bytes]:
        """The file is open only while a block is read, so no limit on open files is met."""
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

    def segments(self) -> list[Segment]:
        found = sorted((int(name[1]), path) for path in self.path.iterdir() if (name := _LOG.fullmatch(path.name)))
        segments, reached = [], 0
        for place, (offset, path) in enumerate(found):
            size = path.stat().st_size
            if place + 1 < len(found):
                size = min(size, found[place + 1][0] - offset)
            segments.append(Segment(path, size, follows_hole=offset > reached))
            reached = offset + size
        return segments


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
        return account.merge(stored.read_journal(str(writer.path)) for writer in self.writers)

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
    return any(any(folder.glob(f"{above}node-*-*/{stored.ABOUT}")) for above in ("", "*/"))


def _folders(path: Path) -> list[Path]:
    try:
        return sorted(child for child in path.iterdir() if child.is_dir())
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"cannot read it: {error.strerror}", "check its permissions", file=str(path))
