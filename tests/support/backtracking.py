"""Find text on which a regular expression's work grows faster than the text.

`re` does not say how much work it did, and a clock is no test. So the pattern's own parse tree is matched here the
way `re` matches it, by backtracking, and the steps are counted. The texts come from the pattern too: each leads up
to one of its repeats, goes round many times, and then stops short of a match.
"""

import re
import string
from dataclasses import dataclass
from itertools import groupby, islice
from re import _compiler, _parser
from typing import Any

ROUNDS = 12
MOST_STEPS = 200_000
# A bound such as {0,500} keeps the work linear, but only on text longer than is tried here. So it is scaled down.
SCALED_BOUND = 4
_ALPHABET = "a0 \n-A" + string.printable + "\x1b"
_ENDINGS = ("", "\0\n\0")


class TooManySteps(Exception):
    pass


@dataclass
class Trial:
    text: str
    steps: int = 0

    def step(self):
        self.steps += 1
        if self.steps > MOST_STEPS:
            raise TooManySteps


# Each part of a pattern has three methods:
# - `ends` yields where the part can end when it starts at `at`, in the order in which `re` tries them;
# - `examples` gives short texts that it matches;
# - `loops` yields, for each unbounded repeat within it, the text that leads there and the text of one round.


@dataclass
class Atom:
    """Literal text, a class of characters, an anchor or a look behind. None of them backtracks."""

    pattern: re.Pattern
    written: str = ""

    def ends(self, trial, at):
        trial.step()
        if found := self.pattern.match(trial.text, at):
            yield found.end()

    def examples(self):
        if self.written:
            return [self.written]
        return list(islice((char for char in _ALPHABET if self.pattern.fullmatch(char)), 5)) or [""]

    def loops(self):
        return []


@dataclass
class Row:
    parts: list

    def ends(self, trial, at, index=0):
        if index == len(self.parts):
            yield at
            return
        for end in self.parts[index].ends(trial, at):
            yield from self.ends(trial, end, index + 1)

    def examples(self):
        return ["".join(part.examples()[0] for part in self.parts)]

    def loops(self):
        before = ""
        for part in self.parts:
            for lead, one_round in part.loops():
                yield before + lead, one_round
            before += part.examples()[0]


@dataclass
class Choice:
    options: list

    def ends(self, trial, at):
        for option in self.options:
            yield from option.ends(trial, at)

    def examples(self):
        return [option.examples()[0] for option in self.options]

    def loops(self):
        return [loop for option in self.options for loop in option.loops()]


@dataclass
class Repeat:
    body: Any
    least: int
    most: int
    greedy: bool

    def ends(self, trial, at):
        rounds = [(at, self.body.ends(trial, at))]  # where each round starts, and the ends that it has yet to try
        if not self.greedy and not self.least:
            yield at
        while rounds:
            start, untried = rounds[-1]
            done = len(rounds) - 1
            end = next(untried, None) if done < self.most else None
            if end is None:
                rounds.pop()
                if self.greedy and done >= self.least:
                    yield start
            elif end > start or done < self.least:
                rounds.append((end, self.body.ends(trial, end)))
                if not self.greedy and done + 1 >= self.least:
                    yield end

    def examples(self):
        return [self.body.examples()[0] * self.least]

    def loops(self):
        yield from self.body.loops()
        if self.most == _parser.MAXREPEAT:
            for one_round in filter(None, self.body.examples()):
                yield "", one_round


@dataclass
class Atomic:
    """A possessive repeat or an atomic group, which is never entered again."""

    body: Any

    def ends(self, trial, at):
        return islice(self.body.ends(trial, at), 1)

    def examples(self):
        return self.body.examples()

    def loops(self):
        return self.body.loops()


@dataclass
class LookAhead:
    body: Any
    wanted: bool

    def ends(self, trial, at):
        if any(True for _ in self.body.ends(trial, at)) == self.wanted:
            yield at

    def examples(self):
        return [""]

    def loops(self):
        return self.body.loops()


def _row(tree, flags):
    parts = []
    for is_literal, nodes in groupby(tree, key=lambda node: node[0].name == "LITERAL"):
        if is_literal:
            written = "".join(chr(code) for _, code in nodes)
            parts.append(Atom(re.compile(re.escape(written), flags), written))
        else:
            parts += [_part(node, flags) for node in nodes]
    return parts[0] if len(parts) == 1 else Row(parts)


def _part(node, flags):
    match node[0].name, node[1]:
        case "SUBPATTERN", (_, added, removed, body):
            return _row(body, (flags | added) & ~removed)
        case "BRANCH", (_, options):
            return Choice([_row(option, flags) for option in options])
        case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT" as kind, (least, most, body):
            if most != _parser.MAXREPEAT:
                most = min(most, least + SCALED_BOUND)
            repeat = Repeat(_row(body, flags), least, most, greedy=kind != "MIN_REPEAT")
            return Atomic(repeat) if kind == "POSSESSIVE_REPEAT" else repeat
        case "ATOMIC_GROUP", body:
            return Atomic(_row(body, flags))
        case "ASSERT" | "ASSERT_NOT" as kind, (1, body):
            return LookAhead(_row(body, flags), wanted=kind == "ASSERT")
        case "GROUPREF_EXISTS", (_, if_set, if_unset):
            return Choice([_row(if_set, flags), _row(if_unset or [], flags)])
        case "GROUPREF", _:
            return Atom(re.compile("."))
    alone = _parser.SubPattern(_parser.State(), [node])
    return Atom(_compiler.compile(alone, flags))


def _steps(root, text, method):
    trial = Trial(text)
    if method == "match":
        next(root.ends(trial, 0), None)
    elif method == "fullmatch":
        next((end for end in root.ends(trial, 0) if end == len(text)), None)
    elif method == "search":
        next((end for at in range(len(text) + 1) for end in root.ends(trial, at)), None)
    else:
        at = 0
        while at <= len(text):
            at = max(next(root.ends(trial, at), 0), at + 1)
    return trial.steps


def _grows_too_fast(root, method, lead, one_round, ending):
    """If the work is linear, a third lot of rounds costs as much as the second did."""
    try:
        one, two, three = (_steps(root, lead + one_round * ROUNDS * lots + ending, method) for lots in (1, 2, 3))
    except TooManySteps:
        return True
    return (three - two) - (two - one) > ROUNDS * ROUNDS / 4


def slow_text(pattern, method="search", flags=0):
    """A description of text on which `re.<method>` is not linear, or None if none was found."""
    tree = _parser.parse(pattern, flags)
    root = _row(tree, tree.state.flags)
    for lead, one_round in dict.fromkeys(root.loops()):
        for before, repeated in dict.fromkeys([(lead, one_round), ("", lead + one_round), ("", lead or one_round)]):
            if any(_grows_too_fast(root, method, before, repeated, ending) for ending in _ENDINGS):
                return f"{before!r} + {repeated!r} * n"
    return None
