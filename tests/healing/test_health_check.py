"""`health_check` on a cluster, with no client attached."""

import json

from support.cluster import until
from support.jobs import detached, job_file, live_pods, status


def test_a_node_that_fails_its_check_is_named_and_every_pod_ends(cluster, tmp_path):
    run_id = detached(cluster, job_file(tmp_path, health_check='test "$NODE_RANK" != 1', retries=3))
    ended = until(lambda: (found := status(cluster, run_id))["state"] == "failed" and found, "the verdict")
    until(lambda: not live_pods(cluster), "the pods to end", 60)
    (host,) = ended["benched"]
    assert (host, ended["attempts"]) == (ended["nodes"][1]["host"], [])
    assert ended["message"].endswith(f"--exclude-nodes {host}")
    diagnosis = json.loads(cluster.rankup("why", run_id, "--format", "json", check=True).stdout)
    assert (diagnosis["cause"], diagnosis["exclude_nodes"]) == ("unhealthy-node", [host])
