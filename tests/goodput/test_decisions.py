"""Hangs, stragglers and NaN, as pure decisions."""

import random
import re
from dataclasses import replace

import pytest

from rankup.agent.gang import hangs, stragglers
from rankup.agent.gang.overseer import Overseer
from rankup.agent.gang.rules import Rules
from rankup.agent.hook.probe import _is_long_work
from rankup.agent.journal import Journal
from rankup.agent.monitors.nan import not_finite
from rankup.agent.monitors.pace import PaceMeter
from rankup.agent.monitors.samples import Sample
from rankup.agent.protocol.events import Fault
from rankup.agent.protocol.messages import Phase, Report
from rankup.agent.protocol.vitals import Pace, Sign, Vitals

RULES = Rules(nodes=2, retries=9, finds_hangs=True)
BEGUN = Journal("instance", 2, 2).begin(0.5, [])
TRAINS = Vitals(Sign.COLLECTIVES, training=100, is_steady=True)
WAITS, LATE = replace(TRAINS, waiting=2), replace(TRAINS, waiting=1, absent=(3,))


def reports(nodes, seconds, quiet=0, idle=None):
    stood = [replace(vitals, still=seconds, idle=seconds if idle is None else idle) for vitals in nodes]
    return {node: Report(Phase.RUNNING, 2, quiet, vitals=vitals) for node, vitals in enumerate(stood)}


def first_fault(*nodes, journal=BEGUN, is_quiet=False, idle=None):
    """The seconds of standstill after which the attempt is ended, and why."""
    overseer = Overseer(RULES)
    for seconds in range(7200):
        heard = reports(nodes, seconds, seconds * is_quiet, idle)
        now = journal.last.started + 110 + seconds
        journal = overseer.learn(journal, heard, now)
        if fault := overseer.fault(journal, heard, now):
            return seconds, fault
    return None, None


def test_the_rank_that_never_joined_is_named_although_ranks_print():
    seconds, fault = first_fault(WAITS, LATE)
    assert (seconds, fault.reason, fault.rank, fault.at) == (46, "stall", 3, 1)


def test_a_rank_that_cannot_answer_is_named_only_if_no_other_is_absent():
    assert first_fault(WAITS, replace(TRAINS, waiting=1, silent=(2,)))[1].rank == 2
    assert first_fault(WAITS, replace(TRAINS, silent=(2,), absent=(3,)))[1].rank == 3


def test_of_several_absent_ranks_none_is_singled_out():
    _, fault = first_fault(WAITS, replace(TRAINS, absent=(2, 3)))
    assert (fault.rank, fault.at, fault.message.startswith("ranks 2, 3 on node 1")) == (None, 1, True)


def test_a_functions_name_tells_long_work_from_a_whole_loop():
    long = ["save_training_state", "upload_trained_model", "evaluate_on_train_set", "save_pretrained", "autosave"]
    loops = ["train_and_evaluate", "run_training_with_checkpoints", "retrieval_loop", "main"]
    assert [name for name in long + loops if _is_long_work("/code/main.py", name)] == long


ALONE = replace(TRAINS, absent=(0, 1))
LIMITS = {
    "all wait": ((WAITS, WAITS), {}, 46),
    "the late rank spins": ((WAITS, replace(LATE, is_spinning=True)), {}, 181),
    "it is busy and holds the GIL": ((WAITS, replace(TRAINS, waiting=1, silent=(3,), is_spinning=True)), {}, 601),
    "the late rank works": ((WAITS, LATE), {"idle": 1}, None),
    "start-up": ((replace(WAITS, is_steady=False), replace(LATE, is_steady=False)), {}, 601),
    "none waits, and they print": ((ALONE, ALONE), {}, None),
    "none waits, and none prints": ((ALONE, ALONE), {"is_quiet": True}, 601),
    "only metrics show, on one node": ((Vitals(Sign.METRICS, training=9), Vitals(Sign.OUTPUT)), {}, 601),
    "only output shows": ((Vitals(Sign.OUTPUT), Vitals(Sign.OUTPUT)), {"is_quiet": True}, 601),
    "a node says nothing of its ranks": ((WAITS,), {}, None),
}


@pytest.mark.parametrize(("nodes", "options", "seconds"), LIMITS.values(), ids=LIMITS)
def test_how_long_a_standstill_may_last(nodes, options, seconds):
    assert first_fault(*nodes, **options)[0] == seconds


def test_a_pause_that_ended_makes_it_more_patient():
    overseer, journal = Overseer(RULES), BEGUN
    for now, seconds in enumerate([*range(41), 0]):
        journal = overseer.learn(journal, reports((WAITS, LATE), seconds), 1000 + now)
    assert first_fault(WAITS, LATE, journal=journal)[0] == 3 * 40 + 1


def test_a_slow_start_makes_it_more_patient_with_the_next():
    slow = BEGUN.amend_last(replace(BEGUN.last, training_from=500.5, ended=900))
    starting = replace(WAITS, is_steady=False, training=None)
    assert first_fault(starting, starting, journal=slow.begin(901, []))[0] == 1501


@pytest.mark.parametrize(("blamed_before", "seconds"), [(3, 91), (2, 46)])
def test_a_stall_that_comes_back_at_one_rank_may_be_a_pause(blamed_before, seconds):
    stalled = RULES.after(BEGUN, Fault("stall", "", 1, blamed_before), 500).begin(501, [])
    assert first_fault(WAITS, LATE, journal=stalled)[0] == seconds
    assert seconds > hangs.SHORTEST


def test_it_says_once_that_it_sees_no_collectives():
    overseer = Overseer(RULES)
    for now in range(300):
        overseer.learn(BEGUN, reports([Vitals(Sign.OUTPUT)] * 2, 0), now)
    assert [line.message[:29] for line in overseer.lines] == ["the ranks show no collectives"]


def measured(chance, rank, busy, pause_at=None):
    """A rank's pace after a minute of 25 samples a second. In a pause, it is at work of its own for 30 s."""
    sample = Sample(0, 0, 0, 0, 0, True, False, False, "")
    meter = PaceMeter(rank, sample)
    for second in range(1, 90 if pause_at else 60):
        pauses = pause_at is not None and pause_at <= second < pause_at + 30
        waits = 0 if pauses else sum(chance.random() > busy for _ in range(25))
        moved_at = sample.moved_at if pauses else second
        sample = replace(
            sample, time=second, moved_at=moved_at, samples=sample.samples + 25, waits=sample.waits + waits
        )
        meter.add(sample)
    return rank // 8, meter.pace()


@pytest.mark.parametrize("ranks", [2, 4, 64])
def test_a_rank_a_fifth_slower_is_named_and_its_victims_are_not(ranks):
    chance = random.Random(ranks)
    for _ in range(20):
        paces = {rank: measured(chance, rank, 0.9 if rank == 1 else 0.75) for rank in range(ranks)}
        (found,) = stragglers.find(paces, ())
        assert (found.rank, found.slowdown) == (1, pytest.approx(1.2, abs=0.1))


@pytest.mark.parametrize(("ranks", "runs"), [(2, 100), (8, 50), (512, 2)])
def test_neither_chance_nor_a_long_save_names_anybody(ranks, runs):
    chance = random.Random(ranks)
    for _ in range(runs):
        busy = chance.uniform(0.1, 0.95)
        paces = {rank: measured(chance, rank, busy, pause_at=None if rank else 45) for rank in range(ranks)}
        assert stragglers.find(paces, ()) == ()


def test_ranks_that_are_always_inside_a_collective_say_nothing():
    assert stragglers.find({0: (0, Pace(0, 0.01, 600)), 1: (0, Pace(1, 0.04, 600))}, ()) == ()


NOT_FINITE = [
    (r"loss (\S+)", "step 3 loss nan", "nan"),
    (r"loss ([0-9.]+)", "step 3 loss NaN lr 0.1", "NaN"),
    (r"step (?P<step>\d+) loss (-?[0-9.]+)", "step 3 loss -inf", "-inf"),
    (r"lm loss: (\d\.\d+E[-+]\d+)", "lm loss: nan | grad norm: inf", "nan"),
    (r"'loss': '?([^,']+)", "{'loss': 'nan', 'grad_norm': 'nan'}", "nan"),
    (r"loss (\S+)", "loss 0.5 grad_norm inf", ""),
    (r"loss (.*)", "loss 0.5 (best inf)", ""),
    (r"loss (\S+)", "loss information: 3 nanoseconds", ""),
    (r"loss ([0-9.]+)", "loss 2.1 | number of nan iterations: 0", ""),
    (r"loss (\S+)", "INFO inference on banana", ""),
    (r"loss (\S+)", "loss nan, lr 0.1", "nan"),
    (r"loss ([0-9.]+)", "loss nan val_loss 2.3", "nan"),
    (r"loss[=: ]+([0-9.]+)", "best_loss=inf loss=2.31", ""),
    (r"loss[=: ]+([0-9.]+)", "resuming: epoch=0 best_loss=inf", ""),
    (r"loss (\S+)", "loss NaN/Inf check enabled", ""),
    (r"loss ([0-9.]+)", "loss NaN/Inf check enabled", ""),
    (r"loss=(\S+)", "loss=cross_entropy,max_norm=inf", ""),
    (r"loss\D*([\d.]+)", "loss (nan safe mean): 2.31", ""),
]


@pytest.mark.parametrize(("pattern", "line", "word"), NOT_FINITE)
def test_only_the_metrics_own_value_counts_as_not_finite(pattern, line, word):
    assert not_finite(re.compile(pattern), line) == word
