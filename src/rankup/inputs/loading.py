"""From any file, or from a command alone, to a `Job`: detect the format, read it into a `Draft`, and check that."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rankup.base import shell
from rankup.base.errors import InputError, Problem
from rankup.base.formats import files
from rankup.base.formats.names import to_name
from rankup.inputs.detect import Format, detect
from rankup.spec import jobfile
from rankup.spec.jobfile import Draft
from rankup.spec.model import Job

Command = str | list[str] | None

# A flag such as `--fabric efa` replaces only this key of its field, and keeps the rest of a long form.
_KEY_OF_FLAG = {"fabric": "type", "launcher": "type", "machine": "name"}


def load(path: str | None, sets: Iterable[str], model: str | None, fields: Mapping[str, Any]) -> Job:
    """The job in `path`, with `fields` and then `sets` laid over it."""
    command = fields.get("command")
    if path is None:
        draft = _from_command(command)
        draft.command_as_given = command
    else:
        draft = _from_file(path, command, model, fields.get("name"))
    for name, value in fields.items():
        if name != "command":
            _override(draft, name, value)
    for assignment in sets:
        draft.set(assignment)
    job = draft.finish()
    notes = [*job.notes, *job.locate([*_missing_script(job), *_no_break_spaces(job)]), *_left_unfilled(command)]
    return job.read_from(draft.folder, draft.positions, notes)


def _from_file(path: str, command: Command, model: str | None, name: str | None) -> Draft:
    """The other readers are imported only when needed, so that a job file is quick to read."""
    if os.path.isdir(path):
        path = str(Path(path, "job.yaml"))
    if path.endswith((".py", ".sh")):
        raise InputError(
            "this is a program, not a job file", f"a command goes after two dashes: `-- {path}`", file=path
        )
    source = files.read(path)
    found = detect(source.text, source.name)
    if found is Format.MADENGINE:
        from rankup.inputs import madengine

        return madengine.read(source.name, text=source.text, command=command, model=model, name=name)
    if model:
        raise InputError("--model picks a model for a madengine config, and this is not one", file=source.name)
    if found is Format.MANIFEST:
        from rankup.inputs import importer

        return importer.read(source.name, text=source.text, command=command)
    draft = jobfile.parse(source.text, source.name)  # for an unknown format too, as it says what is amiss
    draft.command_as_given = command
    return draft


def _from_command(command: Command) -> Draft:
    """With no file, a script that lies in the current folder names the job, and the folder is its code."""
    script = shell.script_among(shell.first_words(command or ()))
    if script is None:
        return Draft()
    draft = Draft({"name": to_name(Path(script).stem)})
    if not os.path.isabs(script) and os.path.isfile(script):
        draft.fields["code"] = "."
        draft.notes.append(Problem(f"{script} is here, so this folder is the job's code", severity="note"))
    return draft


def _override(draft: Draft, name: str, value: Any) -> None:
    if name == "code" and isinstance(value, str | os.PathLike):
        value = os.path.abspath(value)  # a flag's path is relative to the current folder, not to the file
    if name in _KEY_OF_FLAG and isinstance(value, str):
        draft.put((name, _KEY_OF_FLAG[name]), value, f"--{name}")
    else:
        draft.put((name,), value, f"--{name}")


def _left_unfilled(command: Command) -> list[Problem]:
    if not (found := re.search(r"\$\{\{ *env\.(\w+)", str(command))):
        return []
    message = f"${{{{ env.{found[1]} }}}} is filled in only in a job file, and reaches this command as typed"
    return [Problem(message, f'let your own shell fill it in: "${found[1]}"', severity="warning")]


def _no_break_spaces(job: Job) -> list[Problem]:
    """They come with text pasted from a web page and look like spaces, but a shell does not part words at them."""
    return [
        Problem(
            f"`{name}` holds a no-break space, which joins two words",
            "retype it as a plain space",
            (name,),
            severity="warning",
        )
        for name, script in (("command", job.command), ("setup", job.setup), ("health_check", job.health_check))
        if isinstance(script, str) and "\xa0" in shell.without_quoted(script)
    ]


def _missing_script(job: Job) -> list[Problem]:
    """A mistyped script would otherwise be found out only after the nodes had been paid for."""
    words = shell.first_words(job.command or (), 2)
    if not words or job.code_folder is None or job.setup or job.workdir:
        return []
    script = words[-1] if shell.is_python(words[0]) else words[0]
    if not re.fullmatch(r"\w[\w./-]*\.py", script) or os.path.exists(job.code_folder / script):
        return []
    return [Problem(f"{script} is not in {job.code_folder}", "check its name", ("command",), severity="warning")]
