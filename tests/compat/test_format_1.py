"""What the first release left behind keeps working. format-1/ holds its Role, a job file, and what it rendered."""

import json
from pathlib import Path

import pytest

from support.cluster import until
from support.jobs import detached, leftovers, live_pods, status, wait_for_output

RELEASE = Path(__file__).with_name("format-1")


@pytest.fixture
def user(cluster):
    return cluster.using(cluster.write_kubeconfig({"token": cluster.account("old", RELEASE / "role.yaml")}))


def answer(user, *arguments):
    return json.loads(user.rankup(*arguments, "--format", "json", check=True).stdout)


def look_then_fail(user, volume, run_id):
    """Returns the statuses of the live and of the ended run."""
    wait_for_output(user, run_id, "loss 2", 2)
    (volume / "fail-0").touch()
    wait_for_output(user, run_id, "loss 1", 2)
    live = until(lambda: (found := status(user, run_id))["state"] == "running" and found)
    assert live["attempt"] == 1
    assert "wait_for_word" in str(answer(user, "why", run_id)["stacks"])
    (volume / "fail-1").touch()
    until(lambda: not live_pods(user), "the run to end")
    ended = status(user, run_id)
    assert (ended["state"], ended["attempt"], ended["exit_code"], ended["fault"]["rank"]) == ("failed", 1, 1, 1)
    return live, ended


def check_evidence(user, target):
    assert user.rankup("logs", target, "--rank", "0", check=True).stdout == "[rank0]: loss 2\n[rank0]: loss 1\n"
    diagnosis = answer(user, "why", target)
    assert (diagnosis["cause"], diagnosis["first_rank"]) == ("missing-module", 1)
    points = answer(user, "results", target)["metrics"][0]["points"]
    assert [(point["attempt"], point["value"]) for point in points] == [(0, 2), (1, 1)]


def test_a_run_of_the_first_release_answers_live_and_ended(cluster, user, tmp_path):
    volume = cluster.claim()
    cluster.apply((RELEASE / "manifests.yaml").read_text())
    live, _ = look_then_fail(user, volume, "old")
    assert (live["attempts"], "earlier release" in live["gaps"][0]) == ([], True)
    check_evidence(user, "old")
    user.rankup("save", "old", "-o", tmp_path / "saved", check=True)
    check_evidence(user, tmp_path / "saved")
    user.rankup("results", "old", "-o", tmp_path / "out", check=True)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["fail-0", "fail-1"]
    user.rankup("rm", "old", check=True)
    until(lambda: not leftovers(cluster), "everything to go")


def test_a_live_run_of_the_first_release_can_be_stopped(cluster, user):
    cluster.claim()
    cluster.apply((RELEASE / "manifests.yaml").read_text())
    wait_for_output(user, "old", "loss 2", 2)
    assert answer(user, "stop", "old")["state"] == "stopped"
    assert not live_pods(cluster)


def test_its_job_file_runs_under_its_role(cluster, user, tmp_path):
    volume = cluster.claim()
    run_id = detached(user, RELEASE / "job.yaml")
    _, ended = look_then_fail(user, volume, run_id)
    assert [attempt["fault"]["rank"] for attempt in ended["attempts"]] == [1, 1]
    check_evidence(user, run_id)
    user.rankup("results", run_id, "-o", tmp_path / "out", check=True)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["fail-0", "fail-1"]
    assert (volume / ".rankup/history" / run_id).is_dir()
    user.rankup("rm", run_id, "--history", check=True)
    assert not (volume / ".rankup/history" / run_id).exists()
    until(lambda: not leftovers(cluster), "everything to go")
