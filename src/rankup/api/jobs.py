"""Reading a job, and writing its manifests."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankup.base.errors import InputError, Problem, SpecError
from rankup.base.formats import files
from rankup.base.formats.names import to_name
from rankup.spec import jobfile
from rankup.spec.model import Job

_SHORT_FORMS = {"fabric": "type", "launcher": "type", "machine": "name"}


def load(
    path: str | os.PathLike[str] | None = None,
    *,
    sets: Iterable[str] = (),
    model: str | None = None,
    **fields: Any,
) -> Job:
    """Read a job file, a madengine config or a training manifest.

    Args:
        path: the file, `-` for standard input, or None for a job made of the other arguments alone.
        sets: overrides as `--set` takes them, such as `env.LR=1e-4`.
        model: for a madengine config, a model's name or tag.
        fields: job fields that replace the file's. A `command` is taken as it is, with no variable filled in.

    Raises:
        InputError: with every mistake found. What was ignored or changed is in the job's `notes`.
    """
    command = fields.pop("command", None)
    draft, takes_command = _draft(path, command, model, fields.get("name"))
    for name, value in fields.items():
        if name == "code" and isinstance(value, str | os.PathLike):
            value = os.path.abspath(value)
        inner = name in _SHORT_FORMS and isinstance(value, str)
        draft.put((name, _SHORT_FORMS[name]) if inner else (name,), value, f"--{name}")
    for assignment in sets:
        draft.set(assignment)
    job = draft.finish(literal={"command": command} if command and takes_command else None)
    notes = [*job.notes, *job.locate(_missing_script(job)), *_left_unfilled(command)]
    return job.read_from(draft.folder, draft.positions, notes)


def _left_unfilled(command: Any) -> list[Problem]:
    if not (found := re.search(r"\$\{\{ *env\.(\w+)", str(command))):
        return []
    message = f"${{{{ env.{found[1]} }}}} is filled in only in a job file, and reaches this command as typed"
    return [Problem(message, f'let your own shell fill it in: "${found[1]}"', severity="warning")]


def _missing_script(job: Job) -> list[Problem]:
    """A mistyped script would otherwise be found out only after the nodes had been paid for."""
    words = job.command.split() if isinstance(job.command, str) else job.command or [""]
    script = words[1] if words[0] in ("python", "python3") and words[1:] else words[0]
    if job.code_folder is None or job.setup or job.workdir or not re.fullmatch(r"\w[\w./-]*\.py", script):
        return []
    if (job.code_folder / script).exists():
        return []
    return [Problem(f"{script} is not in {job.code_folder}", "check its name", ("command",), severity="warning")]


def _draft(
    path: str | os.PathLike[str] | None, command: Any, model: str | None, name: str | None
) -> tuple[jobfile.Draft, bool]:
    """The file's fields, and whether `command` is still to be laid over them."""
    if path is None:
        return _from_command(command), True
    if os.path.isdir(path):
        path = Path(path, "job.yaml")
    if os.fspath(path).endswith((".py", ".sh")):
        hint = f"a command goes after two dashes: `-- {os.fspath(path)}`"
        raise InputError("this is a program, not a job file", hint, file=os.fspath(path))
    source = files.read(os.fspath(path))
    # These look for signs that no job file has, so that reading one does not load the other readers.
    if re.search(r'"(k8s|kubernetes|slurm|gpu_vendor|distributed|built_models|scripts)"\s*:', source.text):
        from rankup.inputs import madengine

        if madengine.recognises(source.text):
            config = madengine.read(source.name, text=source.text, command=command, model=model, name=name)
            return jobfile.Draft(config.fields, config.positions, config.folder, list(config.notes)), False
    if model:
        raise InputError("--model picks a model for a madengine config, and this is not one", file=source.name)
    if re.search(r"""(?m)(?:^|[{,])[ \t-]*["']?apiVersion["']?\s*:""", source.text):
        from rankup.inputs import importer

        if importer.recognises(source.text):
            imported = importer.convert(source.name, text=source.text, command=command)
            places = {at: (source.name, line, None) for at, line in {(): 1, **imported.lines}.items()}
            folder = Path(source.name).absolute().parent
            return jobfile.Draft(imported.fields, dict(places), folder, list(imported.notes)), False
    return jobfile.parse(source.text, source.name), True


def _from_command(command: Any) -> jobfile.Draft:
    """With no file, a script that lies in the current folder names the job, and the folder is its code."""
    words = command.split() if isinstance(command, str) else [str(word) for word in command or ()]
    script = next((word for word in words[:3] if word.endswith((".py", ".sh"))), None)
    draft = jobfile.Draft({"name": to_name(Path(script).stem)} if script else {})
    if script and not os.path.isabs(script) and os.path.isfile(script):
        draft.fields["code"] = "."
        draft.notes.append(Problem(f"{script} is here, so this folder is the job's code", severity="note"))
    return draft


@dataclass(frozen=True)
class Rendered:
    """A job's manifests as text, or a Helm chart's files, with the planner's warnings."""

    text: str | None
    chart: dict[str, bytes] | None
    warnings: tuple[Problem, ...]


def render_all(job: Job, *, explain: bool = False, output: Path | None = None) -> Rendered:
    """Everything that `rankup render` shows. An earlier `output` is not packed with the code."""
    from rankup import kinds, plan

    planned = plan.build(job)
    archive = _archive(job, output)
    warnings = (*planned.warnings, *kinds.warnings(planned))
    if job.kind == "helm":
        from rankup.kinds import helm

        return Rendered(None, helm.chart(job, archive), warnings)
    return Rendered(kinds.to_yaml(planned, kinds.manifests(planned, archive), explain), None, warnings)


def render(
    job: Job | str | os.PathLike[str],
    *,
    kind: str | None = None,
    explain: bool = False,
    output: str | os.PathLike[str] | None = None,
) -> str:
    """The job's manifests as YAML for `kubectl apply`, under its bare name. No cluster is needed.

    With `output` they are also written there. The kind `helm` needs it, as the chart's folder, and returns "".
    """
    job = job if isinstance(job, Job) else load(job)
    rendered = render_all(
        job.replace(kind=kind) if kind else job, explain=explain, output=Path(output) if output else None
    )
    if output is not None:
        save(rendered, Path(output))
    elif rendered.chart is not None:
        raise InputError("a Helm chart is a folder", "name one with `output`")
    return rendered.text or ""


def save(rendered: Rendered, output: Path) -> None:
    """Write manifests to a file, or a chart into a folder that is new or already holds a chart."""
    if rendered.chart is None:
        files.write(output, (rendered.text or "").encode())
        return
    if output.is_dir() and any(output.iterdir()) and not (output / "Chart.yaml").exists():
        raise InputError("this folder holds other files", "name a new folder for the chart", file=str(output))
    for name, data in rendered.chart.items():
        files.write(output / name, data)


def _archive(job: Job, output: Path | None) -> bytes | None:
    if job.code is None or job.code_folder is None:
        return None
    from rankup.plan import code

    try:
        if job.code.pvc:
            raise InputError("code on a claim is uploaded by `rankup run`", "use that, or drop `pvc` for small code")
        return code.pack(job.code_folder, code.RENDER_LIMIT, output and output.resolve())
    except InputError as error:
        problems = [Problem(problem.message, problem.hint, ("code",)) for problem in error.problems]
        raise SpecError.of(job.locate(problems)) from None
