"""Checking and repairing manifests, job files and madengine configs."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from rankup.base.errors import InputError
from rankup.inputs.linter import registry, run
from rankup.inputs.linter.model import SEVERITIES, Finding, Report

PathLike = str | os.PathLike[str]


def lint(
    *paths: PathLike | Iterable[PathLike],
    select: Iterable[str] = (),
    ignore: Iterable[str] = (),
    severity: str = "warning",
    config: PathLike | None = None,
    fix: bool = False,
    unsafe_fixes: bool = False,
) -> list[Finding]:
    """The mistakes in these files and folders. No cluster is needed.

    Args:
        select: the only rules to run.
        ignore: rules to switch off.
        severity: the mildest to report: `error`, `warning` or `info`.
        config: a file to use in place of the nearest rankup.toml or pyproject.toml.
        fix: repair the files in place, and return what is left.
        unsafe_fixes: with `fix`, also make the repairs that could change behaviour.

    Raises:
        InputError: for an unknown rule, or a named file that cannot be read.
    """
    flat = [each for path in paths for each in ([path] if isinstance(path, str | os.PathLike) else path)]
    found = report(
        flat, select=select, ignore=ignore, severity=severity, config=config, fix=fix, unsafe_fixes=unsafe_fixes
    )
    if found.problems:
        raise InputError.of(found.problems)
    return found.findings


def report(
    paths: Iterable[PathLike],
    *,
    select: Iterable[str] = (),
    ignore: Iterable[str] = (),
    severity: str = "warning",
    config: PathLike | None = None,
    fix: bool = False,
    diff: bool = False,
    unsafe_fixes: bool = False,
    lenient: bool = False,
) -> Report:
    """Everything that `rankup lint` shows. Files that cannot be read are listed, not raised."""
    if severity not in SEVERITIES:
        raise InputError(f"there is no severity {severity!r}", f"use one of {', '.join(SEVERITIES)}")
    request = run.Request(
        select=_rules(select),
        ignore=_rules(ignore),
        severity=severity,
        config=Path(config) if config else None,
        fix=fix and not diff,
        diff=diff,
        unsafe=unsafe_fixes,
        lenient=lenient,
    )
    return run.run([os.fspath(path) for path in paths], request)


def _rules(names: Iterable[str]) -> frozenset[str]:
    listed = names if isinstance(names, str) else ",".join(names)
    return frozenset(registry.find(name).name for name in listed.replace(",", " ").split())
