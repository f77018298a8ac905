"""Each kind's pods run on the real testbed to the right all-reduce sum. Operators are stood in for."""

import re

import pytest

from rankup import kinds
from rankup.kinds import keys
from rankup.plan import build
from rankup.runs.cluster import Pod
from support import operators, rendering
from support.cluster import until
from support.testbed import run

MPI = """
import os
from mpi4py import MPI
world = MPI.COMM_WORLD
assert (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) == (world.rank, world.size)
print("node", os.environ["NODE_RANK"], "sum", world.allreduce(world.rank + 1), os.environ["TEXT"])
"""
TORCH = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print("node", os.environ["NODE_RANK"], "sum", total.item(), os.environ["TEXT"])
dist.destroy_process_group()
"""
# It meets at MASTER_ADDR like torch, for a hundredth of the CPU time.
SOCKETS = """
import os, socket, time
node, nodes = int(os.environ["NODE_RANK"]), int(os.environ["NNODES"])
port = int(os.environ["MASTER_PORT"])
if node == 0:
    server = socket.create_server(("", port))
    peers = [server.accept()[0] for _ in range(nodes - 1)]
    total = 1 + sum(peer.recv(1)[0] for peer in peers)
    for peer in peers:
        peer.send(bytes([total]))
else:
    while (peer := socket.socket()).connect_ex((os.environ["MASTER_ADDR"], port)):
        time.sleep(0.2)
    peer.send(bytes([node + 1]))
    total = peer.recv(1)[0]
print("node", node, "sum", total, os.environ["TEXT"])
"""
TEXT = "$(NNODES) $é 'a b'"


def case(kind, launcher, program, nodes=2, procs=1, slow=False, **more):
    fields = {"kind": kind, "launcher": launcher, "nodes": nodes, "procs": procs, **more}
    fields |= {"command": ["python", "-c", program], "env": {"TEXT": TEXT.replace("$", "$$")}}
    name = "-".join([kind, launcher.replace("+", "-"), *more]).replace("_", "-")
    return pytest.param(fields | {"name": name}, id=name, marks=[pytest.mark.slow] * slow)


CASES = [
    case("pods", "none", SOCKETS, nodes=3),
    case("pods", "mpirun", MPI, procs=2, slow=True),
    case("jobset", "none", SOCKETS, nodes=3),
    case("jobset", "mpirun", MPI, procs=2, slow=True),
    case("trainjob", "torchrun", TORCH),
    case("pytorchjob", "torchrun", TORCH),
    case("pytorchjob", "mpirun", MPI, nodes=3, procs=2),
    case("mpijob", "mpirun", MPI, procs=2),
    case("mpijob", "mpirun", MPI, procs=2, fabric={"type": "tcp", "host_network": True}),
    case("mpijob-v1", "mpirun", MPI, procs=2),
    case("mpijob-v1", "mpirun", MPI, fabric={"type": "tcp", "host_network": True}),
    case("pytorchjob", "none", SOCKETS, fabric={"type": "tcp", "host_network": True}, slow=True),
    case("mpijob", "mpirun+torchrun", TORCH, procs=2, slow=True),
    case("mpijob-v1", "mpirun+torchrun", TORCH, slow=True),
    case("jobset", "torchrun", TORCH, procs=2, slow=True),
    case("trainjob", "mpirun", MPI, procs=2, slow=True),
]


def start(cluster, **fields):
    """Start the job as a user would without `rankup run`: by the printed recipe, then the manifests."""
    plan = build(rendering.job(**fields))
    recipe = keys.recipe(plan, kinds.needs_ssh_key(plan), None)
    run(["sh", "-ec", "\n".join(recipe)], env=cluster.env)
    operators.play(cluster, kinds.manifests(plan))
    return plan


@pytest.mark.parametrize("fields", CASES)
def test_the_pods_reach_the_right_sum(cluster, fields):
    plan = start(cluster, **fields)
    pods = rendering.ended(cluster, plan.id, plan.nodes + fields["kind"].startswith("mpijob"))
    logs = "\n".join(each["log"] for each in pods)
    assert {each["status"]["phase"] for each in pods} == {"Succeeded"}, logs
    ranks = plan.nodes * plan.procs
    nodes = {Pod(each).index: each for each in pods if Pod(each).index >= 0}
    assert sorted(nodes) == list(range(plan.nodes))
    assert len({each["spec"]["nodeName"] for each in nodes.values()}) == plan.nodes
    for index, each in nodes.items():
        line = f"node {index} sum {ranks * (ranks + 1) // 2} {TEXT}"
        assert re.findall(r"node \d+ sum.*", each["log"]) == [line] * plan.procs, logs


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mpijob", "mpijob-v1"])
def test_an_mpijob_runs_with_no_agent(cluster, kind):
    command = ["python", "-c", MPI]
    start(cluster, kind=kind, launcher="mpirun", procs=2, supervise=False, command=command, env={"TEXT": "x"})
    pods = rendering.ended(cluster, "sum", 3)
    logs = "\n".join(each["log"] for each in pods)
    assert logs.count("sum 10 x") == 4, logs
    assert {each["status"]["phase"] for each in pods} == {"Succeeded"}


def test_excluded_nodes_stay_empty_under_a_patched_affinity(cluster):
    names = [f"node-{index}" for index in range(6)]
    term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term, term]}}
    patch = {"spec": {"affinity": {"nodeAffinity": required}}}
    start(cluster, launcher="none", command="true", exclude_nodes=names[2:], pod=patch)
    assert sorted(each["spec"]["nodeName"] for each in rendering.ended(cluster, "sum", 2)) == names[:2]


def test_topology_keeps_the_nodes_in_one_domain(whole_cluster):
    racks = {f"node-{index}": f"rack-{index % 3}" for index in range(6)}
    for name, rack in racks.items():
        whole_cluster.patch_node(name, labels={"example.com/rack": rack})
    start(whole_cluster, launcher="none", command="true", topology="example.com/rack")
    assert len({racks[each["spec"]["nodeName"]] for each in rendering.ended(whole_cluster, "sum", 2)}) == 1


def test_a_failed_rank_ends_every_pod_of_an_mpijob(cluster):
    command = "[ $RANK != 1 ] || exit 7; exec sleep 600"
    start(cluster, kind="mpijob", launcher="mpirun", retries=1, command=command)
    for pod in rendering.ended(cluster, "sum", 3):
        event = Pod(pod).last_event
        assert (event["state"], event["rank"], event["code"], event["attempt"]) == ("failed", 1, 7, 1), pod["log"]


def test_plain_pods_do_not_wait_for_a_lost_one(cluster):
    start(cluster, kind="pods", launcher="none", retries=3, command="echo up; exec sleep 600")
    until(lambda: "up\n" in cluster.kubectl("logs", "sum-1", check=False).stdout, "the ranks to start")
    cluster.kubectl("delete", "pod", "sum-1")
    (left,) = rendering.ended(cluster, "sum", 1)
    assert Pod(left).last_event["state"] == "failed", left["log"]
