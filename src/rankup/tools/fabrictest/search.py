"""Find the bad nodes of a fleet from measurements of pairs. Pure: the caller does the measuring.

Round one measures disjoint pairs at once. A pair that passes proves both of its nodes, so round two
gives every other node a proven partner. A node is accused only after failing twice, at least once
with a proven partner; a failure between two proven nodes belongs to their link.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import combinations

Pair = tuple[str, str]

# A pair is slow when it is this far below the healthy pairs: five times a 5% scatter.
TOLERANCE = 0.25
# Rounds past the second happen only when round one proved nobody, or a partner dropped out.
_MOST_ROUNDS = 4
# In a fleet this small two slow nodes can slow every first pair alike, which would look healthy.
_SMALL = 5


@dataclass(frozen=True)
class Trial:
    """One measurement. `problem` is any failure but slowness, which only the fleet can judge."""

    pair: Pair
    busbw: float | None = None
    problem: str | None = None
    corrupt: bool = False  # wrong values, which no later success excuses
    absent: tuple[str, ...] = ()  # nodes on which the test never started
    busy: tuple[str, ...] = ()  # nodes that other work took meanwhile


@dataclass(frozen=True)
class Judged:
    """A trial, the round that it was in (None for the recheck of a link), and why it failed, if it did."""

    trial: Trial
    round: int | None
    failure: str | None


@dataclass
class Findings:
    """Each node given to the search is in exactly one of `good`, `bad`, `undecided` and `skipped`."""

    good: list[str] = field(default_factory=list)
    bad: dict[str, str] = field(default_factory=dict)
    undecided: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    bad_links: dict[Pair, str] = field(default_factory=dict)
    trials: list[Judged] = field(default_factory=list)
    rounds: int = 0

    @property
    def passed(self) -> bool:
        return bool(self.good) and not (self.bad or self.undecided or self.bad_links)


# Measures pairs that share no node at the same time; told the round's number, or None for a recheck.
Measure = Callable[[list[Pair], int | None], list[Trial]]


def waves(pairs: Iterable[Pair]) -> list[list[Pair]]:
    """Split pairs into batches in which no node appears twice."""
    batches: list[list[Pair]] = []
    taken: dict[str, int] = defaultdict(int)  # a bit for each batch that the node is in
    for a, b in pairs:
        used = taken[a] | taken[b]
        # The lowest bit that is not set: the first batch that holds neither node.
        index = (~used & (used + 1)).bit_length() - 1
        if index == len(batches):
            batches.append([])
        batches[index].append((a, b))
        taken[a] |= 1 << index
        taken[b] |= 1 << index
    return batches


def tournament(nodes: Sequence[str]) -> list[list[Pair]]:
    """Every pair once, in N-1 rounds (N if odd): one seat stays while the others rotate."""
    seats: list[str | None] = [*nodes, None] if len(nodes) % 2 else [*nodes]
    rounds = []
    for _ in range(len(seats) - 1):
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        rounds.append([_pair(a, b) for a, b in facing if a and b])
        seats.insert(1, seats.pop())
    return rounds


def _pair(a: str, b: str) -> Pair:
    return (a, b) if a < b else (b, a)


class _Fleet:
    """Nodes that can reach each other and ought to be equally fast."""

    def __init__(self, nodes: Sequence[str], floor: float | None, tolerance: float, all_pairs: bool) -> None:
        self.nodes = list(nodes)
        self.floor = floor
        self.tolerance = tolerance
        self.schedule = tournament(nodes) if all_pairs else None
        self.exhaustive = all_pairs
        self.trials: list[tuple[int | None, Trial]] = []
        self.busy: set[str] = set()
        self.reference: float | None = None

    def record(self, trials: list[Trial], number: int | None) -> None:
        self.busy.update(node for trial in trials for node in trial.busy)
        self.trials += [(number, trial) for trial in trials if not trial.busy]
        # Later rounds have the network more to themselves, so they do not raise the bar for the first.
        if number and (self.reference is None or self.exhaustive or not self.proven()):
            figures = sorted((t.busbw for _, t in self.trials if t.busbw and not t.problem), reverse=True)
            if figures:
                # The median of the fastest cluster: the plain one is wrong once most pairs are slow.
                top = figures[len(figures) // 10]
                self.reference = statistics.median(f for f in figures if f >= top * (1 - self.tolerance))

    def failure(self, trial: Trial) -> str | None:
        if trial.problem or trial.busbw is None:
            return trial.problem or "no figure"
        if self.reference and trial.busbw < self.reference * (1 - self.tolerance):
            share = trial.busbw / self.reference
            return f"{trial.busbw:.4g} GB/s, {share:.0%} of the healthy pairs' {self.reference:.4g}"
        if self.floor and trial.busbw < self.floor:
            return f"{trial.busbw:.4g} GB/s, below the pass mark of {self.floor:g}"
        return None

    def proven(self) -> set[str]:
        return {node for _, trial in self.trials if not self.failure(trial) for node in trial.pair}

    def links(self) -> dict[Pair, str | None]:
        """Each measured pair's failure. A recheck that passes clears it, unless values were wrong."""
        links: dict[Pair, str | None] = {}
        for _, trial in sorted(self.trials, key=lambda entry: entry[1].corrupt):
            links[trial.pair] = self.failure(trial)
        return links

    def accused(self) -> dict[str, str]:
        proven = self.proven()
        absent = {trial.pair: trial.absent for _, trial in self.trials}
        passes: dict[str, int] = defaultdict(int)
        failures: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for pair, failure in self.links().items():
            for node, partner in (pair, pair[::-1]):
                if failure is None:
                    passes[node] += 1
                elif absent[pair] != (partner,):  # a partner's absence says nothing about this node
                    failures[node].append((partner, failure))
        accused = {}
        for node, failed in failures.items():
            telling = [(partner, why) for partner, why in failed if partner in proven]
            enough = len(failed) > 1 or len(self.nodes) - len(self.busy) < 3
            if enough and len(telling) > passes[node] and node not in self.busy:
                accused[node] = f"with {telling[-1][0]}: {telling[-1][1]}"
        return accused

    def next_round(self, number: int) -> list[Pair]:
        nodes = [node for node in self.nodes if node not in self.busy]
        if self.schedule is not None:
            planned = self.schedule[number - 1] if number <= len(self.schedule) else []
            return [pair for pair in planned if self.busy.isdisjoint(pair)]
        if len(nodes) < 2 or number > _MOST_ROUNDS:
            return []
        if number == 1:
            pairs = [_pair(a, b) for a, b in zip(nodes[::2], nodes[1::2], strict=False)]
            return [*pairs, _pair(nodes[-2], nodes[-1])] if len(nodes) % 2 else pairs
        proven, tried = self.proven(), self.links()
        unsure = not proven or (self.floor is None and proven.issuperset(nodes))
        if number == 2 and unsure and len(nodes) <= _SMALL:
            self.exhaustive = True
            pairs = [_pair(a, b) for a, b in combinations(nodes, 2)]
        elif proven - self.busy:
            pairs = self._with_proven_partners(nodes, proven)
        else:
            shifted = [*nodes[1:], nodes[0]] if number == 2 else []
            pairs = [_pair(a, b) for a, b in zip(shifted[::2], shifted[1::2], strict=False)]
        return [pair for pair in pairs if pair not in tried]

    def _with_proven_partners(self, nodes: list[str], proven: set[str]) -> list[Pair]:
        accused, tried = self.accused(), self.links()
        unreliable = {node for _, trial in self.trials for node in trial.absent}
        partners = [node for node in nodes if node in proven and node not in unreliable]
        suspects = [node for node in nodes if node not in proven and node not in accused]
        pairs = []
        for turn, suspect in enumerate(suspects):
            choices = (partners[(turn + step) % len(partners)] for step in range(len(partners)))
            if partner := next((p for p in choices if _pair(suspect, p) not in tried), None):
                pairs.append(_pair(suspect, partner))
        return pairs

    def doubtful_links(self) -> dict[Pair, str]:
        good = self.proven() - set(self.accused())
        measured = {trial.pair for _, trial in self.trials if not trial.absent}
        failed = {pair: why for pair, why in self.links().items() if why and pair in measured}
        return {pair: why for pair, why in failed.items() if good.issuperset(pair)}

    def report(self, findings: Findings) -> None:
        proven, accused = self.proven(), self.accused()
        last = {node: why for pair, why in self.links().items() if why for node in pair}
        for node in self.nodes:
            if node in accused:
                findings.bad[node] = accused[node]
            elif node in proven:
                findings.good.append(node)
            elif node in last:
                findings.undecided[node] = last[node]
            else:
                findings.skipped[node] = "became busy" if node in self.busy else "no partner to test it with"
        findings.bad_links.update(self.doubtful_links())
        findings.trials += [Judged(trial, number, self.failure(trial)) for number, trial in self.trials]


def search(
    groups: Sequence[Sequence[str]],
    measure: Measure,
    *,
    floor: float | None = None,
    tolerance: float = TOLERANCE,
    all_pairs: bool = False,
) -> Findings:
    """Search every group side by side. Nodes are paired and compared only within their group.

    `floor` is the least GB/s that passes; without one, a fleet that is slow everywhere looks healthy.
    """
    fleets = [_Fleet(group, floor, tolerance, all_pairs) for group in groups]
    findings = Findings()

    def play(plans: list[list[Pair]], number: int | None) -> None:
        pairs = [pair for plan in plans for pair in plan]
        trials = {trial.pair: trial for wave in waves(pairs) for trial in measure(wave, number)}
        for fleet, plan in zip(fleets, plans, strict=True):
            fleet.record([trials[pair] for pair in plan], number)

    longest = _MOST_ROUNDS
    if all_pairs:
        longest = max([longest, *map(len, groups)])
    for number in range(1, longest + 1):
        plans = [fleet.next_round(number) for fleet in fleets]
        if any(plans):
            findings.rounds += 1
        play(plans, number)
    play([list(fleet.doubtful_links()) for fleet in fleets], None)
    for fleet in fleets:
        fleet.report(findings)
    findings.trials.sort(key=lambda judged: (judged.round is None, judged.round or 0))
    return findings
