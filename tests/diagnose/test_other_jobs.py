"""Jobs that rankup did not start, on a real cluster. Its own checks would refuse most of these before submission."""

import json

import pytest

import rankup
from rankup.base.errors import InputError
from support.cluster import IMAGE, until


def job(name, script="sleep 600", count=1, container=None, suspend=False, **spec):
    main = {"name": "train", "image": IMAGE, "command": ["sh", "-c", script], **(container or {})}
    pod = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "containers": [main], **spec}
    shape = {"completions": count, "parallelism": count, "completionMode": "Indexed", "backoffLimitPerIndex": 0}
    spec = shape | {"suspend": suspend, "template": {"metadata": {"labels": {"app": name}}, "spec": pod}}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def gpus(count, resource="nvidia.com/gpu"):
    return {"resources": {"limits": {resource: count}}}


def why(cluster, reference):
    return rankup.why(reference, kubeconfig=cluster.kubeconfig)


def cause_of(cluster, reference):
    found = until(lambda: (answer := why(cluster, reference)).cause and answer, f"a cause for {reference}", every=1)
    return found, json.dumps(found.to_json())


SECRET_VARIABLE = {"env": [{"name": "T", "valueFrom": {"secretKeyRef": {"name": "hub-login", "key": "k"}}}]}
MOUNT = {"volumeMounts": [{"name": "v", "mountPath": "/v"}]}
APART = {"labelSelector": {"matchLabels": {"app": "crowd"}}, "topologyKey": "kubernetes.io/hostname"}
PENDING = {
    "greedy": (job("greedy", container=gpus(9)), "insufficient-gpus", "no node offers more than 8"),
    "device": (job("device", container=gpus(1, "example.com/gpu")), "insufficient-gpus", "device plugin"),
    "memory": (job("memory", container=gpus("90Ti", "memory")), "insufficient-resources", "Insufficient memory"),
    "picky": (job("picky", nodeSelector={"pool": "h100"}), "selector-mismatch", "No node has pool=h100"),
    "claim": (
        job("claim", container=MOUNT, volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "fsx"}}]),
        "claim-unbound",
        "fsx",
    ),
    "image": (job("image", container={"image": "example.com/missing:1"}), "image-pull", "example.com/missing"),
    "variable": (job("variable", container=SECRET_VARIABLE), "missing-secret", "hub-login"),
    "volume": (
        job("volume", container=MOUNT, volumes=[{"name": "v", "secret": {"secretName": "certs"}}]),
        "missing-secret",
        "certs",
    ),
    "path": (
        job("path", container=MOUNT, volumes=[{"name": "v", "hostPath": {"path": "/mnt/no", "type": "Directory"}}]),
        "mount-failed",
        "/mnt/no",
    ),
    "account": (job("account", serviceAccountName="nobody"), "pod-refused", "nobody"),
    "held": (job("held", suspend=True), "queue-waiting", "suspended"),
    "crowd": (
        job(
            "crowd", count=7, affinity={"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [APART]}}
        ),
        "too-few-nodes",
        "part of the gang is placed",
    ),
}


@pytest.fixture(scope="module")
def waiting(module_cluster):
    module_cluster.apply(*(manifest for manifest, _, _ in PENDING.values()))
    return module_cluster


@pytest.mark.parametrize("name", PENDING)
def test_what_a_job_waits_for(waiting, name):
    found, text = cause_of(waiting, f"job/{name}")
    assert found.cause == PENDING[name][1], text
    assert PENDING[name][2] in text


def test_no_retry_is_advised_for_a_pod_larger_than_every_node(waiting):
    assert cause_of(waiting, "job/greedy")[0].retry == "no"
    assert cause_of(waiting, "job/device")[0].retry == "sometimes"


def test_a_user_who_cannot_see_nodes_still_gets_the_cause(waiting):
    found, text = cause_of(waiting.limited, "jobs.batch/picky")
    assert found.cause == "selector-mismatch"
    assert "may not list nodes" in text


def test_quota(cluster):
    cluster.kubectl("create", "quota", "team", "--hard=requests.nvidia.com/gpu=1")
    until(lambda: cluster.get("quota", "team").get("status"), "the quota to be counted")
    cluster.apply(job("train", container=gpus(2)))
    found, text = cause_of(cluster, "job/train")
    assert found.cause == "quota-exceeded"
    assert "requests.nvidia.com/gpu=1" in text


def test_pod_security(cluster):
    cluster.kubectl("label", "namespace", cluster.namespace, "pod-security.kubernetes.io/enforce=restricted")
    cluster.apply(job("train"))
    found, text = cause_of(cluster, "job/train")
    assert found.cause == "pod-security"
    assert "runAsNonRoot" in text


def test_who_holds_the_gpus_and_which_taint_hides_the_rest(whole_cluster):
    cluster, resource = whole_cluster, "example.com/test-gpu"
    cluster.patch_node("node-5", resources={resource: "4"})
    cluster.apply(job("first", container=gpus(3, resource)))
    until(lambda: any(pod["spec"].get("nodeName") for pod in cluster.get("pods")), "the first job's place")
    cluster.apply(job("second", container=gpus(2, resource)))
    found, text = cause_of(cluster, "job/second")
    assert found.cause == "insufficient-gpus"
    assert f"3 are held by {cluster.namespace}/first (3)" in text
    # The scheduler still says that the other five nodes have too few GPUs.
    cluster.patch_node("node-5", taints=[{"key": "dedicated", "value": "ml", "effect": "NoSchedule"}])
    found, text = cause_of(cluster, "job/second")
    assert found.cause == "untolerated-taint"
    assert "dedicated=ml:NoSchedule" in text


def test_a_job_with_one_dead_pod_while_the_other_waits(cluster):
    script = "[ $JOB_COMPLETION_INDEX = 1 ] || exec sleep 600; python3 -c 'import flash_attn_9'"
    cluster.apply(job("train", script, count=2))
    until(lambda: any(pod["status"]["phase"] == "Failed" for pod in cluster.get("pods")), "a pod to fail")
    pod = next(pod for pod in cluster.get("pods") if pod["status"]["phase"] == "Failed")
    found = why(cluster, "job/train")
    assert (found.cause, found.pod, found.node) == ("missing-module", pod["metadata"]["name"], pod["spec"]["nodeName"])
    assert why(cluster, f"pod/{found.pod}").cause == "missing-module"


def test_a_job_that_is_not_there(cluster):
    with pytest.raises(InputError, match="no Job named absent"):
        why(cluster, "job/absent")


def test_an_mpijob_whose_worker_has_no_sshd(whole_cluster):
    """The test plays the operator: it makes the pods, with the labels that mpi-operator gives them."""
    cluster = whole_cluster
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v2beta1", "served": True, "storage": True, "schema": schema}
    names = {"kind": "MPIJob", "plural": "mpijobs"}
    definition = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    definition["metadata"] = {"name": "mpijobs.kubeflow.org"}
    definition["spec"] = {"group": "kubeflow.org", "scope": "Namespaced", "names": names, "versions": [version]}

    def pod(name, script):
        metadata = {"name": name, "labels": {"training.kubeflow.org/job-name": "old"}}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata} | {
            "spec": job(name, script)["spec"]["template"]["spec"]
        }

    cluster.apply(definition)
    try:
        cluster.kubectl("wait", "--for=condition=established", "--timeout=120s", "crd/mpijobs.kubeflow.org")
        cluster.apply({"apiVersion": "kubeflow.org/v2beta1", "kind": "MPIJob", "metadata": {"name": "old"}})
        assert "is its operator running?" in why(cluster, "mpijob/old").summary
        cluster.apply(pod("old-worker-0", "sleep 600"))
        address = until(lambda: cluster.get("pod", "old-worker-0")["status"].get("podIP"), "the worker's address")
        cluster.apply(pod("old-launcher", f"mpirun --allow-run-as-root -H {address} true"))
        until(lambda: cluster.get("pod", "old-launcher")["status"]["phase"] == "Failed", "the launcher to fail")
        found = why(cluster, "mpijob/old")
        assert (found.cause, found.pod) == ("ssh-refused", "old-launcher"), found
    finally:
        cluster.kubectl("delete", "crd", "mpijobs.kubeflow.org")
