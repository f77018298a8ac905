"""Group the ranks' stacks, and name the one that the others wait for."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

from rankup.base.formats.terminal import safe
from rankup.base.secrets import mask
from rankup.tools.diagnose.model import StackGroup, name_ranks

_FRAME = re.compile(r'^[ \t]*File "(.*)", line (\d+|\?+) in (.*)$', re.MULTILINE)
_THREAD = re.compile(r"^(?:Current thread|Thread|Stack) .*most recent call first\):$", re.MULTILINE)
_LIBRARY = re.compile(r"-packages/|/lib/python\d|^<frozen")

# The innermost frame that one of these matches says what a rank is doing: pattern, words, whether it waits on peers.
_PLACES = [
    (re.compile(pattern), words, waits)
    for pattern, words, waits in (
        (r"utils/data/", "the data loader", False),
        (r"torch/serialization\.py.* in _?(legacy_)?save|safetensors.* in save", "torch.save", False),
        (r"torch/serialization\.py", "torch.load", False),
        (r"torch/_(dynamo|inductor)/.*compile|triton/compiler|cpp_extension\.py", "the compiler", False),
        (r"distributed/rendezvous\.py|distributed_c10d\.py.* in _new_process_group", "init_process_group", True),
        (r"(distributed_c10d|_functional_collectives|horovod/.*mpi_ops|deepspeed/comm/\w+)\.py.* in (\w+)", "", True),
        (r"torch/autograd/.* in (_engine_run_)?backward", "backward", True),
        (r"torch/cuda/.* in synchronize", "cuda.synchronize", True),
        (
            r"torch/nn/parallel/distributed\.py.* in _|torch/distributed/(fsdp|utils)",
            "gradient or parameter exchange",
            True,
        ),
    )
]
_REACH = 8  # a place further out than this many frames is only where the program's own code was called from


@dataclass(frozen=True)
class Standstill:
    """What the stacks show. `cause` is set only if they single out ranks that the rest are waiting for."""

    groups: tuple[StackGroup, ...]
    summary: str
    cause: str | None = None
    odd: tuple[int, ...] = ()


def main_thread(dump: str) -> tuple[str, ...]:
    """The frames of the main thread, which `faulthandler` writes last, innermost first."""
    frames = _FRAME.findall(_THREAD.split(dump)[-1])
    return tuple(mask(safe(f"{file}:{line} in {function}")) for file, line, function in frames)


def _place(frames: tuple[str, ...]) -> tuple[str, bool | None]:
    """What a rank is doing, and whether that is waiting on its peers; None where a C call hides which."""
    for frame in frames[:_REACH]:
        for pattern, words, waits in _PLACES:
            if (found := pattern.search(frame)) and (not waits or _LIBRARY.search(frames[0])):
                return words or found[2], waits
    own = next((frame for frame in frames if not _LIBRARY.search(frame)), frames[0] if frames else "")
    return own.rpartition("/")[2].replace(" in ", ", in ") or "native code", None


def read(dumps: dict[int, str], expected: int | None = None) -> Standstill:
    """Compare one sample of the ranks' stacks. `expected` is the number of ranks that the run has."""
    by_frames: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for rank, dump in sorted(dumps.items()):
        by_frames[main_thread(dump)].append(rank)
    ordered = sorted(by_frames.items(), key=lambda item: (-len(item[1]), _place(item[0])[1] is not True))
    groups = tuple(StackGroup(tuple(ranks), _place(frames)[0], frames[:12]) for frames, ranks in ordered)
    waits = [_place(frames)[1] for frames, _ in ordered]
    absent = tuple(sorted(set(range(expected or 0)) - set(dumps)))
    cause, odd = _odd_ones(groups, waits, absent)
    parts = [
        _words(group, bool(wait) or (bool(odd) and group.ranks[0] not in odd))
        for group, wait in zip(groups, waits, strict=True)
    ]
    shown = parts if len(parts) <= 4 else [*parts[:2], f"{len(parts) - 3} more groups stand elsewhere", parts[-1]]
    if absent:
        shown.append(f"{name_ranks(absent)} gave no stack, having ended, frozen or not begun")
    text = "; ".join(shown)
    return Standstill(groups, text[:1].upper() + text[1:] + ".", cause, odd)


def _odd_ones(
    groups: tuple[StackGroup, ...], waits: list[bool | None], absent: tuple[int, ...]
) -> tuple[str | None, tuple[int, ...]]:
    waiting = {rank for group, wait in zip(groups, waits, strict=True) if wait for rank in group.ranks}
    others = tuple(sorted(rank for group in groups for rank in group.ranks if rank not in waiting))
    if waiting and not others and absent:
        return "slow-rank-timeout", absent
    majority = len(groups) > 1 and len(groups[0].ranks) > sum(len(group.ranks) for group in groups[1:])
    minority = tuple(sorted(rank for group in groups[1:] for rank in group.ranks))
    if waiting and not others:
        # Stages of a pipeline wait in sends and receives at different places, and that is no mismatch.
        if len(groups) != 2 or any(re.search("send|recv", group.doing) for group in groups):
            return None, ()
        return "collective-mismatch", minority if majority else ()
    if majority and waits[0] is None:
        # Under NCCL and MPI a waiting rank stands at a line of the program, so numbers must decide.
        return ("collective-mismatch" if all(waits[1:]) else "slow-rank-timeout"), minority
    if waiting:
        return "slow-rank-timeout", others
    known = tuple(rank for group, wait in zip(groups, waits, strict=True) if wait is False for rank in group.ranks)
    if known and waits[0] is None:
        return "slow-rank-timeout", known
    return None, ()


def _words(group: StackGroup, waiting: bool) -> str:
    where = "at" if ":" in group.doing else "in"
    if len(group.ranks) == 1:
        return f"rank {group.ranks[0]} {'waits' if waiting else 'is'} {where} {group.doing}"
    return f"{len(group.ranks)} ranks {'wait' if waiting else 'are'} {where} {group.doing}"


def lasting(samples: list[dict[int, str]], expected: int | None) -> tuple[Standstill, bool]:
    """The last sample's reading, and whether the ranks stood still throughout.

    The odd ones may move, as in a loop of their own, unless they are importing: that is only a late start.
    """
    last = read(samples[-1], expected)
    still = all(
        main_thread(sample.get(rank, "")) == main_thread(dump)
        for sample in samples[:-1]
        for rank, dump in samples[-1].items()
        if rank not in last.odd or "<frozen importlib" in dump
    )
    return last, still and all(read(sample, expected).odd == last.odd for sample in samples[:-1])
