"""Find the launchers that a command starts: torchrun, mpirun, deepspeed, horovodrun and accelerate."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rankup.base.shell import parser, tokens
from rankup.base.shell.parser import Command, PlainWord
from rankup.base.shell.programs import behind_wrappers, is_python, program_name

_PROGRAMS = {
    "torchrun": "torchrun",
    "deepspeed": "deepspeed",
    "horovodrun": "horovodrun",
    "accelerate": "accelerate",
    "accelerate-launch": "accelerate",
    "mpirun": "mpirun",
    "mpirun.openmpi": "mpirun",
    "mpiexec": "mpirun",
    "mpiexec.hydra": "mpirun",
    "mpiexec.openmpi": "mpirun",
    "orterun": "mpirun",
}
_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "torchelastic.distributed.launch": "torchrun",
    "deepspeed.launcher.runner": "deepspeed",
    "accelerate.commands.launch": "accelerate",
}
_QUESTIONS = frozenset({"--version", "-V", "--help", "-h"})
_LAUNCHER_FLAG = re.compile(
    r"--(?:nproc|nnodes|standalone|rdzv|node[-_]rank|master[-_]|num[-_](?:gpus|nodes|processes|machines)|hostfile"
    r"|allow-run-as-root|config_file|multi_gpu)|--?np?$"
)
# These only print, search for or install what their arguments name.
_RUN_NO_ARGUMENT = frozenset(
    {"echo", "printf", "logger", "grep", "pgrep", "pkill", "killall", "pip", "pip3", "for", ":"}
)
_LOOKED_UP = re.compile(r"(?:\$\(|`)(?:which|command -v) ([\w.-]+)[)`]")


class Launcher(NamedTuple):
    """A launcher among a command's words."""

    family: str  # torchrun, mpirun, deepspeed, horovodrun or accelerate
    name: str  # as written, such as mpiexec or torch.distributed.run
    word: int  # the index of the word that names it
    arguments: int  # the index of its first argument


def launcher_at(words: Sequence[str]) -> Launcher | None:
    """The launcher that this one command starts, directly or behind wrappers."""
    started = behind_wrappers(words)
    if started is None or started.is_script:
        return None
    if is_python(words[started.index]):
        found = _run_by_python(words, started.index + 1)
    else:
        found = _program(words, started.index)
    if found is None or _QUESTIONS.issuperset(words[found.arguments :]):
        return None  # `mpirun --version` starts no ranks, and nor does a launcher without arguments
    return found


def launchers_in(command: str | Sequence[str]) -> Iterator[Launcher]:
    """Every launcher in shell text or an argument list, including those in nested shells and substitutions."""
    if isinstance(command, str):
        return _launchers(parser.parse(PlainWord(command)), depth=0)
    return _launchers(parser.commands([PlainWord(word) for word in command]), depth=0)


def _launchers(commands: list[Command[PlainWord]], depth: int) -> Iterator[Launcher]:
    for command in commands:
        words = [word.text for word in command.words]
        if found := launcher_at(words) or _behind_an_unknown_wrapper(words):
            yield found
        if depth < parser.MAX_NESTING:
            for script in _scripts_within(command):
                yield from _launchers(parser.parse(PlainWord(script)), depth + 1)


def _behind_an_unknown_wrapper(words: Sequence[str]) -> Launcher | None:
    """No list holds every wrapper, so look among any program's arguments for what can only be a launch."""
    started = behind_wrappers(words)
    if started is None or program_name(words[started.index]) in _RUN_NO_ARGUMENT:
        return None
    for index in range(max(started.index, 1), len(words) - 1):
        previous = words[index - 1]
        if previous.endswith(".py"):
            return None  # the rest are a script's own arguments
        if previous == "-m" and (module := _module(words[index], index)):
            return module
        may_be_a_value = previous.startswith("--") and previous != "--" and "=" not in previous
        found = None if may_be_a_value else _program(words, index)
        if found and _has_launch_arguments(found, words):
            return found
    return None


def _has_launch_arguments(launcher: Launcher, words: Sequence[str]) -> bool:
    first = words[launcher.arguments] if launcher.arguments < len(words) else ""
    # `deepspeed` also names a folder, as in `cp -r deepspeed train.py /work`.
    may_be_a_folder = launcher.name == "deepspeed" and words[launcher.word - 1] != "--"
    return _LAUNCHER_FLAG.match(first) is not None or (first.endswith(".py") and not may_be_a_folder)


def _scripts_within(command: Command[PlainWord]) -> list[str]:
    """The script that a command's wrappers lead to, or else those of its substitutions."""
    if started := behind_wrappers([word.text for word in command.words]):
        rest = command.words[started.index :]
        if script := rest[0] if started.is_script else parser.script_word(rest):
            return [script.text]
    return [script for word in command.assignments + command.words for script in tokens.substitutions(word.raw)]


def _program(words: Sequence[str], index: int) -> Launcher | None:
    looked_up = _LOOKED_UP.fullmatch(words[index])
    name = looked_up[1] if looked_up else program_name(words[index])
    if name not in _PROGRAMS:
        return None
    if name != "accelerate":
        return Launcher(_PROGRAMS[name], name, index, index + 1)
    if list(words[index + 1 : index + 2]) == ["launch"]:
        return Launcher("accelerate", "accelerate launch", index, index + 2)
    return None


def _run_by_python(words: Sequence[str], index: int) -> Launcher | None:
    """The module or script after Python's own options, which start at `index`, if it is a launcher."""
    while index + 1 < len(words):
        word = words[index]
        if not word.startswith("-"):
            return _program(words, index)
        if re.fullmatch(r"-[A-Za-z]*m", word):
            return _module(words[index + 1], index + 1)
        if word.startswith("-m"):
            return _module(word[2:], index)
        if word in ("-c", "-"):
            return None
        index += 2 if word in ("-W", "-X") else 1
    return None


def _module(name: str, index: int) -> Launcher | None:
    return Launcher(_MODULES[name], name, index, index + 1) if name in _MODULES else None
