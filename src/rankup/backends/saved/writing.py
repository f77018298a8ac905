"""Write a history folder on the client's side, for nodes that did not write their own."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from rankup.agent.journal import Journal
from rankup.agent.protocol import codec, stored
from rankup.backends.saved.layout import Writer
from rankup.backends.saved.run import last_line
from rankup.base.errors import InputError
from rankup.base.secrets import mask
from rankup.runs import LogLine
from rankup.runs.lines import format_line, gap_line

_OVERLAP = 2000  # lines, which is more than one read of a rank's output brings


def add_writer(instance: Path, about: stored.About, lines: Iterable[LogLine], journal: Journal | None) -> None:
    """A folder as the node's agent would have written it."""
    writer = Writer(instance / stored.writer_name(about.seat.node, os.urandom(4).hex()), about)
    writer.path.mkdir(parents=True)
    (writer.path / stored.ABOUT).write_text(codec.dumps(about))
    if journal:
        (writer.path / stored.journal_name(0)).write_text(codec.dumps(journal))
    writer.append(_stored(lines))
    writer.close()


def complete_writer(writer: Writer, lines: list[LogLine], has_ended: bool) -> None:
    """Add the lines of a pod's own log that come after all that its agent stored. Nothing stored is replaced."""
    last = last_line(writer)
    newer = [line for line in lines if line.time > last.time and not line.is_gap]
    # The kubelet stamps a line a moment after the agent has, so the last few stored may seem new.
    same = [place for place, line in enumerate(newer[:_OVERLAP]) if (line.text, line.rank) == (last.text, last.rank)]
    reaches_back = bool(same) or any(line.time <= last.time for line in lines if not line.is_gap)
    newer = newer[same[0] + 1 :] if same else newer
    if newer and not reaches_back and last.time:
        newer.insert(0, gap_line(f"lines may be missing here from the log of {writer.title}", time=last.time))
    if newer:
        writer.append(_stored(newer))
    if has_ended and reaches_back:
        writer.close()


def _stored(lines: Iterable[LogLine]) -> bytes:
    """Whatever looks like a secret is masked too, since the client may have no right to read the real ones."""
    masked = (line if line.event else replace(line, text=mask(line.text)) for line in lines)
    return "".join(format_line(line) + "\n" for line in masked).encode(errors="replace")


@contextlib.contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """An empty folder that becomes `target` once it is whole, so that no half-made copy passes for the run."""
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError("it exists already", "name a new or empty folder", file=str(target))
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target, prefix=".saving-") as partial:
            inner = Path(partial, "history")  # one level deeper than readers look
            inner.mkdir()
            yield inner
            for child in inner.iterdir():
                shutil.move(child, target)
    except OSError as error:
        raise InputError(f"cannot write it: {error.strerror}", "choose another folder", file=str(target)) from None
