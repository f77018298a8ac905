import random
from itertools import combinations

import pytest

from rankup.tools.fabrictest.search import Trial, search, tournament


class Fleet:
    """Nodes whose pair runs at its slower member's rate, give or take a normal scatter."""

    def __init__(self, count, seed=0, noise=0.05, rates=None, links=None, dead=(), absent=(), busy=()):
        self.nodes = [f"n{index:04}" for index in range(count)]
        self.random, self.noise = random.Random(seed), noise
        self.rates, self.links = rates or {}, links or {}
        self.dead, self.absent, self.busy = set(dead), set(absent), set(busy)
        self.waves = []

    def measure(self, pairs, number):
        assert len({node for pair in pairs for node in pair}) == 2 * len(pairs), "a node is in two pairs at once"
        self.waves.append(pairs)
        return [self.trial(pair) for pair in pairs]

    def trial(self, pair):
        if busy := self.busy.intersection(pair):
            return Trial(pair, problem="no room", busy=tuple(busy))
        if absent := self.absent.intersection(pair):
            return Trial(pair, problem="never started", absent=tuple(absent))
        if self.dead.intersection(pair):
            return Trial(pair, problem="timed out")
        rate = min(self.links.get(pair, 200), *(self.rates.get(node, 200) for node in pair))
        return Trial(pair, rate * self.random.gauss(1, self.noise))

    def search(self, **options):
        findings = search([self.nodes], self.measure, **options)
        places = [*findings.good, *findings.bad, *findings.undecided, *findings.skipped]
        assert sorted(places) == self.nodes
        return findings


@pytest.mark.parametrize(("slow", "dead"), [(1, 0), (2, 0), (0, 1), (0, 0), (100, 20)])
def test_1024_nodes_with_5_percent_noise(slow, dead):
    for seed in range(10):
        fleet = Fleet(1024, seed)
        culprits = fleet.random.sample(fleet.nodes, slow + dead)
        fleet.rates, fleet.dead = dict.fromkeys(culprits[:slow], 120), set(culprits[slow:])
        findings = fleet.search()
        assert sorted(findings.bad) == sorted(culprits)
        assert (findings.bad_links, findings.undecided) == ({}, {})
        assert findings.rounds == len(fleet.waves) == (2 if culprits else 1)
        assert findings.passed == (not culprits)


@pytest.mark.parametrize("count", range(3, 10))
@pytest.mark.parametrize("fault", ["rates", "dead", "absent"])
def test_any_one_node_is_named_in_two_rounds(count, fault):
    for index in range(count):
        culprit = f"n{index:04}"
        findings = Fleet(count, noise=0.01, **{fault: {culprit: 120}}).search()
        assert (list(findings.bad), findings.undecided, findings.bad_links) == ([culprit], {}, {})
        assert findings.rounds <= 2


@pytest.mark.parametrize("count", range(4, 10))
def test_any_two_slow_nodes_are_named(count):
    for culprits in combinations(Fleet(count).nodes, 2):
        findings = Fleet(count, noise=0.01, rates=dict.fromkeys(culprits, 120)).search()
        assert (tuple(findings.bad), findings.undecided) == (culprits, {})
        assert findings.rounds <= 2


def test_a_bad_link_accuses_no_node():
    link = ("n0002", "n0003")
    findings = Fleet(6, links={link: 50}).search()
    assert (findings.bad, list(findings.bad_links), findings.rounds, findings.passed) == ({}, [link], 2, False)


def test_a_passing_stumble_is_cleared_but_wrong_values_never_are():
    for stumble, links in ((Trial(("n0000", "n0001"), 50), 0), (Trial(("n0000", "n0001"), 200, "wrong", True), 1)):
        fleet = Fleet(6)
        once, usual = [stumble], fleet.trial
        fleet.trial = lambda pair, once=once, usual=usual: once.pop() if once else usual(pair)
        findings = fleet.search()
        assert (findings.bad, len(findings.bad_links)) == ({}, links)


def test_all_pairs_finds_a_link_that_two_rounds_never_use():
    link = ("n0000", "n0005")
    assert Fleet(6, links={link: 50}).search().passed
    findings = Fleet(6, links={link: 50}, rates={"n0002": 100}).search(all_pairs=True)
    assert (list(findings.bad_links), list(findings.bad), findings.rounds) == ([link], ["n0002"], 5)


@pytest.mark.parametrize("count", [2, 5, 8])
def test_a_tournament_meets_every_pair_once(count):
    nodes = Fleet(count).nodes
    assert sorted(pair for pairs in tournament(nodes) for pair in pairs) == list(combinations(nodes, 2))


@pytest.mark.parametrize("count", [2, 3, 6, 7])
def test_a_fleet_that_is_slow_everywhere_fails_and_accuses_no_one(count):
    findings = Fleet(count).search(floor=400)
    assert (findings.passed, findings.bad, len(findings.undecided)) == (False, {}, count)
    assert findings.rounds <= 2


def test_a_busy_node_is_skipped_and_its_partner_still_tested():
    findings = Fleet(6, busy={"n0000"}, rates={"n0001": 100}).search()
    assert (findings.skipped, list(findings.bad)) == ({"n0000": "became busy"}, ["n0001"])


def test_a_partner_that_drops_out_is_not_held_against_the_suspect():
    fleet = Fleet(8, rates={"n0001": 100})

    def measure(pairs, number):
        fleet.absent = {"n0002"} if number != 1 else set()
        return fleet.measure(pairs, number)

    findings = search([fleet.nodes], measure)
    assert ("n0000" in findings.good, list(findings.bad), findings.bad_links) == (True, ["n0001"], {})


def test_groups_are_neither_paired_nor_compared():
    fleet = Fleet(13)
    fast, slow, lone = fleet.nodes[:6], fleet.nodes[6:12], fleet.nodes[12:]
    fleet.rates = dict.fromkeys(slow, 20)
    findings = search([fast, slow, lone], fleet.measure)
    assert (findings.passed, list(findings.skipped), len(fleet.waves)) == (True, lone, 1)
