"""From a manifest or a madengine config to a job file to keep."""

from __future__ import annotations

from collections.abc import Sequence

from rankup.base.formats import files
from rankup.inputs import importer, madengine
from rankup.inputs.detect import Format, detect
from rankup.inputs.importer import Imported


def import_job(path: str, command: Sequence[str] | None, select: str | None) -> Imported:
    """`select` picks one of a manifest's workloads, or one of madengine's models."""
    source = files.read(path)
    if detect(source.text, source.name) is not Format.MADENGINE:
        return importer.convert(source.name, text=source.text, command=command, select=select, to_keep=True)
    draft = madengine.read(source.name, text=source.text, command=list(command or ()) or None, model=select)
    lines = {field: line for field, (_, line, _) in draft.positions.items() if line}
    return Imported(draft.fields, tuple(draft.notes), lines)
