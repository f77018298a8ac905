"""Job files from other formats."""

from __future__ import annotations

import os
from collections.abc import Sequence

from rankup.inputs import importing
from rankup.inputs.importer import Imported


def import_job(
    path: str | os.PathLike[str], *, command: Sequence[str] | None = None, select: str | None = None
) -> Imported:
    """A training manifest or a madengine config as a job file to keep: its `text`, `fields` and `notes`.

    Raises:
        InputError: with the line and the reason, if it cannot be imported.
    """
    return importing.import_job(os.fspath(path), command, select)
