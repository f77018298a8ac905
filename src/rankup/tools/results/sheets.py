"""CSV that a spreadsheet shows as it was written: text from a job's output is never run as a formula."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from rankup.base.errors import InputError
from rankup.base.formats import files
from rankup.base.formats.terminal import safe

_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")


def cell(value: object) -> str:
    """The value as text, behind an apostrophe if it could start a formula."""
    text = "" if value is None else safe(str(value))
    risky = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if risky else text


def dumps(rows: Iterable[Sequence[object]]) -> str:
    """`rows` as CSV text."""
    return _text(([cell(value) for value in row] for row in rows), ",")


def _text(rows: Iterable[Sequence[str]], delimiter: str) -> str:
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", delimiter=delimiter).writerows(rows)
    return out.getvalue()


def append(path: Path, rows: Sequence[Mapping[str, object]], key: str) -> None:
    """Add `rows` to a sheet, in place of earlier rows with the same value in column `key`.

    The file's own header decides the order, and its encoding and delimiter stay. New columns go at the end.
    """
    saved = files.read(path) if path.exists() else files.TextFile(str(path), "")
    delimiter = max(",;\t", key=saved.text.lstrip().partition("\n")[0].count)
    try:
        header, *old = [row for row in csv.reader(io.StringIO(saved.text), delimiter=delimiter) if row] or [[]]
    except csv.Error as error:
        raise InputError(f"not CSV: {error}", "name another file", file=str(path)) from None
    names = [name.strip().lower() for name in header]
    if header and key not in names and "performance" not in names:
        hint = "remove what stands above the header, or name another file"
        raise InputError("its first row is not the header of a perf.csv", hint, file=str(path), line=1)
    new = [{cell(name).lower(): cell(value) for name, value in row.items()} for row in rows]
    for name in dict.fromkeys(cell(name) for row in rows for name in row):
        if name.lower() not in names:
            header.append(name)
            names.append(name.lower())
    old = [row + [""] * (len(names) - len(row)) for row in old]
    replaced = {row[key] for row in new}
    kept = [row for row in old if row[names.index(key)] not in replaced]
    added = [[row.get(name, "") for name in names] for row in new]
    files.write(path, saved.encode(_text([header, *kept, *added], delimiter)))
