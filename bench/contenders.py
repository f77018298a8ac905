"""rankup and the launchers that it is measured beside, each running tests/support/trainer.py on two ranks.

Each run has a network namespace of its own, with only loopback in it: DLRover's master listens on every address.
"""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from bench.installs import beside_torch
from bench.training import family
from support.training import METRICS, Training

BIN = Path(sys.executable).parent
PEERS = ("torchrun", "ft_launcher", "dlrover-run")
RETRIES = 20

_SIZES = f"--nnodes=1 --nproc-per-node=2 --max-restarts={RETRIES}"
_RENDEZVOUS = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:29400"
_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # else torchrun's restarted ranks find stale addresses, and never train
    "DLROVER_MASTER_ADDR": "127.0.0.1:29450",
}


@dataclass
class Contender:
    training: Training
    process: subprocess.Popen[bytes]


def _peer_command(name: str, script: str) -> str:
    if name == "torchrun":
        return f"exec {BIN}/torchrun {_SIZES} {_RENDEZVOUS} {script}"
    programs = beside_torch(name) / "bin"
    if name == "ft_launcher":
        return f"exec {programs}/ft_launcher {_SIZES} {_RENDEZVOUS} --ignore-missing-fault-tol-cfg {script}"
    master = f"{programs}/python -m dlrover.python.master.main --platform local --port 29450 --node_num 1 --job_name b"
    return f"{master} & {programs}/dlrover-run {_SIZES} {script}"


def _rankup_command(training: Training, fields: dict[str, object]) -> str:
    job = {"name": "bench", "command": [sys.executable, *training.arguments], "gpus": 0, "procs": 2}
    path = training.folder / "job.yaml"
    path.write_text(yaml.safe_dump(job | {"retries": RETRIES, "metrics": METRICS, "grace": {"stop": 0}} | fields))
    return f"exec {BIN}/rankup run --local {path}"


@contextlib.contextmanager
def running(name: str, **fields: object) -> Iterator[Contender]:
    """`name` is a peer's, or `rankup`, which takes job fields."""
    with tempfile.TemporaryDirectory() as folder:
        training = Training(folder)
        is_ours = name == "rankup"
        command = _rankup_command(training, fields) if is_ours else _peer_command(name, shlex.join(training.arguments))
        confined = ["unshare", "--net", "--map-root-user", "sh", "-c", f"ip link set lo up; {command}"]
        env = os.environ | _VARIABLES | {"XDG_STATE_HOME": folder}
        with (
            (training.folder / "log").open("wb") as log,
            subprocess.Popen(confined, cwd=folder, env=env, stdout=log, stderr=log) as process,
        ):
            try:
                yield Contender(training, process)
            except AssertionError as error:
                error.add_note((training.folder / "log").read_text(errors="replace")[-3000:])
                raise
            finally:
                _end(process, is_ours)


def _end(process: subprocess.Popen[bytes], is_ours: bool) -> None:
    if is_ours:
        process.terminate()
        return
    for pid in family(process.pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
