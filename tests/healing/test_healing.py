"""`retries:` on a real cluster, with no operator and no client."""

import json

import pytest

from support import healing
from support.cluster import until
from support.jobs import detached, job_file, live_pods, status, wait_for_output

# Hangs on the first attempt as a survivor does under NCCL, and succeeds on the next.
HANGS_ONCE = 'echo "attempt $RANKUP_ATTEMPT node $NODE_RANK"; [ $RANKUP_ATTEMPT = 1 ] || sleep 600'


@pytest.fixture(scope="module")
def undisturbed():
    return healing.undisturbed_loss()


@pytest.mark.parametrize(("seed", "fault"), list(enumerate(healing.FAULTS)))
def test_the_demo_heals_and_ends_at_the_undisturbed_loss(cluster, undisturbed, seed, fault):
    result = healing.trial(cluster, fault, seed)
    assert result.resumed_from >= 2
    assert result.replaced_pods == (fault == "deleted rank-0 pod")
    assert result.loss == pytest.approx(undisturbed, abs=1e-4)


def test_an_eviction_uses_no_retry_and_earlier_logs_stay(cluster, tmp_path):
    """The one retry is still there for the failure in attempt 1."""
    command = """echo "attempt $RANKUP_ATTEMPT rank $RANK"
        case $RANKUP_ATTEMPT$RANK in 2*) ;; 11) sleep 1; exit 5 ;; *) sleep 600 ;; esac"""
    run_id = detached(cluster, job_file(tmp_path, command=command, launcher="mpirun", retries=1))
    wait_for_output(cluster, run_id, "attempt 0 rank", 2)
    pod = healing.running_pod(cluster, run_id, 1)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/{cluster.namespace}/pods/{pod}/eviction"
    cluster.kubectl("create", "--raw", path, "-f-", input=json.dumps(eviction))
    cluster.kubectl("wait", "--for=condition=complete", f"job/{run_id}", "--timeout=170s")
    assert [status(cluster, run_id)[key] for key in ("state", "attempt")] == ["succeeded", 2]
    kept = cluster.rankup("logs", run_id, "--rank", "0", check=True).stdout
    assert [line.split(": ")[-1] for line in kept.splitlines()] == [f"attempt {n} rank 0" for n in range(3)]


@pytest.mark.slow
def test_a_stopped_mpi_worker_serves_the_next_attempt(cluster, tmp_path):
    run_id = detached(cluster, job_file(tmp_path, command=HANGS_ONCE, launcher="mpirun", retries=1))
    wait_for_output(cluster, run_id, "attempt 0 node", 2)
    healing.freeze(cluster, run_id, 1)
    cluster.kubectl("wait", "--for=condition=complete", f"job/{run_id}", "--timeout=170s")
    assert len(cluster.get("pods")) == 2


def test_without_retries_a_deleted_pod_frees_the_others(cluster, tmp_path):
    run_id = detached(cluster, job_file(tmp_path, command=HANGS_ONCE, nodes=3))
    wait_for_output(cluster, run_id, "attempt 0 node", 3)
    healing.delete_pod(cluster, run_id, 0)
    until(lambda: not live_pods(cluster), "every pod to end")
    found = status(cluster, run_id)
    assert (found["state"], found["fault"]["reason"], found["fault"]["at"]) == ("failed", "terminated", 0)


def test_with_no_agent_mpi_workers_end_with_the_launcher(cluster, tmp_path):
    command = ["python", "-c", "from mpi4py import MPI; print('sum', MPI.COMM_WORLD.allreduce(1))"]
    run_id = detached(cluster, job_file(tmp_path, command=command, launcher="mpirun", supervise=False))
    cluster.kubectl("wait", "--for=condition=complete", f"job/{run_id}", "--timeout=170s")
    assert cluster.rankup("logs", run_id, check=True).stdout.count("sum") == 2


def test_a_burst_before_the_end_reaches_the_log_whole(cluster, tmp_path):
    run_id = detached(cluster, job_file(tmp_path, command="seq 60000; exit 3", nodes=1))
    cluster.kubectl("wait", "--for=condition=failed", f"job/{run_id}", "--timeout=170s")
    lines = cluster.kubectl("logs", f"job/{run_id}").stdout.splitlines()
    assert sum(line.startswith("[rank0]") for line in lines) == 60000
    assert '"event": "finished"' in lines[-1]
