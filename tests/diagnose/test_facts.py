"""Stacks, and what the testbed cannot produce: cgroup kills, GPU faults on nodes, lost nodes, a queue's answer."""

import pytest

from rankup.runs.cluster import Node, Pod, View, Workload
from rankup.runs.facts import Facts
from rankup.tools.diagnose import stacks
from rankup.tools.diagnose.analysis import diagnose
from rankup.tools.diagnose.findings import Findings

TORCH = "/venv/site-packages/torch"


def dump(*frames):
    helper = 'Thread 0x02 (most recent call first):\n  File "threading.py", line 1 in wait\n\n'
    lines = [f'  File "{file}", line {line} in {function}' for file, line, function in frames]
    return helper + "Current thread 0x01 (most recent call first):\n" + "\n".join(lines)


REDUCE = dump((f"{TORCH}/distributed/distributed_c10d.py", 9, "all_reduce"), ("train.py", 5, "main"))
BARRIER = dump((f"{TORCH}/distributed/distributed_c10d.py", 70, "barrier"), ("train.py", 8, "main"))
RECEIVE = dump((f"{TORCH}/distributed/distributed_c10d.py", 50, "recv"), ("train.py", 9, "main"))
LOADER = dump(("/usr/lib/python3.11/queue.py", 1, "get"), (f"{TORCH}/utils/data/dataloader.py", 2, "_try_get_data"))
ITEM = dump(("/app/train.py", 6, "main"))


def test_the_odd_one_out_in_words():
    found = stacks.read({rank: LOADER if rank == 9 else REDUCE for rank in range(16)})
    assert found.summary == "15 ranks wait in all_reduce; rank 9 is in the data loader."


@pytest.mark.parametrize(
    ("dumps", "cause", "odd"),
    [
        ([LOADER, REDUCE], "slow-rank-timeout", (0,)),
        ([ITEM, ITEM, LOADER], "slow-rank-timeout", (2,)),
        ([ITEM, LOADER], "slow-rank-timeout", (1,)),
        ([REDUCE, BARRIER, REDUCE], "collective-mismatch", (1,)),
        ([REDUCE, BARRIER], "collective-mismatch", ()),
        ([REDUCE, None, REDUCE], "slow-rank-timeout", (1,)),
        ([REDUCE, REDUCE, RECEIVE], None, ()),
        ([REDUCE, REDUCE], None, ()),
        ([LOADER, LOADER], None, ()),
    ],
)
def test_who_is_waited_for(dumps, cause, odd):
    found = stacks.read({rank: text for rank, text in enumerate(dumps) if text}, len(dumps))
    assert (found.cause, found.odd) == (cause, odd)


@pytest.mark.parametrize(
    ("second", "silent", "cause"),
    [(REDUCE, True, "slow-rank-timeout"), (REDUCE, False, None), (BARRIER, True, None)],
)
def test_a_run_that_prints_or_moves_is_not_hung(second, silent, cause):
    facts = Facts("running", stacks=[{0: REDUCE, 1: LOADER}, {0: second, 1: LOADER}], silent=silent)
    assert diagnose(Findings(), facts).cause == cause


def pod(index, reason="Error", code=1, **status):
    ended = {"name": "main", "state": {"terminated": {"reason": reason, "exitCode": code}}}
    return {
        "metadata": {"name": f"a-{index}"},
        "spec": {"nodeName": f"gpu-{index}"},
        "status": {"phase": "Failed", "containerStatuses": [ended], **status},
    }


def node(index, kind, status, message):
    condition = {"type": kind, "status": status, "message": message}
    return Node({"metadata": {"name": f"gpu-{index}"}, "status": {"conditions": [condition]}})


def dead(second, **more):
    places = {"hosts": {"a-0": "gpu-0", "a-1": "gpu-1"}, "indexes": {"a-0": 0, "a-1": 1}}
    return diagnose(Findings(), Facts("failed", pods=[Pod(pod(0)), Pod(second)], **places, **more))


TAKEN = {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]}
DEATHS = {
    "OOMKilled": (pod(1, "OOMKilled", 137), [], "host-oom", ()),
    "preempted, then killed": (pod(1, code=137, **TAKEN), [], "preemption", ()),
    "node shutdown": (
        pod(1) | {"status": {"reason": "Terminated", "message": "imminent node shutdown"}},
        [],
        "preemption",
        (),
    ),
    "an Xid on its node": (pod(1), [node(1, "GpuHealthy", "False", "Xid 79 seen")], "gpu-off-bus", ("gpu-1",)),
    "a silent node": (pod(1), [node(1, "Ready", "Unknown", "Kubelet stopped")], "node-lost", ("gpu-1",)),
}


@pytest.mark.parametrize(("second", "nodes", "cause", "excluded"), DEATHS.values(), ids=DEATHS)
def test_what_the_cluster_proves(second, nodes, cause, excluded):
    found = dead(second, nodes=nodes)
    assert (found.cause, found.pod, found.node, found.exclude_nodes) == (cause, "a-1", "gpu-1", excluded)


def test_another_jobs_node_is_no_evidence():
    assert dead(pod(1), nodes=[node(7, "Ready", "Unknown", "Kubelet stopped")]).cause is None


def test_a_preemption_that_the_run_survived_does_not_explain_its_end():
    fault = {"event": "finished", "message": "rank 0 exited", "reason": "exit", "rank": 0, "code": 3, "at": 0}
    found = dead(pod(1, code=143, **TAKEN), fault=fault)
    assert (found.cause, found.first_rank, found.node) == (None, 0, "gpu-0")


def test_a_queue_gives_its_own_reason():
    reason = "couldn't assign flavors to pod set main: insufficient unused quota for nvidia.com/gpu"
    condition = {"type": "QuotaReserved", "status": "False", "message": reason}
    job = {"kind": "Job", "metadata": {"name": "a"}, "spec": {"suspend": True}}
    entry = {"kind": "Workload", "metadata": {"name": "job-a"}, "status": {"conditions": [condition]}}
    found = diagnose(Findings(), Facts("queued", workload=Workload(job), admissions=[View(entry)]))
    assert (found.cause, found.evidence[0].text) == ("queue-waiting", reason)
