"""`profile:` starts the chosen ranks under a profiler, and leaves the others at full speed."""

from __future__ import annotations

import posixpath
import shlex
from dataclasses import dataclass

from rankup.base.errors import Problem, SpecError
from rankup.base.formats.names import nearest
from rankup.spec.model import Job


@dataclass(frozen=True)
class Profiler:
    """A profiler's command line. `{out}` is a path with no suffix, unique to the rank and attempt."""

    program: str
    vendor: str
    options: str
    defaults: tuple[str, ...]  # what to record; `profile.args` replaces them
    separator: str = ""


PROFILERS = {
    # CPU sampling needs perf events, which a pod is not allowed by default.
    "nsys": Profiler(
        "nsys",
        "nvidia",
        "profile --force-overwrite=true --output={out}",
        ("--trace=cuda,nvtx", "--sample=none"),
    ),
    "rocprof": Profiler("rocprofv3", "amd", "--output-directory {out}", ("--runtime-trace",), "--"),
}


@dataclass(frozen=True)
class Profiling:
    """What `profile:` adds to a plan."""

    programs: tuple[str, ...] = ()  # what the image must hold
    script: tuple[str, ...] = ()  # shell for each rank, run once RANK is set; it rewrites "$@"
    warnings: tuple[Problem, ...] = ()


def profiling(job: Job, vendor: str, ranks: int) -> Profiling:
    """Plan the profiler of a job with `ranks` ranks in all. Under `launcher: none` each node is one."""
    if job.profile is None:
        return Profiling()
    name, chosen = job.profile.type, sorted(set(job.profile.ranks))
    if name not in PROFILERS:
        match = nearest(name, PROFILERS, cutoff=0.5)
        hint = f"did you mean `{match}`?" if match else f"use {' or '.join(PROFILERS)}"
        raise SpecError(f"unknown profiler {name!r}", hint, path=("profile",))
    if not chosen or chosen[-1] >= ranks:
        raise SpecError(
            f"there is no rank {chosen[-1]} to profile" if chosen else "`profile.ranks` names no rank",
            f"list ranks from 0 to {ranks - 1}",
            path=("profile", "ranks"),
        )
    profiler = PROFILERS[name]
    folder = shlex.quote(posixpath.join(job.results or ".", "profiles"))
    # The shell's pid keeps a restarted rank from overwriting the profile of the attempt that failed.
    options = profiler.options.format(out=f'{folder}/"rank${{RANK:-$NODE_RANK}}-$$"')
    words = (profiler.program, options, shlex.join(job.profile.args or profiler.defaults), profiler.separator)
    script = (
        f'case "${{RANK:-$NODE_RANK}}" in {"|".join(map(str, chosen))})',
        f"  mkdir -p {folder} || exit",
        f'  set -- {" ".join(filter(None, words))} "$@";;',
        "esac",
    )
    return Profiling((profiler.program,), script, tuple(_warnings(job, name, vendor)))


def _warnings(job: Job, name: str, vendor: str) -> list[Problem]:
    found = []
    if not job.results:
        message = "profiles go to ./profiles, which on a cluster is lost with the pod"
        hint = "set `results:` to a folder on a claim or bucket"
        found.append(Problem(message, hint, ("profile",), severity="warning"))
    fitting = next((other for other, profiler in PROFILERS.items() if profiler.vendor == vendor), name)
    if fitting != name:
        message = f"{name} cannot trace {vendor.upper()} GPUs"
        found.append(Problem(message, f"use `profile: {fitting}`", ("profile",), severity="warning"))
    return found
