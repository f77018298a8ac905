"""Where the time went, from a journal and printed steps."""

import random
from dataclasses import replace

import pytest

from rankup.agent.journal import Attempt, Journal, Seat, Straggler, Verdict
from rankup.agent.protocol.events import Fault
from rankup.runs import LogLine, NodeStatus, Record, Status
from rankup.runs.account import timestamp
from rankup.runs.lines import gap_line
from rankup.tools.goodput.model import measure
from rankup.tools.results.metrics import MetricReader, Point, Series

ZERO = 1_800_000_000
RECORD = Record(nodes=2, metrics={"loss": r"(?P<step>\d+) (\S+)"})
SEATS = (Seat(0, "a", "host-a"), Seat(1, "b", "host-b"))
HANG = Fault("stall", "no rank has printed")


def attempt(number, started, ended, fault=None, seats=(), **times):
    times = {name: ZERO + time for name, time in times.items()}
    return Attempt(number, ZERO + started, seats or (SEATS if number == 0 else ()), ZERO + ended, fault, **times)


def printed(number, began, steps):
    """A step takes a second."""
    return [Point(step, 1, number, timestamp(ZERO + began + step - steps[0] + steps.step)) for step in steps]


def goodput(attempts, points=(), record=RECORD, end=None, series=None):
    end = ZERO + end if end else attempts[-1].ended
    journal = Journal("instance", 2, 1, attempts=tuple(attempts), verdict=Verdict(attempts[-1].ended))
    nodes = (NodeStatus(0, "succeeded", started=timestamp(ZERO + 100)),)
    status = Status("run", "run", "succeeded", created=timestamp(ZERO), finished=timestamp(end), nodes=nodes)
    return measure(record, status, journal, series or [Series("loss", 0, 0, list(points))])


HUNG = [attempt(0, 110, 3130, HANG), attempt(1, 3135, 5165)]
STEPS = printed(0, 130, range(10, 1801, 10)) + printed(1, 3160, range(1010, 3001, 10))


def test_each_second_has_its_kind():
    found = goodput(HUNG, STEPS)
    spent = {"queued": 100, "starting": 35, "training": 3000, "redone": 800, "detecting": 1200, "restarting": 30}
    assert (found.seconds, found.share) == (spent, pytest.approx(3000 / 5065, abs=1e-4))


def test_the_advice_comes_with_figures_and_the_largest_gain_first():
    hang, checkpoint = goodput(HUNG, STEPS).advice
    assert hang.startswith("Set `stall_timeout: auto`: 1 hang went on for 20m. That would have saved up to 19m15s")
    # The root of 2 * 30 s * 3800 s.
    assert checkpoint.startswith("Write a checkpoint every 7m57s (Young and Daly: a fault every 1h3m")


def test_with_no_step_the_collectives_tell_and_redone_is_unknown():
    attempts = [
        attempt(0, 110, 3130, HANG, training_from=130, training_until=1930),
        attempt(1, 3135, 5165, training_from=3160, training_until=5160),
    ]
    found = goodput(attempts)
    assert (found.seconds["redone"], found.seconds["training"], found.seconds["detecting"]) == (None, 3800, 1200)
    assert "count as training" in found.notes[0]


def test_a_step_that_starts_again_in_each_epoch_is_not_taken_for_lost_work():
    attempts = [
        attempt(0, 110, 3130, Fault("exit", ""), training_from=130, training_until=3130),
        attempt(1, 3135, 4160, training_from=3160, training_until=4160),
    ]
    epochs = [(0, 130), (0, 1130), (0, 2130), (1, 3160)]
    found = goodput(attempts, [point for number, began in epochs for point in printed(number, began, range(1, 1001))])
    assert (found.seconds["redone"], found.seconds["training"]) == (None, 4000)
    assert "falls within an attempt" in found.notes[0]


@pytest.mark.parametrize(("first_lines", "notes"), [((), 1), ((1, 2, 3), 0)])
def test_training_whose_log_was_rotated_away_is_still_training(first_lines, notes):
    reader = MetricReader(RECORD.metrics)
    for step in [*first_lines, *range(9001, 10001)]:
        if step == 9001:
            reader.feed(gap_line("rotated away", node=0))
        reader.feed(LogLine(f"{step} 0.5", 0, 0, time=timestamp(ZERO + 130 + step)))
    found = goodput([attempt(0, 110, 10130, training_from=130, training_until=10130)], series=reader.series())
    assert (found.seconds["training"], len(found.notes)) == (10000, notes)


def test_the_wait_after_a_preemption_is_not_paid():
    again = (Seat(0, "c"), Seat(1, "d"))
    attempts = [attempt(0, 110, 200, Fault("terminated", "")), attempt(1, 905, 1000, seats=again, held_from=900)]
    found = goodput(attempts).seconds
    assert (found["queued"], found["restarting"]) == (100 + 700, 5)


def test_a_straggler_and_cold_restarts_are_priced():
    crashed = replace(attempt(0, 110, 1330, Fault("exit", "")), stragglers=(Straggler(1, 1, 1.5),))
    points = printed(0, 130, range(1, 1201)) + printed(1, 1530, range(1201, 1301))
    slow, cold = goodput([crashed, attempt(1, 1330, 1630)], points).advice
    assert ("--exclude-nodes host-b" in slow, "6m40s" in slow) == (True, True)
    assert ("warm_restart" in cold, "3m20s" in cold) == (True, True)


def test_the_seconds_add_up_to_the_age_whatever_the_clocks_say():
    chance = random.Random(0)
    for _ in range(300):
        times = [chance.uniform(-50, 1000) for _ in range(9)]
        attempts = [attempt(n, *sorted(times[2 * n : 2 * n + 2]), HANG, training_from=times[8]) for n in range(3)]
        points = [p for n in range(chance.randrange(4)) for p in printed(n, times[n], range(chance.randrange(9), 20))]
        spent = [seconds or 0 for seconds in goodput(attempts, points, end=900).seconds.values()]
        assert (sum(spent), min(spent) >= 0) == (pytest.approx(900, abs=0.01), True)
