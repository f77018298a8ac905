"""Write a history folder on the client's side, for nodes that did not write their own."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from rankup.agent.journal import Journal
from rankup.agent.protocol import codec, stored
from rankup.base.errors import InputError
from rankup.base.secrets import mask
from rankup.runs import LogLine
from rankup.runs.lines import format_line


def add_writer(instance: Path, about: stored.About, lines: Iterable[LogLine], journal: Journal | None) -> Path:
    """A folder as the node's agent would have written it. Not knowing the secrets, it masks what looks like one."""
    folder = instance / stored.writer_name(about.seat.node, os.urandom(4).hex())
    folder.mkdir(parents=True)
    (folder / stored.ABOUT).write_text(codec.dumps(about))
    with (folder / stored.log_name(0)).open("w", encoding="utf-8", errors="replace", newline="") as log:
        for line in lines:
            if line.event is None:
                line.text = mask(line.text)
            log.write(format_line(line) + "\n")
    if journal:
        (folder / stored.journal_name(0)).write_text(codec.dumps(journal))
    (folder / stored.CLOSED).touch()
    return folder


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
