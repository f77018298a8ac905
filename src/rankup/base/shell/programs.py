"""Which program a command really starts, behind wrappers such as `timeout 2h` or `conda run -n train`.

Each wrapper's options are listed, because only they tell a value from the program: in
`conda run -n deepspeed python train.py`, `deepspeed` is an environment's name.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

SHELLS = frozenset({"sh", "bash", "dash", "ash", "zsh", "ksh"})
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


@dataclass(frozen=True)
class Wrapper:
    """How to get from a wrapper's name to the program that it starts. Options are parted by spaces."""

    valued: str = ""  # the options that take the next word as their value
    switches: str | None = None  # in place of `valued`, where all options but these take a value
    verbs: str = ""  # one of these must come first, as `run` does in `uv run`
    operands: int = 0  # plain words before the program, such as the duration of `timeout`
    queries: str = ""  # with one of these options it starts nothing
    scripted: str = ""  # the options whose value is a whole command line

    def takes_value(self, option: str) -> bool:
        if "=" in option:
            return False
        if self.switches is not None:
            has_value_attached = not option.startswith("--") and len(option) > 2
            return option not in self.switches.split() and not has_value_attached
        valued = self.valued.split()
        if option.startswith("--"):
            return option in valued
        # In `-Eu` the value is the next word; in `-n5` it is attached.
        first_valued = next((at for at, letter in enumerate(option) if f"-{letter}" in valued), None)
        return first_valued == len(option) - 1


_CONDA = Wrapper("-n --name -p --prefix --cwd -r --root-prefix -a --attach -e --env", verbs="run")
_CONTAINER = Wrapper("-B --bind --env --env-file -H --home --pwd -W --workdir -o --overlay", verbs="exec", operands=1)
_ROCPROF = Wrapper("-i --input -o --output-file -d --output-directory -f --output-format -m -t --timestamp --basenames")
WRAPPERS = {
    # The shell's own.
    "builtin": Wrapper(),
    "command": Wrapper(queries="-v -V"),
    "eval": Wrapper(),
    "exec": Wrapper("-a"),
    "function": Wrapper(operands=2),  # `function NAME {` stands before the first command of its body
    "time": Wrapper("-f --format -o --output"),
    # Limits, priority and placement.
    "cgexec": Wrapper("-g"),
    "chrt": Wrapper("-T --sched-runtime -P --sched-period -D --sched-deadline", operands=1, queries="-p --pid"),
    "flock": Wrapper("-w --wait --timeout -E --conflict-exit-code", operands=1, scripted="-c --command"),
    "ionice": Wrapper("-c --class -n --classdata", queries="-p --pid"),
    "nice": Wrapper("-n --adjustment"),
    "numactl": Wrapper("-i --interleave -m --membind -N --cpunodebind -C --physcpubind -p --preferred -P"),
    "prlimit": Wrapper(),
    "taskset": Wrapper(operands=1, queries="-p --pid"),
    "timeout": Wrapper("-s --signal -k --kill-after", operands=1),
    # Signals, sessions and buffers.
    "catchsegv": Wrapper(),
    "dumb-init": Wrapper("-r --rewrite"),
    "nohup": Wrapper(),
    "script": Wrapper(scripted="-c -qc -qec --command"),
    "setsid": Wrapper(),
    "stdbuf": Wrapper("-i --input -o --output -e --error"),
    "tini": Wrapper("-p -e"),
    "unbuffer": Wrapper(),
    "xargs": Wrapper("-a -d -E -I -L -n -P -s"),
    "xvfb-run": Wrapper("-e -f -n -p -s -w --server-args"),
    # Users.
    "chroot": Wrapper("--userspec --groups", operands=1),
    "doas": Wrapper("-u -C"),
    "gosu": Wrapper(operands=1),
    "runuser": Wrapper("-u --user -g --group -G", scripted="-c --command"),
    "setpriv": Wrapper("--reuid --regid --groups --inh-caps"),
    "sg": Wrapper(operands=1, scripted="-c"),
    "su": Wrapper("-s --shell -g --group -G", operands=1, scripted="-c --command"),
    "su-exec": Wrapper(operands=1),
    "sudo": Wrapper("-u --user -g --group -C -D --chdir -p -R -T", queries="-l --list"),
    # Environments.
    "apptainer": _CONTAINER,
    "conda": _CONDA,
    "env": Wrapper("-u --unset -C --chdir -a --argv0", scripted="-S --split-string"),
    "hatch": Wrapper("-e --env", verbs="run"),
    "mamba": _CONDA,
    "micromamba": _CONDA,
    "pdm": Wrapper("-p --project --venv", verbs="run"),
    "pipenv": Wrapper(verbs="run"),
    "pixi": Wrapper("-e --environment --manifest-path", verbs="run"),
    "poetry": Wrapper("-C --directory -P --project", verbs="run"),
    "singularity": _CONTAINER,
    "uv": Wrapper(
        "-w --with --with-editable --with-requirements --extra --no-extra --group --no-group --only-group --package "
        "-p --python --project --directory --env-file --index --index-url --extra-index-url --cache-dir --config-file",
        verbs="run",
    ),
    "uvx": Wrapper("--from -w --with -p --python"),
    # Profilers and debuggers.
    "compute-sanitizer": Wrapper(switches=""),
    "gdb": Wrapper(switches="--args --batch --quiet -q"),
    "ltrace": Wrapper("-e -o -s -u"),
    "ncu": Wrapper(switches="-f --force-overwrite --nvtx --csv"),
    "nsys": Wrapper(switches="", verbs="profile launch"),
    "perf": Wrapper("-e --event -o --output -F --freq -C --cpu -r --repeat --call-graph", verbs="record stat trace"),
    "py-spy": Wrapper("-o --output -f --format -r --rate -d --duration", verbs="record top"),
    "rocprof": _ROCPROF,
    "rocprofv2": _ROCPROF,
    "rocprofv3": _ROCPROF,
    "strace": Wrapper("-e -o -s -u -E -P"),
    "valgrind": Wrapper(),
}


def program_name(word: str) -> str:
    """A program's name without its folder."""
    return word.rpartition("/")[2]


def is_python(word: str) -> bool:
    return re.fullmatch(r"python[\d.]*", program_name(word)) is not None


def is_entrypoint(name: str) -> bool:
    """An image's entrypoint script, which by convention ends by running its arguments."""
    return "entrypoint" in name and not name.endswith(".py")


def script_among(words: Sequence[str]) -> str | None:
    """The Python or shell script among these words."""
    return next((word for word in words if word.endswith((".py", ".sh"))), None)


@dataclass(frozen=True)
class Started:
    """The word that a command's wrappers lead to. With `is_script` it is a command line, not a program."""

    index: int
    is_script: bool = False


def behind_wrappers(words: Sequence[str]) -> Started | None:
    """What the command starts in the end; None if its wrappers start nothing."""
    index = 0
    while index < len(words):
        name = program_name(words[index])
        if ASSIGNMENT.match(words[index]) or is_entrypoint(name) or name == "--":
            index += 1
        elif name in WRAPPERS:
            started = _behind(WRAPPERS[name], words, index + 1)
            if started is None or started.is_script:
                return started
            index = started.index
        else:
            is_quoted_line = index > 0 and words[index - 1] == "eval" and " " in words[index]
            return Started(index, is_script=is_quoted_line)
    return None


def _behind(wrapper: Wrapper, words: Sequence[str], index: int) -> Started | None:
    """Pass over one wrapper's verb, options and operands, which start at `index`."""
    verbs, operands = wrapper.verbs.split(), wrapper.operands
    while index < len(words):
        word = words[index]
        if word in wrapper.queries.split():
            return None
        if word in wrapper.scripted.split() and index + 1 < len(words):
            return Started(index + 1, is_script=True)
        if word in ("-", "--"):
            index += 1
        elif word.startswith("-"):
            index += 2 if wrapper.takes_value(word) else 1
        elif verbs:
            if word not in verbs:
                return None  # as in `uv pip install deepspeed`
            verbs, index = [], index + 1
        elif operands:
            operands, index = operands - 1, index + 1
        else:
            return Started(index)
    return None
