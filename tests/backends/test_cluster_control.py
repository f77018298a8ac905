"""Ending runs: by `stop`, by signals, and where the nodes cannot end themselves."""

import json
import os
import pty
import signal

import pytest

import rankup
from support.cluster import until
from support.jobs import (
    SLEEPER,
    detached,
    job_file,
    leftovers,
    live_pods,
    pods_of,
    read_until,
    status,
    wait_for_output,
)


def test_exec_stacks_and_stop_on_a_running_gang(cluster, tmp_path):
    script = (
        "import signal, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: (print('saved'), sys.exit()))\n"
        "def training_loop(): print('up'); time.sleep(600)\n"
        "training_loop()"
    )
    user = cluster.limited
    run_id = detached(user, job_file(tmp_path, retries=2, command=["python", "-c", script]))
    wait_for_output(cluster, run_id, "]: up", 2)
    inside = user.rankup(
        "exec",
        "t",
        "--rank",
        1,
        "--",
        "sh",
        "-c",
        "hostname; echo $NODE_RANK $RANKUP_ATTEMPT; cat; exit 5",
        input="typed",
    )
    assert (inside.returncode, inside.stdout) == (5, f"{run_id}-1\n1 0\ntyped")
    stacks = rankup.attach(run_id, kubeconfig=user.kubeconfig).stacks()
    assert {rank: "training_loop" in dump for rank, dump in stacks.items()} == {0: True, 1: True}
    assert json.loads(user.rankup("stop", "t", "--format", "json", check=True).stdout)["state"] == "stopped"
    assert live_pods(cluster) == []
    assert user.rankup("logs", run_id).stdout.count("]: saved") == 2
    assert "is not running" in user.rankup("exec", "t", "--", "true").stderr


def test_stop_without_an_agent_still_signals_and_keeps_logs(cluster, tmp_path):
    run_id = detached(cluster.limited, job_file(tmp_path, supervise=False, command=SLEEPER))
    wait_for_output(cluster, run_id, "up\n", 2)
    cluster.limited.rankup("stop", run_id, check=True)
    assert (live_pods(cluster), status(cluster, run_id)["state"]) == ([], "stopped")
    assert cluster.rankup("logs", run_id).stdout.count("saved") == 2


def test_stop_ends_half_a_gang_for_good(cluster, tmp_path):
    one_host = {"kubernetes.io/hostname": "node-4"}
    port = {"spec": {"containers": [{"name": "main", "ports": [{"containerPort": 19876, "hostPort": 19876}]}]}}
    run_id = detached(cluster.limited, job_file(tmp_path, node_selector=one_host, pod=port, retries=3))
    until(lambda: sorted(pod["status"]["phase"] for pod in pods_of(cluster, run_id)) == ["Pending", "Running"])
    assert status(cluster, run_id)["state"] == "pending"
    cluster.limited.rankup("stop", run_id, check=True)
    until(lambda: not live_pods(cluster))
    assert cluster.get("job", run_id)["spec"]["suspend"]
    assert status(cluster, run_id)["state"] == "stopped"


def test_an_attached_failure_ends_unsupervised_survivors(cluster, tmp_path):
    path = job_file(tmp_path, supervise=False, command=f"[ $NODE_RANK = 1 ] && exit 7; {SLEEPER}")
    done = cluster.limited.rankup("run", path)
    assert (done.returncode, live_pods(cluster)) == (1, [])
    assert "exited with code 7" in done.stderr
    assert status(cluster, "t")["exit_code"] == 7


def test_names_stand_for_the_newest_run_but_never_for_what_to_destroy(cluster, tmp_path):
    path = job_file(tmp_path, node_selector={"no": "such-node"})
    older, newer = detached(cluster, path, "--id", "zzz"), detached(cluster, path, "--id", "aaa")
    assert status(cluster, "t")["id"] == newer
    for verb in ("stop", "rm"):
        refused = cluster.rankup(verb, "t")
        assert (refused.returncode, "give an id: aaa, zzz" in refused.stderr) == (2, True)
    assert "did you mean zzz?" in cluster.rankup("status", "zzzz").stderr
    cluster.rankup("rm", newer, check=True)
    assert {name.split("/")[1][:3] for name in leftovers(cluster)} == {older}


def test_without_a_terminal_a_signal_leaves_a_waiter_but_stops_the_submitter(cluster, tmp_path):
    with cluster.start_rankup("run", job_file(tmp_path, command=SLEEPER)) as submitter:
        read_until(submitter.stdout, "]: up"), read_until(submitter.stdout, "]: up")
        with cluster.start_rankup("wait", "t") as waiter:
            read_until(waiter.stdout, "]: up")
            waiter.send_signal(signal.SIGTERM)
            assert waiter.wait(60) == 130
        assert status(cluster, "t")["state"] == "running"
        submitter.send_signal(signal.SIGINT)
        submitter.send_signal(signal.SIGTERM)
        assert submitter.stdout.read().count("]: saved") == 2
        assert submitter.wait(60) == 130
    assert (live_pods(cluster), status(cluster, "t")["state"]) == ([], "stopped")


@pytest.mark.parametrize(("answer", "state"), [("d", "running"), ("Stop", "stopped")])
def test_on_a_terminal_ctrl_c_asks(cluster, tmp_path, answer, state):
    keyboard, terminal = pty.openpty()
    path = job_file(tmp_path, nodes=1, command=SLEEPER)
    with cluster.start_rankup("run", path, stdin=terminal, stderr=terminal) as process:
        os.close(terminal)
        read_until(process.stdout, "]: up")
        for typed in ("c", answer):
            process.send_signal(signal.SIGINT)
            screen = b""
            while b"[d]etach, [s]top or [c]ontinue?" not in screen:
                screen += os.read(keyboard, 4096)
            os.write(keyboard, f"{typed}\n".encode())
            if typed == "c":
                assert status(cluster, "t")["state"] == "running"
        assert process.wait(60) == 130
    os.close(keyboard)
    assert status(cluster, "t")["state"] == state
