"""Real PyTorch under the probe. The four runs mostly sleep, and so share the minute that a verdict takes."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import rankup
from support.cluster import RANKUP, until
from support.local import events, output, python, start
from support.testbed import run as execute
from support.training import Training

WATCHED = {"nodes": 2, "procs": 1, "stall_timeout": "auto"}
FLAGS = {"printing": [], "gil": [], "pausing": ["--pause=save", "--pause-seconds=55", "--pause-every=30"]}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def begin(name):
        training = Training(tmp_path_factory.mktemp(name), *FLAGS.get(name, ["--slow-rank=1"]))
        run = training.start(**WATCHED)
        training.await_steps(30)
        if name in ("printing", "gil"):
            training.hang(1, name)
        return training, run

    names = [*FLAGS, "slow"]
    with ThreadPoolExecutor(2) as pool:
        begun = dict(zip(names, pool.map(begin, names), strict=True))
    yield begun
    for _, run in begun.values():
        run.remove()


@pytest.mark.parametrize("how", ["printing", "gil"])
def test_a_hang_is_laid_to_the_rank_that_never_joined_with_its_stack(runs, how):
    _, run = runs[how]
    fault = run.wait(200).fault
    assert (fault["reason"], fault["rank"], fault["at"]) == ("stall", 1, 1)
    diagnosis = rankup.why(run)
    assert (diagnosis.cause, diagnosis.first_rank) == ("slow-rank-timeout", 1)
    assert "in next_batch" in str([group.frames for group in diagnosis.stacks if group.ranks == (1,)])


def test_a_first_long_save_on_rank_0_is_no_hang_and_no_straggler(runs):
    training, run = runs["pausing"]
    training.await_steps(31)
    assert (run.status().state, run.status().stragglers) == ("running", ())


def test_a_straggler_is_named_in_status_why_and_the_report(runs):
    _, run = runs["slow"]
    (slow,) = until(lambda: run.status().stragglers, "a straggler", 200)
    assert (slow.rank, slow.node, slow.slowdown) == (1, 1, pytest.approx(1.2, abs=0.1))
    diagnosis = rankup.why(run)
    assert (diagnosis.cause, diagnosis.first_rank) == ("straggler", 1)
    assert "rank 1 on node 1 is" in rankup.html_report(run)
    shown = until(
        lambda: json.loads(execute([RANKUP, "status", "--local", run.id, "--format=json"]).stdout)["stragglers"]
    )
    assert (shown[0]["rank"], "straggler: rank 1" in execute([RANKUP, "status", "--local", run.id]).stdout) == (1, True)


FORKS = """
import atexit, torch, torch.distributed as dist
dist.init_process_group("gloo")
for epoch in range(15):
    for batch in torch.utils.data.DataLoader(range(4), num_workers=2):
        dist.all_reduce(batch)
    if os.fork() == 0:
        atexit._run_exitfuncs()  # with sys.exit, gloo itself would wait for threads that the child lacks
        os._exit(0)
    os.wait()
    time.sleep(0.1)
print("trained")
"""


def test_forked_loaders_that_exit_leave_the_rank_alone():
    run = start(python(FORKS), nodes=1, launcher="direct", stall_timeout="auto")
    assert (run.wait(200).state, output(run)[-1]) == ("succeeded", "trained")
    assert run.journal().last.training_from is not None


BROKEN_RECORDER = """
import torch, torch.distributed as dist
def broken(*arguments):
    raise RuntimeError("this release has changed")
torch._C._distributed_c10d._dump_fr_trace_json = broken
dist.init_process_group("gloo")
time.sleep(2)
print("trained")
"""


def test_a_recorder_that_raises_costs_nothing():
    run = start(python(BROKEN_RECORDER), nodes=1, launcher="direct", stall_timeout="auto")
    assert (run.wait(200).state, output(run)[-1], events(run, "notice")) == ("succeeded", "trained", [])
