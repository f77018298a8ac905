"""A run's whole life on many nodes, with every request counted."""

import json
import re
import time
from collections import Counter

import pytest
import yaml

from rankup.backends import kube
from rankup.backends.kube.network import allow_open_files
from support import testbed as testbeds
from support.cluster import IMAGE, Cluster, until
from support.fleet import PLACEMENT, Fleet, each
from support.proxy import FaultProxy

CULPRIT = 37  # the node whose first rank fails
WITH_RETRIES = 1.05  # of a thousand connections opened at once on a small machine, a few time out
NOT_A_LOG = r"^(?!.*/log\?)"


def event(kind, node, message, **details):
    return json.dumps({"message": message, "event": kind, "node": node, "attempt": 0, **details})


def resumes(size):
    """The server ends a watch that falls behind, as happens while hundreds of pods change on a small machine."""
    return size // 100 * 3


def index(pod):
    return int(pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"])


def train(fleet, pod):
    node = index(pod)
    started = event("started", node, "started", ranks=[node * 8, node * 8 + 7])
    fleet.write(pod, f"[rankup] {started}", *(f"[rank{node * 8}]: step {step}" for step in range(20)))
    fleet.start(pod)


def fail(fleet, pod):
    node, message = index(pod), f"rank {CULPRIT * 8} on node {CULPRIT} exited with code 1"
    fault = {"reason": "exit", "code": 1, "rank": CULPRIT * 8, "at": CULPRIT}
    finished = event("finished", node, message, state="failed", **fault)
    last_words = "RuntimeError: Connection closed by peer"
    if node == CULPRIT:
        last_words = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
    fleet.write(pod, f"[rank{node * 8}]: {last_words}", f"[rankup] {finished}")
    fleet.end(pod, 1, finished)


def play_a_run(fleet, user, proxy, folder):
    size = len(fleet.names)
    job = {"name": "big", "image": IMAGE, "command": "python train.py", "nodes": size, "gpus": 8}
    (folder / "job.yaml").write_text(yaml.safe_dump(job | PLACEMENT | {"fabric": "tcp"}))
    out, err = folder / "out", folder / "err"
    began = time.monotonic()
    with (
        out.open("w") as stdout,
        err.open("w") as stderr,
        user.start_rankup("run", folder / "job.yaml", "--id", "big", stdout=stdout, stderr=stderr) as run,
    ):
        until(lambda: fleet.client.find(kube.JOBS, "big") or run.poll() is not None, "the Job")
        assert run.poll() is None, err.read_text()
        pods = fleet.placed()
        each(lambda pod: train(fleet, pod), pods)
        until(lambda: out.read_text().count("step 19") == size, "every node's output", timeout=400, every=1)
        assert size <= proxy.count(r"/log\?") <= size * WITH_RETRIES
        each(lambda pod: fail(fleet, pod), sorted(pods, key=lambda pod: index(pod) != CULPRIT))
        assert run.wait(400) == 1
    seconds = time.monotonic() - began

    steps = re.findall(r"\[rank(\d+)\]: step (\d+)", out.read_text())
    assert sorted((int(rank), int(step)) for rank, step in steps) == [
        (node * 8, step) for node in range(size) for step in range(20)
    ]
    screen = err.read_text()
    print(f"run: {seconds:.0f} s, {proxy.count(NOT_A_LOG)} requests besides {proxy.count('/log')} for logs\n{screen}")
    assert f"rank {CULPRIT * 8} " in screen
    assert len(screen.splitlines()) < 40 + seconds / 5
    assert proxy.count(r"/pods\?.*watch=true") <= 1 + resumes(size) + seconds // 300
    assert proxy.count(r"GET \S*/pods/[^/]*$") == 0
    assert proxy.count(NOT_A_LOG) < 60 + 2 * seconds, Counter(request.split()[0] for request in proxy.requests)


def play(cluster, proxy, folder, size):
    token = cluster.account("user")
    user = cluster.using(cluster.write_kubeconfig({"token": token}, server=proxy.url))

    def command(*arguments, logs=0):
        proxy.requests.clear()
        began = time.monotonic()
        done = user.rankup(*arguments, check=True, timeout=400)
        seconds = time.monotonic() - began
        print(f"{arguments[0]}: {seconds:.1f} s, {len(proxy.requests)} requests, {proxy.count('/log')} for logs")
        assert proxy.count(NOT_A_LOG) < 40 + 2 * seconds
        assert proxy.count(r"/log\?") <= logs * WITH_RETRIES
        assert proxy.count("watch=true") <= 1 + resumes(size)
        assert proxy.count(r"GET \S*/pods\?(?!.*(limit|watch)=)") == 0
        return done.stdout

    with Fleet(cluster, size) as fleet:
        play_a_run(fleet, user, proxy, folder)
        assert len(command("status", "big").splitlines()) < 25
        assert json.loads(command("why", "big", "--format", "json", logs=size))["first_rank"] == CULPRIT * 8
        assert command("logs", "big", logs=size).count("]: step ") == 20 * size
        command("rm", "big")
        assert cluster.get("pods,jobs,services,configmaps", "-l", "rankup.dev/run") == []


def test_fifty_nodes(whole_cluster, proxy, tmp_path):
    play(whole_cluster, proxy, tmp_path, 50)


def test_a_pod_whose_status_lags_behind_a_quick_failure_still_has_its_log_shown(whole_cluster, tmp_path):
    job = {"name": "quick", "image": IMAGE, "command": "true", "nodes": 2, "gpus": 8, "fabric": "tcp", "kind": "pods"}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job | PLACEMENT))
    with Fleet(whole_cluster, 2) as fleet, whole_cluster.start_rankup("run", tmp_path / "job.yaml") as run:
        for node, pod in enumerate(fleet.placed()):
            finished = event("finished", node, "rank 8 failed", state="failed", reason="exit", code=1, rank=8, at=1)
            started = event("started", node, "started")
            fleet.write(pod, f"[rankup] {started}", f"[rank{node * 8}]: last words", f"[rankup] {finished}")
            fleet.end(pod, 1, finished)
            assert run.stdout.readline() == f"[rank{node * 8}]: last words\n"
        assert run.wait(60) == 1


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_thousand_nodes(can_run_testbed, tmp_path):
    allow_open_files(10_000)
    with testbeds.started(1) as own, Cluster(own, tmp_path) as cluster, FaultProxy(own) as proxy:
        play(cluster, proxy, tmp_path, 1000)
