"""The PyTorch benchmark as a program, on real gloo ranks."""

import ast
import os
import socket
import subprocess
import sys
from pathlib import Path

from rankup.tools.fabrictest import benchmark
from rankup.tools.fabrictest.table import parse

# Loads PyTorch once, then runs each collective on three ranks: first honestly, then with one value
# spoiled on the last rank.
DRIVER = """
import os, sys, torch, torch.distributed as dist
from rankup.tools.fabrictest import benchmark

def spoil(name, output):
    real = getattr(dist, name)
    def call(*args, **options):
        real(*args, **options)
        tensor = output(args)
        if dist.get_rank() == 2 and tensor.dtype == torch.float32:
            tensor[-1] += 1
    setattr(dist, name, call)

ports = sys.argv[1:]
benchmark.BATCH_SECONDS = 0.002
for spoiled in (False, True):
    if spoiled:
        spoil("all_reduce", lambda args: args[0])
        spoil("all_gather", lambda args: args[0][-1])
        spoil("all_to_all_single", lambda args: args[0])
    for collective in ("all_reduce", "all_gather", "alltoall"):
        os.environ["MASTER_PORT"] = ports.pop()
        if os.fork() == 0:
            sys.argv[1:] = [collective, "--spawn=3", "--min-size=16384", "--max-size=65536"]
            os._exit(benchmark.main())
        print("exit", os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [str(each.getsockname()[1]) for each in sockets]
    for each in sockets:
        each.close()
    return ports


def test_formulas_and_value_checks():
    env = os.environ | {"NNODES": "1", "NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([sys.executable, "-c", DRIVER, *free_ports(6)], env=env, capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert [line[5:] for line in lines if line.startswith("exit ")] == list("000111"), done.stderr
    tables = parse(lines)
    assert [(table.collective, table.ranks, table.complete, table.wrong) for table in tables] == [
        (name, 3, True, wrong) for wrong in (0, 2) for name in ("all_reduce", "all_gather", "alltoall")
    ]
    for table, factor in zip(tables, (4 / 3, 2 / 3, 2 / 3), strict=False):
        for row in table.rows:
            assert abs(row.size / row.best.time_us / 1000 - row.best.algbw) < row.best.algbw / 100 + 1e-6
            assert abs(row.best.algbw * factor - row.best.busbw) < 2e-6


def test_it_is_python_3_8():
    assert ast.parse(Path(benchmark.__file__).read_text(), feature_version=(3, 8)).body
