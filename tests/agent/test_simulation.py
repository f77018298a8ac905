"""The gang's decisions under seeded orders of faults. A failure names its seed: `World(seed, nodes).play()`."""

from collections import Counter

import pytest

from rankup.agent.gang import lead, rules
from rankup.agent.protocol.events import Reason
from rankup.runs import account
from support.simulation import FAULTS, World

SMALL = [(seed, (1, 2, 2, 3, 3, 4)[seed % 6]) for seed in range(10_000)]
LARGE = [(seed, nodes) for nodes, count in ((8, 100), (64, 20), (1000, 4)) for seed in range(count)]


def check_every_run_ends(world):
    assert not [pod.name for pod in world.pods if pod.is_alive]


def check_retries_are_counted_once(world):
    for pod in world.pods[:8]:
        journal = pod.journal
        attempts = journal.attempts
        assert [attempt.number for attempt in attempts] == list(range(len(attempts)))
        assert journal.retries_used <= world.rules.retries
        assert sum(attempt.fault is not None for attempt in attempts) <= len(world.struck)
        for attempt in attempts[:-1] if world.rules.retries else ():
            assert attempt.used_retry == (attempt.fault.reason != Reason.TERMINATED)


def check_only_the_sick_are_benched(world):
    sick = {pod.name for pod in world.pods if pod.is_sick}
    assert {seat.pod for pod in world.pods[:8] for seat in pod.journal.benched} <= sick


def outcome(world):
    """The verdict that a client reads from the pods that have ended."""
    merged = account.merge(pod.journal for pod in world.pods if pod.exit and not pod.was_preempted)
    return merged.verdict.state if merged and merged.verdict else None


def check_one_verdict(world):
    """A node that is parted from its lead, or that never met it, can only guess. The client is not misled by it."""
    ended = [pod for pod in world.pods if pod.exit and pod.journal.verdict and not pod.was_preempted]
    leads = [pod for pod in world.pods if pod.node == world.rules.lead]
    if world.starts and not any(lead.was_isolated for lead in leads):
        last_gang = [pod for pod in ended if world.starts[-1] in pod.attempts and not pod.was_isolated]
        # A lead may die with a stop on its way to it. The client that asked for the stop has marked the run.
        assert len({pod.journal.verdict.state for pod in last_gang if not pod.was_stopped}) <= 1
        if any(pod.journal.verdict.state == "succeeded" for pod in last_gang):
            assert outcome(world) == "succeeded"
    if outcome(world) == "succeeded":
        assert world.trained
    if not world.struck and not world.has_late_node:
        assert [pod.exit.code for pod in world.pods] == [0] * len(world.rules.seats)


def play(seed, nodes):
    world = World(seed, nodes)
    try:
        world.play()
        check_every_run_ends(world)
        check_retries_are_counted_once(world)
        check_only_the_sick_are_benched(world)
        check_one_verdict(world)
    except AssertionError as error:
        error.add_note(f"World({seed}, {nodes}): {world.struck}, {world.rules}")
        raise
    return world


def test_ten_thousand_orders_of_faults():
    seen = Counter()
    for seed, nodes in SMALL + LARGE:
        world = play(seed, nodes)
        seen.update(kind for _, kind, _ in world.struck)
        seen[outcome(world)] += 1
        seen["restarted"] += len(world.starts) > 1
        seen["lead replaced"] += sum(pod.node == world.rules.lead for pod in world.pods) > 1
        seen["benched"] += any(pod.journal.benched for pod in world.pods)
    wanted = (*FAULTS, "succeeded", "failed", "stopped", "restarted", "lead replaced", "benched")
    assert min(seen[name] for name in wanted) > 100, seen


def never_fence(self, fault):
    return 0


def count_no_retry(self, journal, fault, time, after=rules.Rules.after):
    ended = after(self, journal, fault, time)
    return ended.amend_last(rules.replace(ended.last, used_retry=False)) if ended.last else ended


PLANTED = {
    "a new attempt does not wait for a lost node's ranks": (lead.Lead, "_time_to_end_unseen", never_fence),
    "restarts use no retry": (rules.Rules, "after", count_no_retry),
    "the lead keeps a fault to itself": (lead.Lead, "_tell_all", lambda self, message: None),
    "the lead overlooks a sick node": (lead.Lead, "_ended_by_health", lambda self: None),
    "nothing limits the wait for a node": (rules.Rules, "longest_wait", lambda self, journal: float("inf")),
}


@pytest.mark.parametrize(("owner", "name", "bug"), PLANTED.values(), ids=PLANTED)
def test_it_catches_a_planted_bug(monkeypatch, owner, name, bug):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError):
        for seed, nodes in SMALL:
            play(seed, nodes)


def test_a_lead_that_wakes_starts_nothing_on_what_it_knew_before():
    assert len(play(17180, 2).starts) == 2
