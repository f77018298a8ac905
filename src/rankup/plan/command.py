"""The command of one rank."""

from __future__ import annotations

import re
import shlex

from rankup.base.errors import SpecError
from rankup.spec.model import Job

_PYTHON = '"$(command -v python || command -v python3 || echo python)"'
_PROGRAM = re.compile(r"\.(?:py|sh)\b|\bpython[\d.]* ")
_LAUNCHER = re.compile(
    r"(?:^|[;&|(\n]|\b(?:ba|z)?sh +-\w*c +['\"]?)\s*(?:(?:\w+=\S*|exec|env|time|nohup|then|do|(?:uv|poetry) +run)\s+)*"
    r"(?:\S*/)?(torchrun|mpirun|mpiexec|horovodrun|deepspeed|accelerate +launch"
    r"|python[\d.]*(?: +-\w)* +-m +torch\.distributed\.(?:run|launch))(?=\s|$)"
)


def shell_words(job: Job, procs: int) -> str:
    """The command as words for the node script."""
    command = job.command
    if command is None:
        hint = "add `command: python train.py`, or end the command line with `-- python train.py`"
        raise SpecError("the job has no command", hint, path=("command",))
    first = command[0] if isinstance(command, list) else command.split()[0]
    if not first or first.startswith("-") or re.match(r"[\w.-]+ ", first):
        hint = "give the program first, and each argument as a word of its own; `--` replaces the whole command"
        raise SpecError(f"the command starts with {first!r}, which is no program", hint, path=("command",))
    _refuse_launcher(job, procs, command if isinstance(command, str) else shlex.join(command))
    if isinstance(command, list):
        return f"{_PYTHON} " * command[0].endswith(".py") + shlex.join(command)
    if re.match(r"""\s*(?:[^\s=;&|"']+\.py|"[^"]+\.py"|'[^']+\.py')(?:\s|$)""", command):
        command = f"{_PYTHON} {command.lstrip()}"
    return f"sh -c {shlex.quote(command)}"


def masks_failure(command: str) -> str | None:
    """The remedy, where the shell would report success although the program in `command` failed."""
    text = _unquoted(command).replace("\\\n", " ").strip().rstrip(";")
    found = _PROGRAM.search(text)
    if not found or re.search(r"\$\?|PIPESTATUS|\b(exec|exit|if|until|while|wait)\b", command):
        return None
    rest = text[found.end() :]
    if re.match(r"[^;|\n]*\|(?!\|)", rest) and "pipefail" not in command:
        return "drop the pipe, since rankup keeps the output, or run it under `bash -o pipefail -c`"
    if re.search(r"(?<![&|])[;\n]\s*[^\s#]", rest) and not re.search(r"\b(set|sh) +-\w*e", command):
        return "join the steps with `&&`, or start with `set -e`"
    return None


def _unquoted(text: str) -> str:
    """Quoted text is an argument, unless a shell is told to run it."""
    return re.sub(r"""(sh +-\w*c +['"])|'[^']*'|"[^"]*\"""", lambda part: part[1] or "''", text)


def _refuse_launcher(job: Job, procs: int, text: str) -> None:
    found = _LAUNCHER.search(_unquoted(text))
    if not found or job.launcher.type == "none":
        return
    if job.launcher.type == "mpirun" and procs == 1 and not found[1].startswith(("mpi", "horovod")):
        return  # one slot per node, for the user's own per-node launcher
    raise SpecError(
        f"the command starts {found[1]} itself, so every rank would start a launcher",
        "give only what one rank runs, such as `python train.py`, or set `launcher: none` to run it once per node",
        path=("command",),
    )
