"""Job files from other formats."""

from __future__ import annotations

import os
from collections.abc import Sequence

from rankup.base.formats import files
from rankup.inputs import importer, madengine
from rankup.inputs.importer import Imported


def import_job(
    path: str | os.PathLike[str], *, command: Sequence[str] | None = None, select: str | None = None
) -> Imported:
    """A training manifest or a madengine config as a job file to keep: its `text`, `fields` and `notes`.

    Raises:
        InputError: with the line and the reason, if it cannot be imported.
    """
    source = files.read(os.fspath(path))
    if not importer.recognises(source.text) and madengine.recognises(source.text):
        config = madengine.read(source.name, text=source.text, command=list(command or ()) or None, model=select)
        lines = {field: line for field, (_, line, _) in config.positions.items() if line}
        return Imported(config.fields, tuple(config.notes), lines)
    return importer.convert(source.name, text=source.text, command=command, select=select, to_keep=True)
