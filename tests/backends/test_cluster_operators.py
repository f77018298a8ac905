"""The run commands on each operator's real CRD. No controller runs, so the test writes what one would."""

import json

import pytest

import rankup
from rankup import kinds
from rankup.runs.cluster import Workload
from support import testbed as testbeds
from support.cluster import IMAGE, Cluster, until
from support.jobs import leftovers

CRDS = {
    "mpijob": ["mpijob-v2beta1"],
    "mpijob-v1": ["mpijob-v1"],
    "jobset": ["jobset-v1alpha2"],
    "pytorchjob": ["pytorchjob-v1"],
    "trainjob": ["trainjob-v1alpha1", "trainingruntime-v1alpha1"],
}


@pytest.fixture(scope="module")
def own_cluster(shared, can_run_testbed, tmp_path_factory):
    """A cluster of its own, because the two MPIJob CRDs have one name."""
    with testbeds.started(1) as testbed, Cluster(testbed, tmp_path_factory.mktemp("operators")) as made:
        yield made


@pytest.mark.parametrize("kind", CRDS)
def test_submit_follow_stop_and_remove(own_cluster, shared, kind, tmp_path):
    cluster, row = own_cluster, kinds.KINDS[kind]
    plurals = ",".join(resource.plural for resource in (row.resource, *row.extra))
    files = [f"-f={shared}/crds/{name}.yaml" for name in CRDS[kind]]
    cluster.kubectl("delete", "--ignore-not-found", *files)
    cluster.kubectl("create", "--validate=false", *files)
    discovery = ("get", "--raw", f"/apis/{row.resource.api_version}")
    for plural in plurals.split(","):
        until(lambda name=plural: f'"{name}"' in cluster.kubectl(*discovery, check=False).stdout)
    launcher = "mpirun" if "mpi" in kind else "torchrun"
    job = rankup.Job(image=IMAGE, nodes=2, gpus=0, command="true", kind=kind, launcher=launcher)
    user = {"kubeconfig": cluster.limited.kubeconfig}
    finishing, stopping = rankup.run(job, id="a", **user), rankup.run(job, id="b", **user)
    assert finishing.status().state == "pending"

    done = {"type": row.succeeded, "status": "True", "reason": "Done", "message": ""}
    patch = {"status": {"conditions": [done | {"lastTransitionTime": "2026-01-01T00:00:00Z"}]}}
    if kind in ("mpijob-v1", "pytorchjob"):
        patch["status"]["replicaStatuses"] = {}
    fresh = f"--cache-dir={tmp_path}"  # kubectl remembers the other MPIJob's version
    cluster.kubectl(
        "patch", fresh, row.resource.plural, "a", "--subresource=status", "--type=merge", "-p", json.dumps(patch)
    )
    stopping.stop()
    assert row.suspended(Workload(cluster.get(row.resource.plural, "b", fresh)))
    assert [(one.state, one.kind) for one in rankup.ls(**user)] == [("succeeded", kind), ("stopped", kind)]

    finishing.remove()
    stopping.remove()
    assert (cluster.get(plurals, fresh), leftovers(cluster)) == ([], [])
