import pytest

from rankup.backends.kubernetes import room
from rankup.runs.cluster import Node, PodSpec, fit

GPU = "nvidia.com/gpu"
TAINT = {"key": GPU, "value": "present", "effect": "NoSchedule"}


def spec(**more):
    return {"containers": [{"resources": {"limits": {GPU: "8", "cpu": "64"}, "requests": {"cpu": "2"}}}]} | more


def node(allocatable=None, **node_spec):
    offered = {GPU: "8", "cpu": "3500m"} | (allocatable or {})
    return {"metadata": {"name": "a", "labels": {"gen": "5"}}, "spec": node_spec, "status": {"allocatable": offered}}


def affinity(operator, *values, key="gen", part="matchExpressions"):
    terms = [{part: [{"key": key, "operator": operator, "values": list(values)}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return spec(affinity={"nodeAffinity": required})


def starter(**more):
    return spec(initContainers=[{"resources": {"requests": {"cpu": "2"}}} | more])


CASES = {
    "a request outranks its limit": (spec(), node(), None),
    "too few GPUs": (spec(), node({GPU: "4"}), f"with 4 of the 8 {GPU} needed"),
    "an init step runs alone": (starter(), node(), None),
    "a sidecar adds": (starter(restartPolicy="Always"), node(), "with 3500m of the 4 cpu needed"),
    "label": (spec(nodeSelector={"gen": "4"}), node(), "without the label gen=4"),
    "taint": (spec(), node(taints=[TAINT]), f"with the taint {GPU}"),
    "a soft taint": (spec(), node(taints=[TAINT | {"effect": "PreferNoSchedule"}]), None),
    "tolerated by key": (spec(tolerations=[{"key": GPU, "operator": "Exists"}]), node(taints=[TAINT]), None),
    "tolerated by value": (spec(tolerations=[TAINT]), node(taints=[TAINT]), None),
    "another value": (spec(tolerations=[{"key": GPU}]), node(taints=[TAINT]), f"with the taint {GPU}"),
    "cordoned": (spec(), node(unschedulable=True), "cordoned"),
    "greater": (affinity("Gt", "4"), node(), None),
    "NotIn holds with no such label": (affinity("NotIn", "x", key="zone"), node(), None),
    "excluded by name": (
        affinity("NotIn", "a", key="metadata.name", part="matchFields"),
        node(),
        "excluded by node affinity or `exclude_nodes`",
    ),
}


@pytest.mark.parametrize(("pod", "host", "reason"), CASES.values(), ids=CASES)
def test_misfit(pod, host, reason):
    assert fit.misfit(PodSpec(pod), Node(host)) == reason


@pytest.mark.parametrize(("hard", "used", "verdicts"), [(16, 0, []), (16, 1, ["warning"]), (15, 0, ["error"])])
def test_a_quota_must_hold_the_whole_gang(hard, used, verdicts):
    key = f"requests.{GPU}"
    quota = {"metadata": {"name": "q"}, "spec": {"hard": {key: str(hard)}}, "status": {"used": {key: str(used)}}}
    assert [problem.severity for problem in room.check_quotas(PodSpec(spec()), 2, [room.Quota(quota)])] == verdicts
