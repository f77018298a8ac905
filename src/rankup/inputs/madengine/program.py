"""What each node runs, keeping madengine's contract with model scripts.

A shell script runs once per node and starts its ranks with `$MAD_MULTI_NODE_RUNNER`. Anything else is one
rank's command. What `perf.csv` needs is printed into the log, so that it needs no claim and survives failure.
"""

from __future__ import annotations

import json
import os
import posixpath
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rankup.base import shell
from rankup.inputs.madengine import tables
from rankup.inputs.madengine.keys import ConfigDraft, Section
from rankup.inputs.madengine.marks import MODEL_LINE, ROW_LINE
from rankup.inputs.madengine.shape import Shape
from rankup.inputs.madengine.source import Value

_RUNNER = (
    'export MAD_MULTI_NODE_RUNNER="torchrun --nnodes=$NNODES --nproc_per_node=$NPROC_PER_NODE'
    ' --node_rank=$NODE_RANK --master_addr=$MASTER_ADDR --master_port=$MASTER_PORT"'
)
_RUNNER_WORD = re.compile(r"\$\{?MAD_MULTI_NODE_RUNNER\}?")
_ARCHITECTURE = "$(rocminfo 2>/dev/null | grep -o 'gfx[0-9a-f]*' | head -n 1)"
_SECRET_LOOKING = re.compile(r"token|secret|passw|key|://[^/\s]*@", re.IGNORECASE)


@dataclass(frozen=True)
class Program:
    """The words of a command, then a model's `args`, which are shell."""

    words: list[str]
    args: str = ""
    code: Path | None = None
    within: str = "."  # the code's path in madengine's workspace
    source: Value | None = None

    @property
    def per_node(self) -> bool:
        """Whether it starts its own ranks."""
        scripts = self.words[:2] if shell.program_name(self.words[0]) in shell.SHELLS else self.words[:1]
        return scripts[-1].endswith(".sh") or any("MAD_MULTI_NODE_RUNNER" in word for word in self.words)


def from_model(model: Section, folder: Path) -> Program | None:
    """The model's script, run in its own folder, which is shipped."""
    script, args = model.text("scripts"), model.text("args")
    if script is None:
        model.draft.say(model.value, "this model has no script", 'give it "scripts", or a command after --', "error")
        return None
    path = script.text if not (folder / script.text).is_dir() else posixpath.join(script.text, "run.sh")
    if not (folder / path).is_file():
        hint = f"its path is relative to {os.path.abspath(folder)}"
        model.draft.say(script, f"the script {path} does not exist", hint, "error")
    within = posixpath.dirname(posixpath.normpath(path)) or "."
    if args:
        model.draft.say(args, "the model's args are passed to its script; madengine's training launchers drop them")
    if args and f"{within}/" in args.text and within != ".":
        model.draft.say(args, f"the script starts in {within}", f"drop {within}/ from the paths in its args", "warning")
    return Program([posixpath.basename(path)], args.text if args else "", (folder / within).resolve(), within, script)


def from_command(command: Sequence[str]) -> Program:
    """A command given by hand. If its script is a file below the current folder, that folder is shipped."""
    script = shell.script_among(shell.first_words(command))
    is_local = script is not None and not script.startswith(("/", "..")) and os.path.isfile(script)
    return Program(list(command), code=Path.cwd() if is_local else None)


def read_program(top: Section, model: Section, program: Program | None, shape: Shape, about: dict[str, str]) -> None:
    """Write `command`, `setup`, `code` and the launcher. `about` holds the model's columns of `perf.csv`."""
    draft = top.draft
    before, after = (_hooks(top, key, program.within if program else ".") for key in ("pre_scripts", "post_scripts"))
    per_node = shape.launcher == "primus" or bool(program and program.per_node)
    draft.put(("launcher", "type"), "none" if per_node else tables.LAUNCHERS[shape.launcher])
    about = about | {"launcher": shape.launcher, "args": program.args if program else ""}
    if _SECRET_LOOKING.search(about["args"]):
        about["args"] = "(withheld)"
    draft.put(("setup",), "\n".join([*_node_variables(shape, draft), _announce(about), *before]) + "\n")
    if program is None:
        return
    if program.code:
        draft.put(("code",), str(program.code), program.source)
        _guard_credentials(draft, program.code, program.source)
    if table := model.text("multiple_results"):
        draft.default_env(MAD_OUTPUT_CSV=table.text)
        after.append(_PRINT_TABLE)
    if "results" in draft.fields and (per_node or program.source):
        after.append(_COPY_ARTEFACTS)
    draft.put(("command",), _command(program, per_node, after), program.source)


_PRINT_TABLE = f"""\
found=$(find . -maxdepth 4 -name "$MAD_OUTPUT_CSV" | head -n 1)
for table in "$MAD_OUTPUT_CSV" "../$MAD_OUTPUT_CSV" "$found" perf_*.csv; do
  [ -f "$table" ] && awk '{{print "{ROW_LINE}" $0}}' < "$table" && break
done"""
_COPY_ARTEFACTS = f"""\
kept=/results/node-$NODE_RANK
for file in {tables.ARTEFACTS} "${{MAD_OUTPUT_CSV:-}}"; do
  [ -e "$file" ] && [ -d /results ] && mkdir -p "$kept" && cp -R "./$file" "$kept/"
done"""


def _command(program: Program, per_node: bool, after: list[str]) -> str | list[str]:
    words = list(program.words)
    start = [_RUNNER] if per_node else []
    if not (per_node or after or program.args):
        return words
    if words[0].endswith(".sh"):
        words.insert(0, "bash")
    elif len(words) == 1 and "MAD_MULTI_NODE_RUNNER" in words[0]:
        words = ["sh", "-c", *words]
    if len(words) > 1 and words[0] in shell.SHELLS and words[1].endswith(".sh") and "/" in words[1]:
        folder, words[1] = posixpath.split(words[1])
        start.append(f"cd {shlex.quote(folder)} || exit")
    line = " ".join(word if _RUNNER_WORD.fullmatch(word) else shlex.quote(word) for word in words)
    if words[0].endswith(".py"):
        line = f'"$(command -v python || echo python3)" {line}'
    line = f"{line} {program.args}".strip()
    if not after:
        return "\n".join([*start, f"exec {line}"])
    # The trap keeps this shell waiting while the script checkpoints on SIGTERM.
    first_rank_only = [] if per_node else ['[ "${LOCAL_RANK:-0}" = 0 ] || exit $status']
    return "\n".join([*start, "trap : TERM", line, "status=$?", *first_rank_only, *after, "exit $status"])


def _node_variables(shape: Shape, draft: ConfigDraft) -> list[str]:
    lines = [
        "export POD_INDEX=$NODE_RANK JOB_COMPLETION_INDEX=$NODE_RANK",
        'export MAD_RUNTIME_NGPUS=$NPROC_PER_NODE MAD_SYSTEM_NGPUS=$GPUS_PER_NODE MAD_CODE_DIR="$PWD"',
    ]
    for name in tables.QUIET_PRESETS:
        if name in draft.fields["env"] and ("env", name) not in draft.positions:
            lines.append(f'export {name}="${{{name}-{draft.fields["env"].pop(name)}}}"')
    if shape.vendor == "AMD" and "MAD_SYSTEM_GPU_ARCHITECTURE" not in draft.fields["env"]:
        lines.append(f'export MAD_SYSTEM_GPU_ARCHITECTURE="{_ARCHITECTURE}"')
    return lines


def _announce(about: dict[str, str]) -> str:
    text = MODEL_LINE + json.dumps({key: value for key, value in about.items() if value})
    return f"[ \"$NODE_RANK\" != 0 ] || printf '%s\\n' {shlex.quote(text)}"


def _hooks(top: Section, key: str, within: str) -> list[str]:
    """Shell for the user's pre- or post-scripts. As under madengine, one that fails only warns."""
    lines = []
    for item in top.items(key):
        entry = top.within(item)
        path = item if item.kind == "string" else entry.text("path")
        args = entry.text("args")
        if path is None:
            top.draft.say(item, f"{item.name} names no script", 'write {"path": "scripts/x/prepare.sh"}', "error")
            continue
        inside = path.text if path.text.startswith("/") else os.path.relpath(path.text or ".", within)
        if inside.startswith("..") or path.text.startswith("scripts/common/"):
            message = f"{item.name} is ignored: {path.text} is not in the model's folder, which alone is shipped"
            top.draft.say(path, message, severity="warning")
            continue
        base = "" if inside.startswith("/") else '"$MAD_CODE_DIR"/'
        failed = shlex.quote(f"warning: {path.text} failed")
        lines.append(f"bash {base}{shlex.quote(inside)} {args.text if args else ''} || echo {failed} >&2")
    return lines


def _guard_credentials(draft: ConfigDraft, code: Path, source: Value | None) -> None:
    rules = code / ".gitignore"
    if (code / "credential.json").exists() and not (rules.is_file() and b"credential.json" in rules.read_bytes()):
        message = f"{code} holds credential.json, which would be shipped with the script"
        draft.say(
            source,
            message,
            f"add credential.json to {rules}, or move the script to a folder of its own",
            "error",
        )


def launcher_variables(distributed: Section, shape: Shape) -> None:
    """What madengine tells each framework's scripts. Here a value in `env_vars` wins."""
    draft, several = distributed.draft, shape.nodes > 1
    if shape.launcher == "megatron":
        draft.default_env(
            TENSOR_MODEL_PARALLEL_SIZE=shape.procs if several else min(shape.procs, 8),
            PIPELINE_MODEL_PARALLEL_SIZE=shape.nodes,
            CONTEXT_PARALLEL_SIZE=1,
        )
    elif shape.launcher == "torchtitan":
        draft.default_env(
            TORCHTITAN_TENSOR_PARALLEL_SIZE=shape.procs,
            TORCHTITAN_PIPELINE_PARALLEL_SIZE=shape.nodes,
            TORCHTITAN_FSDP_ENABLED=int(several),
            TORCHTITAN_CONTEXT_PARALLEL_SIZE=1,
        )
    if shape.launcher != "primus":
        distributed.ignore({"primus": "the launcher is not primus"})
        return
    primus = distributed.section("primus")
    for key, name in (
        ("config_path", "PRIMUS_CONFIG_PATH"),
        ("cli_extra", "PRIMUS_CLI_EXTRA"),
        ("backend", "BACKEND"),
    ):
        if value := primus.text(key):
            draft.default_env(**{name: value.text})
    draft.default_env(PRIMUS_ROOT="/workspace/Primus")
    message = "Primus must be in the image at PRIMUS_ROOT; its config and backend are only those that you name"
    draft.say(primus.value, message, severity="warning")
