"""The node script: POSIX shell that runs in every pod, and in every node of a local run.

Called with no argument it hands over to the supervisor, which calls it back for each step: `prepare` once, then
`launch` for each attempt; the launcher calls `rank`. With no supervisor it takes those steps itself. Counts and
addresses come from variables, so the script is the same at any size.
"""

from __future__ import annotations

import json
import re
import shlex
from dataclasses import dataclass
from importlib import resources
from typing import Any

from rankup.plan.environment import Environment
from rankup.plan.model import CODE_DIR, FILES_DIR, SCRATCH_DIR, Launch
from rankup.spec.model import Job

_NEW_ENOUGH = "import json, sys; sys.exit(sys.version_info < (3, 8))"  # python3-minimal has no json
_BARE = "no supervisor on this node (%s): no rank prefixes, gang stop, retries, timeouts or stacks"


@dataclass(frozen=True)
class NodeScript:
    """The parts of the script."""

    job: Job
    launch: Launch
    command: str  # shell words
    environment: Environment
    fabric_script: tuple[str, ...]
    kept: tuple[str, ...]  # variables that win over the fabric's script
    rank_script: tuple[str, ...]  # it may rewrite "$@"
    programs: tuple[str, ...]
    ssh_port: int | None
    config: dict[str, Any]  # the supervisor's

    def files(self) -> dict[str, str]:
        """What is mounted at FILES_DIR."""
        lines = [*self._header(), *self._prepare(), *self._launch(), *self._rank(), *self._main()]
        files = {"node.sh": "\n".join(lines) + "\n"}
        if self.job.setup:
            files["setup.sh"] = self.job.setup.rstrip("\n") + "\n"
        for name in ["mpi.sh"] * self.launch.mpi + ["supervisor.py"] * self.job.supervise:
            files[name] = resources.files("rankup.agent").joinpath(name).read_text(encoding="utf-8")
        return files

    def _header(self) -> list[str]:
        lines = [
            f'export RANKUP_FILES="${{RANKUP_FILES:-{FILES_DIR}}}" RANKUP_DIR="${{RANKUP_DIR:-{SCRATCH_DIR}}}"',
            'export NODE_RANK="${NODE_RANK:-${JOB_COMPLETION_INDEX:-${PET_NODE_RANK:-${RANKUP_POD##*-}}}}"',
            'restore() { for f in env attempt; do [ ! -e "$RANKUP_DIR/$f" ] || . "$RANKUP_DIR/$f"; done; }',
            'enter() { restore; cd "${RANKUP_WORKDIR:-.}"; exec "$@"; }',
        ]
        if self.job.setup or self.fabric_script:  # people and vendors write `source`; -p skips BASH_ENV
            lines.insert(0, '[ -n "$BASH" ] || ! command -v bash >/dev/null || exec bash -p "$0" "$@"')
        if self.launch.mpi:
            lines.append(f'ssh_port={self.ssh_port}; . "$RANKUP_FILES/mpi.sh"')
        return lines

    def _prepare(self) -> list[str]:
        steps = []
        if self.job.code:
            steps.append(f'mkdir -p "$RANKUP_DIR/code"; cd "$RANKUP_DIR/code"; cat {CODE_DIR}/code.tgz* | tar -xzof -')
        if self.job.workdir:
            said = shlex.quote(f"rankup: the workdir {self.job.workdir} does not exist: correct `workdir`")
            steps.append(f"cd {shlex.quote(self.job.workdir)} 2>/dev/null || {{ echo {said}; exit 1; }}")
        if self.fabric_script:
            kept = " ".join(f'rankup_{name}="${name}"' for name in self.kept)
            restored = " ".join(f'{name}="$rankup_{name}"' for name in self.kept)
            steps += _on_nodes([*[kept] * bool(kept), *self.fabric_script, *[f"export {restored}"] * bool(kept)])
        steps += [f"export {name}={words}" for name, words in self.environment.node.items()]
        if self.job.setup:
            source = '. "$RANKUP_FILES/setup.sh"; set +u'
            found = f"command -v {shlex.quote(self.programs[0])} >/dev/null" if self.launch.mpi else ""
            steps.append(f'if [ "$RANKUP_ROLE" != launcher ] || ! {found}; then {source}; fi' if found else source)
        for program in self.programs:
            said = shlex.quote(f"rankup: {program} is not on PATH: install it in the image, or set `launcher.path`")
            steps.append(f"command -v {shlex.quote(program)} >/dev/null || {{ echo {said}; exit 127; }}")
        steps += ["serve"] * self.launch.mpi
        # Outside POSIX mode bash would write `declare`, which makes the variables local to `restore`.
        steps.append('export RANKUP_WORKDIR="$PWD"; (umask 077; POSIXLY_CORRECT=1; export -p >"$RANKUP_DIR/env")')
        return _function("prepare", steps)

    def _launch(self) -> list[str]:
        start = 'set -- sh "$RANKUP_FILES/node.sh" rank'
        lines = _function(
            "launch",
            [f'restore; cd "$RANKUP_WORKDIR"; {start}', *["choose_hosts"] * self.launch.mpi, self.launch.command],
        )
        return lines + (_function("node", [start, self.launch.per_node]) if self.launch.per_node else [])

    def _rank(self) -> list[str]:
        steps = ['cd "$RANKUP_WORKDIR"'] * self.launch.mpi + list(self.launch.rank_env)
        steps += [f"export {name}={words}" for name, words in self.environment.rank.items()]
        shim = '${RANKUP_PYTHON:+"$RANKUP_PYTHON" -IS "$RANKUP_FILES/supervisor.py" rank} ' * self.job.supervise
        if self.rank_script:
            return _function("rank", [*steps, f"set -- {self.command}", *self.rank_script, f'exec {shim}"$@"'])
        return _function("rank", [*steps, f"exec {shim}{self.command}"])

    def _main(self) -> list[str]:
        lines = ['case "$1" in stop | stacks | alive | "") ;; *) set -e; "$@"; exit ;; esac']
        if self.job.supervise:
            config = shlex.quote(json.dumps({key: value for key, value in self.config.items() if value is not None}))
            lines += [
                f"export RANKUP_CONFIG={config}",
                f'for py in python3 python; do $py -ISc "{_NEW_ENOUGH}" 2>/dev/null &&',
                '  exec $py -IS "$RANKUP_FILES/supervisor.py" "$@"; done',
            ]
        reason = "the image has no Python 3.8 or later" if self.job.supervise else "supervise is false"
        event = json.dumps({"message": _BARE % reason, "event": "bare"})
        wait = f"run_bare {self.config['start_timeout']:d}" if self.launch.mpi else "launch"
        return [
            *lines,
            '[ -z "$1" ] || { [ "$1" = alive ]; exit; }',
            f"echo '[rankup] {event}'",
            'set -e; echo "export RANKUP_ATTEMPT=${RANKUP_FIRST_ATTEMPT:-0}" >"$RANKUP_DIR/attempt"; prepare; ' + wait,
        ]


def _function(name: str, steps: list[str]) -> list[str]:
    if len(steps) == 1:
        return [f"{name}() {{ {steps[0]}; }}"]
    # Only first lines are indented: the rest may lie inside the user's quoted text.
    return [f"{name}() {{", *(f"  {step}" for step in steps), "}"]


def _on_nodes(steps: list[str]) -> list[str]:
    return ['if [ "$RANKUP_ROLE" != launcher ]; then', *(f"  {step}" for step in steps), "fi"]


def is_library_variable(name: str) -> bool:
    """Whether a vendor's script might set this variable."""
    return re.match(r"NCCL_|CUDA_|LD_", name) is not None
