"""A small stand-in for nccl-tests that needs only PyTorch. It runs in the user's image, on Python 3.8.

It prints nccl-tests' table with nccl-tests' formulas, so one parser and one judge serve both.
Each size is checked once for exact values, then timed in back-to-back batches; the median batch counts.
"""

from __future__ import annotations

import argparse
import datetime
import importlib
import os
import signal
import socket
import statistics
import sys
import time
from typing import Any

BATCHES = 5
BATCH_SECONDS = 0.06  # long enough to outlast a traffic shaper's burst allowance
LARGE_SECONDS = 0.5  # once one call takes this long, a larger one would teach nothing new
PERIOD = 251  # a prime, so that a block which lands in the wrong place never matches by chance
CHUNK = PERIOD << 14
SIZES = {"nccl": (1 << 20, 2 << 30), "gloo": (1 << 14, 1 << 24)}
COLUMNS = "{:>12} {:>12} {:>6} {:>6} {:>5} {:>11} {:>10} {:>10} {:>7}"


def say(text: str) -> None:
    sys.stdout.write(text + "\n")
    sys.stdout.flush()


class Benchmark:
    """One rank's part. All ranks must make the same calls, so every decision rests on `agree`."""

    def __init__(self, torch: Any, device: Any, collective: str) -> None:
        self.torch = torch
        self.dist = torch.distributed
        self.device = device
        self.collective = collective
        self.rank: int = self.dist.get_rank()
        self.ranks: int = self.dist.get_world_size()
        self.pattern = torch.arange(PERIOD, dtype=torch.float32, device=device).repeat(CHUNK // PERIOD)

    def agree(self, value: float, op: str = "MAX") -> float:
        tensor = self.torch.tensor([value], dtype=self.torch.float64, device=self.device)
        self.dist.all_reduce(tensor, op=getattr(self.dist.ReduceOp, op))
        return float(tensor.item())

    def fill(self, tensor: Any, offset: int) -> None:
        for part in tensor.split(CHUNK):
            part.copy_(self.pattern[: len(part)]).add_(offset)

    def mismatches(self, tensor: Any, offset: int, scale: int = 1) -> int:
        parts = tensor.split(CHUNK)
        return sum(int((part != self.pattern[: len(part)] * scale + offset).sum()) for part in parts)

    def prepare(self, count: int) -> tuple[Any, int]:
        """A function that runs the collective on `count` floats, and how many it got wrong the first time.

        The values are small whole numbers, whose sums are exact in any order.
        """
        dist, ranks = self.dist, self.ranks
        out = self.torch.zeros(count, dtype=self.torch.float32, device=self.device)
        blocks = list(out.chunk(ranks))
        if self.collective == "all_reduce":
            self.fill(out, self.rank % 64 + 1)
            dist.all_reduce(out)
            wrong = self.mismatches(out, sum(rank % 64 + 1 for rank in range(ranks)), scale=ranks)
            out.zero_()
            return (lambda: dist.all_reduce(out)), wrong
        if self.collective == "all_gather":
            mine = self.torch.empty_like(blocks[0])
            self.fill(mine, self.rank + 1)
            flat = getattr(dist, "all_gather_single", None) or getattr(dist, "all_gather_into_tensor", None)
            gather, into = (flat, out) if flat and out.is_cuda else (dist.all_gather, blocks)
            gather(into, mine)
            wrong = sum(self.mismatches(block, source + 1) for source, block in enumerate(blocks))
            return (lambda: gather(into, mine)), wrong
        sent = self.torch.empty_like(out)
        for target, block in enumerate(sent.chunk(ranks)):
            self.fill(block, self.rank * 1021 + target + 1)
        dist.all_to_all_single(out, sent)
        wrong = sum(self.mismatches(block, src * 1021 + self.rank + 1) for src, block in enumerate(blocks))
        return (lambda: dist.all_to_all_single(out, sent)), wrong

    def batch(self, call: Any, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if self.device.type == "cuda":
            self.torch.cuda.synchronize()
        return time.perf_counter() - start

    def measure(self, size: int) -> tuple[int, float, int]:
        """The floats moved, the seconds per call and the wrong values on all ranks."""
        count = max(1, size // 4 // self.ranks) * self.ranks
        call, wrong = self.prepare(count)
        wrong = int(self.agree(wrong, "SUM"))
        calls = 1
        while self.agree(self.batch(call, calls), "MIN") < BATCH_SECONDS:
            calls *= 2
        seconds = statistics.median(self.batch(call, calls) for _ in range(BATCHES)) / calls
        return count, self.agree(seconds), wrong

    def sweep(self, smallest: int, largest: int, stop_early: bool) -> int:
        """Print the table on rank 0, and return the number of wrong values."""
        show = say if self.rank == 0 else lambda text: None
        factor = (self.ranks - 1) / self.ranks * (2 if self.collective == "all_reduce" else 1)
        show("#" + COLUMNS.format("size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong"))
        show("#" + COLUMNS.format("(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", ""))
        sizes = [largest]
        while sizes[0] // 4 >= smallest:
            sizes.insert(0, sizes[0] // 4)
        total, figures = 0, []
        for size in sizes:
            count, seconds, wrong = self.measure(size)
            algbw = count * 4 / seconds / 1e9
            total += wrong
            figures.append(algbw * factor)
            if self.collective == "all_reduce":
                shape = (count, "float", "sum")
            else:
                shape = (count // self.ranks, "float", "none")
            cells = (f"{seconds * 1e6:.1f}", f"{algbw:.6f}", f"{algbw * factor:.6f}", wrong)
            show(" " + COLUMNS.format(count * 4, *shape, -1, *cells))
            if stop_early and seconds > LARGE_SECONDS and len(figures) > 1:
                break
        show(f"# Out of bounds values : {total} {'FAILED' if total else 'OK'}")
        show(f"# Avg bus bandwidth    : {statistics.mean(figures):.6f}")
        return total


def choose_device(torch: Any, gpus: int, local_rank: int) -> Any:
    """This rank's GPU. The CPU serves only where the pod has no GPU device at all, and the log says so."""
    if gpus and torch.cuda.is_available():
        if local_rank >= torch.cuda.device_count():
            sys.exit(f"# error: local rank {local_rank} has no GPU: PyTorch sees {torch.cuda.device_count()}")
        torch.cuda.set_device(local_rank)
        return torch.device("cuda", local_rank)
    if gpus and (os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd")):
        sys.exit(f"# error: the node has GPUs, but PyTorch {torch.__version__} cannot use them")
    return torch.device("cpu")


def run_rank(torch: Any, options: argparse.Namespace) -> int:
    device = choose_device(torch, options.gpus, int(os.environ["LOCAL_RANK"]))
    backend = "nccl" if device.type == "cuda" else "gloo"
    rank, host = int(os.environ["RANK"]), socket.gethostname()
    torch.set_num_threads(1)
    if rank == 0:
        say(f"# Collective test starting: {options.collective}_perf")
        say(f"# rankup benchmark: torch {torch.__version__} backend {backend}")
    torch.distributed.init_process_group(backend, timeout=datetime.timedelta(seconds=options.timeout))
    benchmark = Benchmark(torch, device, options.collective)
    hosts: list[Any] = [None] * benchmark.ranks
    torch.distributed.all_gather_object(hosts, (os.getpid(), host, device.index or 0))
    if rank == 0:
        for number, (pid, name, index) in enumerate(hosts):
            say(f"#  Rank {number:2} Group  0 Pid {pid:6} on {name} device {index:2}")
    largest = options.max_size or SIZES[backend][1]
    if backend == "nccl" and options.gpu_size and not options.max_size:
        largest = options.gpu_size
    if device.type == "cuda":
        room = benchmark.agree(torch.cuda.get_device_properties(device).total_memory / 4, "MIN")
        while largest > room:
            largest //= 2
    if options.quick and backend == "gloo" and not options.max_size:
        largest //= 4
    smallest = largest if options.quick else options.min_size or SIZES[backend][0]
    wrong = benchmark.sweep(smallest, largest, stop_early=not options.max_size)
    torch.distributed.destroy_process_group()
    return 1 if wrong else 0


def run_node(torch: Any, options: argparse.Namespace) -> int:
    """Be the launcher too. Forking after the import, and before any GPU call, loads PyTorch once a node."""
    first = int(os.environ["NODE_RANK"]) * options.spawn
    os.environ["WORLD_SIZE"] = str(int(os.environ["NNODES"]) * options.spawn)
    children = set()
    for local_rank in range(options.spawn):
        os.environ.update(RANK=str(first + local_rank), LOCAL_RANK=str(local_rank))
        pid = os.fork() if options.spawn > 1 else 0
        if pid == 0:
            return run_rank(torch, options)
        children.add(pid)
    while children:
        pid, status = os.wait()
        children.discard(pid)
        if status:
            time.sleep(1)  # the others may be about to print why
            for other in children:
                os.kill(other, signal.SIGKILL)
            return 1
    return 0


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("collective", choices=["all_reduce", "all_gather", "alltoall"])
    parser.add_argument("--gpus", type=int, default=0, help="GPUs that the job asked for on each node")
    parser.add_argument("--spawn", type=int, default=0, help="ranks to start here; 0 under a launcher")
    parser.add_argument("--min-size", type=int, default=0)
    parser.add_argument("--max-size", type=int, default=0)
    parser.add_argument("--gpu-size", type=int, default=0, help="the default --max-size on GPUs")
    parser.add_argument("--quick", action="store_true", help="one large size only")
    parser.add_argument("--timeout", type=float, default=120, help="seconds to wait for a peer")
    options = parser.parse_args()
    try:
        torch = importlib.import_module("torch")
        importlib.import_module("torch.distributed")
    except ImportError as error:
        sys.exit(f"# error: the image has neither PyTorch ({error}) nor nccl-tests with mpirun and sshd")
    return run_node(torch, options) if options.spawn else run_rank(torch, options)


if __name__ == "__main__":
    sys.exit(main())
