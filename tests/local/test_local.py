"""Local runs, which exercise the same node script and agent as pods do."""

import json
import os
import signal
import subprocess
from datetime import datetime, timedelta

import pytest

from rankup import Job
from rankup.backends.local.fit import fit
from support.cluster import RANKUP, until
from support.local import alive, events, output, pids, python, start

AWKWARD = ["two words", "it's", 'say "hi"', "line\nbreak", "a;b", "é語", "$(X)", "", "*", "back\\slash"]


@pytest.mark.parametrize(
    "launcher", ["torchrun", "mpirun", "mpirun+torchrun", "none", pytest.param("deepspeed", marks=pytest.mark.slow)]
)
def test_arguments_and_variables_reach_every_rank_unchanged(launcher, tmp_path):
    source = "import json; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    env = {f"V{index}": text.replace("$", "$$") for index, text in enumerate(AWKWARD)}
    env |= {"EXPANDED": "$V1:$$(X)", "CACHE": "/tmp/$LOCAL_RANK", "API_TOKEN": "not-for-logs"}
    setup = "source /dev/null\nexport FROM_SETUP=node-$NODE_RANK"
    run = start([*python(source), *AWKWARD], launcher=launcher, procs=2, env=env, setup=setup, workdir=str(tmp_path))
    assert run.wait(120).state == "succeeded", list(map(str, run.logs()))
    each = 1 if launcher == "none" else 2
    for rank in range(2 * each):
        [(arguments, got)] = map(json.loads, output(run, rank))
        assert arguments == [got[f"V{index}"] for index in range(len(AWKWARD))] == AWKWARD
        expected = {"EXPANDED": "it's:$(X)", "FROM_SETUP": f"node-{rank // each}", "API_TOKEN": "not-for-logs"}
        expected |= {"NNODES": "2", "NODE_RANK": str(rank // each), "MASTER_ADDR": "127.0.0.1", "PWD": str(tmp_path)}
        if launcher != "none":
            expected |= {"RANK": str(rank), "LOCAL_RANK": str(rank % 2), "WORLD_SIZE": "4", "CACHE": f"/tmp/{rank % 2}"}
        assert {name: got.get(name) for name in expected} == expected


def test_mpi_ranks_reach_each_other():
    source = "from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank))"
    run = start(python(source), launcher="mpirun", procs=2)
    assert (run.wait(120).state, output(run)) == ("succeeded", ["6"] * 4)


def test_a_failed_rank_is_named_and_leaves_no_process(tmp_path):
    command = f"""
        trap '' TERM; setsid sleep 600 & echo $!; echo $$; touch {tmp_path}/$RANK
        [ $RANK = 3 ] || exec sleep 600
        until [ $(ls {tmp_path} | wc -l) = 4 ]; do sleep 0.1; done; exit 7"""
    run = start(command, launcher="mpirun", procs=2)
    status = run.wait(120)
    assert (status.state, status.exit_code, status.fault["rank"], status.fault["at"]) == ("failed", 7, 3, 1)
    until(lambda: not any(map(alive, pids(run, 8))), "every process to end", 20)


def test_a_cause_outranks_a_consequence_that_exits_first():
    run = start('[ $NODE_RANK = 1 ] && sleep 0.7 && exit 9; echo "Connection closed by peer"; exit 1')
    assert (run.wait(60).fault["rank"], run.status().exit_code) == (1, 9)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_command_leaves_no_process(number):
    command = [RANKUP, "run", "--local", "--nodes=2", "--launcher=mpirun", "--", "sh", "-c", "echo $$; sleep 600"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as process:
        ranks = [int(process.stdout.readline().split()[-1]) for _ in range(2)]
        process.send_signal(number)
        assert process.wait(60) == (-number if number == signal.SIGKILL else 130)
    until(lambda: not any(map(alive, ranks)), "the ranks to end", 30)


@pytest.mark.parametrize("launcher", ["none", "mpirun"])
def test_stop_gives_the_ranks_time_to_checkpoint(launcher):
    """mpirun alone would kill them a second after its own SIGTERM."""
    source = "signal.signal(15, lambda *_: (time.sleep(4), print('saved'), sys.exit(0))); print(0); time.sleep(600)"
    run = start(python(source), launcher=launcher)
    pids(run, 2)
    run.stop()
    assert (run.wait(60).state, output(run).count("saved")) == ("stopped", 2)


@pytest.mark.parametrize("launcher", ["none", "mpirun"])
def test_retries_restart_the_whole_gang_though_the_survivor_hangs(launcher):
    command = """echo $RANKUP_ATTEMPT; [ $RANKUP_ATTEMPT = 2 ] && exit
        [ $NODE_RANK = 0 ] && exec sleep 600; sleep 1; kill -KILL $$"""
    run = start(command, launcher=launcher, retries=2)
    assert (run.wait(120).state, run.status().attempt) == ("succeeded", 2)
    assert output(run, 0) == output(run, 1) == ["0", "1", "2"]


def test_what_setup_leaves_running_serves_every_attempt_and_ends_with_the_run():
    command = "sleep 0.5; grep -q ') S' /proc/$HELPER/stat && echo $HELPER && [ $RANKUP_ATTEMPT = 1 ]"
    run = start(command, launcher="mpirun", setup="sleep 600 & export HELPER=$!", retries=1)
    assert run.wait(120).state == "succeeded"
    until(lambda: not any(map(alive, pids(run, 2))), "the helpers to end", 20)


def test_retries_run_out():
    run = start("exit 3", retries=2)
    assert (run.wait(60).state, run.status().attempt, run.status().exit_code) == ("failed", 2, 3)


SLEEPER = "def wait_here():\n print(os.getpid()); time.sleep(600)\nwait_here()"


def test_stacks_are_taken_without_ending_the_ranks():
    run = start(python(SLEEPER))
    ranks = pids(run, 2)
    assert {rank: "wait_here" in text for rank, text in run.stacks().items()} == {0: True, 1: True}
    assert all(map(alive, ranks))
    run.stop()
    assert run.wait(60).state == "stopped"


def test_the_image_s_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    run = start(python(""), nodes=1, env={"PYTHONPATH": str(tmp_path)})
    assert (run.wait(60).state, output(run)) == ("succeeded", ["theirs"])


def test_a_stall_records_the_stacks_then_restarts():
    run = start(python(SLEEPER), stall_timeout="2s", retries=1)
    assert (run.wait(120).fault["reason"], run.status().attempt) == ("stall", 1)
    recorded = [
        (e["attempt"], rank) for e in events(run, "stacks") for rank, text in e["stacks"].items() if "wait_here" in text
    ]
    assert sorted(recorded) == [(0, "0"), (0, "1"), (1, "0"), (1, "1")]


def test_one_talking_rank_is_no_stall_but_the_timeout_ends_it_for_good():
    command = "[ $NODE_RANK = 0 ] && exec sleep 600; while :; do echo; sleep 0.1; done"
    run = start(command, stall_timeout="3s", timeout="5s", retries=3)
    assert (run.wait(60).fault["reason"], run.status().attempt) == ("timeout", 0)


def test_what_setup_leaves_printing_hides_no_stall():
    run = start("sleep 600", setup="while :; do echo busy; sleep 0.1; done &", stall_timeout="2s")
    assert run.wait(60).fault["reason"] == "stall"


def test_attempts_that_die_young_are_held_back():
    run = start("exit 3", retries=3, nodes=1)
    attempts = run.wait(120).attempts
    assert [event["seconds"] for event in events(run, "pausing")] == [2, 4]
    assert datetime.fromisoformat(attempts[3].started) - datetime.fromisoformat(attempts[2].ended) >= timedelta(
        seconds=4
    )


@pytest.mark.parametrize(("grace", "saved"), [({}, 0), ({"grace": {"fault": "30s"}}, 1)])
def test_grace_lets_a_survivor_finish_its_checkpoint(grace, saved, tmp_path):
    command = f"""
        [ $NODE_RANK = 1 ] && {{ until [ -e {tmp_path}/up ]; do sleep 0.1; done; exit 5; }}
        trap 'sleep 6; echo saved; exit' TERM; touch {tmp_path}/up; sleep 600 & wait"""
    run = start(command, **grace)
    assert (run.wait(60).exit_code, output(run).count("saved")) == (5, saved)


def test_a_stopped_rank_is_found():
    run = start("echo $$; exec sleep 600", env={"RANKUP_FROZEN_AFTER": "4s"})
    pids(run, 2)
    os.kill(int(output(run, 1)[0]), signal.SIGSTOP)
    assert (run.wait(60).fault["reason"], run.status().fault["rank"]) == ("frozen", 1)


SETUP_FAULTS = {
    "setup fails": ({"setup": "[ $NODE_RANK = 0 ]\necho fine"}, "setup", "set-up exited with code 1 on node 1"),
    "setup hangs": ({"setup": "[ $NODE_RANK = 0 ] || sleep 600", "start_timeout": "2s"}, "start-timeout", "node 1"),
    "no launcher": ({"launcher": {"path": "/no/torchrun"}}, "setup", "/no/torchrun is not on PATH"),
}


@pytest.mark.parametrize(("fields", "reason", "said"), SETUP_FAULTS.values(), ids=SETUP_FAULTS)
def test_a_node_that_cannot_start_ends_the_run(fields, reason, said):
    run = start("echo ran", retries=2, **fields)
    assert (run.wait(60).fault["reason"], output(run)) == (reason, [])
    assert [line for line in run.logs() if said in line.text]


def test_output_keeps_whole_lines():
    source = r"sys.stdout.buffer.write(b'x' * 10_000_000 + b'\n\xff\n[rank0]: once\n\nno end')"
    run = start(python(source), nodes=1)
    run.wait(60)
    assert output(run) == ["x" * 10_000_000, "\ufffd", "once", "", "no end"]


SHRUNK = {
    "no GPU": ({"nodes": 16, "machine": "p5.48xlarge"}, 0, (4, 1, [[]] * 4)),
    "no GPU, two nodes": ({"nodes": 2, "machine": "p5.48xlarge"}, 0, (2, 2, [[], []])),
    "four GPUs": ({"nodes": 2, "machine": "p5.48xlarge"}, 4, (2, 2, [["0", "1"], ["2", "3"]])),
    "one GPU": ({"nodes": 2, "gpus": 2}, 1, (1, 1, [["0"]])),
}


@pytest.mark.parametrize(("fields", "gpus", "expected"), SHRUNK.values(), ids=SHRUNK)
def test_a_job_is_shrunk_to_the_machine_and_says_so(fields, gpus, expected):
    fitted = fit(Job(**fields), [str(index) for index in range(gpus)], cpus=2)
    assert (fitted.job.nodes, fitted.job.procs, fitted.devices) == expected
    assert f"running {expected[0]} x {expected[1]} ranks" in fitted.notes[0].message
