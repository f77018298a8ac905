"""The agent as one zip application: plain source, and the same bytes for every job."""

from __future__ import annotations

import functools
import io
import zipfile
from pathlib import Path

from rankup import agent

NAME = "agent.pyz"

_FOLDER = Path(agent.__file__).parent
_MAIN = b'''"""rankup's agent. Start reading at rankup/agent/__init__.py."""

import sys

from rankup.agent.__main__ import main

sys.exit(main(sys.argv[1:]))
'''


@functools.cache
def archive() -> bytes:
    """What `python agent.pyz` runs."""
    files = {"__main__.py": _MAIN, "rankup/__init__.py": b""}
    for path in _FOLDER.rglob("*.py"):
        files[f"rankup/agent/{path.relative_to(_FOLDER).as_posix()}"] = path.read_bytes()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as zipped:
        for name in sorted(files):
            entry = zipfile.ZipInfo(name)  # dated 1980, like every other
            entry.create_system, entry.external_attr = 3, 0o100644 << 16  # a plain file of Unix
            zipped.writestr(entry, files[name], zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def mpi_script() -> str:
    """The shell with which MPI reaches the nodes."""
    return (_FOLDER / "mpi.sh").read_text(encoding="utf-8")
