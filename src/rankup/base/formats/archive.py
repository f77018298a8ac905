"""Unpack a pod's tar stream, which is not to be trusted, so that nothing lands outside one folder.

Only folders and plain files are made: no link, device or set-id bit. A file takes its name once it is whole.
"""

from __future__ import annotations

import contextlib
import filecmp
import os
import secrets
import shutil
import tarfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO

from rankup.base.errors import InputError, Problem


@dataclass
class Unpacked:
    """Paths are relative to the folder. `kept` are local files that differ from the run's, left alone."""

    files: dict[str, int] = field(default_factory=dict)  # path to size
    kept: list[str] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    whole: bool = True


def unpack(stream: IO[bytes], folder: Path, overwrite: bool = False) -> Unpacked:
    """Read `stream` once, front to back."""
    done = Unpacked()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        root = folder.resolve()
        with tarfile.open(fileobj=stream, mode="r|", bufsize=2**16) as archive:
            for member in archive:
                if reason := _place(archive, member, root, overwrite, done):
                    done.warnings.append(Problem(f"left out {member.name!r}: {reason}", severity="warning"))
    except tarfile.TarError:
        done.whole = False
    except OSError as error:
        place = str(error.filename or folder)
        raise InputError(f"cannot write it: {error.strerror}", "choose another folder", file=place) from None
    return done


def receive(
    send: Callable[[Callable[[bytes], object]], str | None], folder: Path, overwrite: bool = False
) -> tuple[Unpacked, str | None]:
    """Unpack while `send` writes, so that checkpoints need neither memory nor a second copy on disk.

    Returns what was unpacked, and what `send` returned.
    """
    reading, writing = os.pipe()

    def read() -> Unpacked:
        with open(reading, "rb") as stream:
            unpacked = unpack(stream, folder, overwrite)
            while stream.read(2**16):  # tar's padding
                pass
            return unpacked

    said: str | None = ""
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(read)
        # A broken pipe means that unpacking failed, and `result` raises the reason.
        with contextlib.suppress(BrokenPipeError), open(writing, "wb") as pipe:
            said = send(pipe.write)
        return received.result(), said


def _inside(root: Path, name: str) -> Path | None:
    """Where `name` lands, following any link that the folder already holds; None if that is outside it."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        return None
    target = Path(os.path.realpath(root / path))
    return target if target.is_relative_to(root) else None


def _place(archive: tarfile.TarFile, member: tarfile.TarInfo, root: Path, overwrite: bool, done: Unpacked) -> str:
    """Make one member, or say why not."""
    target = _inside(root, member.name)
    if target is None:
        return "it would land outside the folder"
    if member.isdir():
        target.mkdir(parents=True, exist_ok=True)
        return ""
    if member.issym():
        return f"it is a link to {member.linkname!r}"
    source: IO[bytes] | None = archive.extractfile(member) if member.isreg() else None
    if member.islnk():  # tar sends a file with two names once
        first = _inside(root, member.linkname)
        source = first.open("rb") if first and str(first.relative_to(root)) in done.files else None
    if source is None or target == root:
        return "it is not a plain file"
    name = str(target.relative_to(root))
    with source:
        if _write(source, target, 0o777 if member.mode & 0o100 else 0o666, overwrite):
            done.files[name] = target.stat().st_size
        else:
            done.kept.append(name)
    return ""


def _write(source: IO[bytes], target: Path, mode: int, overwrite: bool) -> bool:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".rankup-{secrets.token_hex(6)}")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            shutil.copyfileobj(source, file)
        if target.exists() and not overwrite:
            return filecmp.cmp(partial, target, shallow=False)
        partial.replace(target)
        return True
    finally:
        partial.unlink(missing_ok=True)
