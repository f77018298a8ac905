"""Find the simple commands in a script or an argument list, looking inside `bash -c`.

The flat list is enough to find a launcher, what is exported before it, and what happens to its exit status.
Substitutions stay inside their word.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Generic, Protocol, Self, TypeVar

from rankup.base.shell.programs import ASSIGNMENT, SHELLS, is_entrypoint, program_name
from rankup.base.shell.tokens import Token, tokens

MAX_NESTING = 6

_BRANCH_KEYWORDS = ("if", "then", "elif", "else", "fi", "case", "esac")
_KEYWORDS = frozenset({*_BRANCH_KEYWORDS, "for", "while", "until", "do", "done", "{", "}", "!", "time"})
# These change nothing about how the shell behind them runs, so its commands can stand for the whole line.
_TRANSPARENT = ("exec", "env", "tini", "dumb-init", "--")
_THEN = {"&&": "&&", "||": "||", "|": "|", "|&": "|", "&": "&"}


class AnyWord(Protocol):
    """`text` is what the program receives before expansion; `raw` keeps the quotes."""

    text: str
    raw: str

    def inner(self, text: str, start: int, end: int) -> Self:
        """The word that stands from `start` to `end` in this one, which is a script."""


W = TypeVar("W", bound=AnyWord)


@dataclass(slots=True)
class PlainWord:
    """A word that has no place in a file."""

    text: str
    raw: str = ""

    def inner(self, text: str, start: int, end: int) -> PlainWord:
        return PlainWord(text, self.text[start:end])


@dataclass(slots=True)
class Loop(Generic[W]):
    keyword: W
    text: str = ""


@dataclass(slots=True)
class Command(Generic[W]):
    """A simple command. `script[start:end]` is its text, where it came from a script."""

    words: list[W] = field(default_factory=list)
    assignments: list[W] = field(default_factory=list)
    then: str = ""  # the operator that follows: `&&`, `||`, `|`, `&`, `;` or nothing
    conditional: bool = False
    loop: Loop[W] | None = None  # the outermost loop around it
    redirected: bool = False
    script: str = ""
    start: int = 0
    end: int = 0

    @property
    def name(self) -> str:
        return program_name(self.words[0].text) if self.words else ""


def parse(script: W, depth: int = 1) -> list[Command[W]]:
    """The commands of a script, in the order in which they are written."""
    return _Parser(script, depth).run()


def commands(argv: list[W]) -> list[Command[W]]:
    """What this argument list runs: itself, or the script that it hands to a shell."""
    script = script_word(argv)
    if script is not None:
        return parse(script)
    return [Command(argv)] if argv else []


def first_words(command: str | Sequence[object], count: int = 3) -> list[str]:
    """The words that a command starts with, whether it is shell text or an argument list."""
    if not isinstance(command, str):
        return [str(word) for word in command[:count]]
    words = takewhile(lambda token: token.kind == "word", tokens(command.lstrip()))
    return [word.text for word in islice(words, count)]


def script_word(argv: list[W]) -> W | None:
    """The SCRIPT of `[exec] bash [options] -c SCRIPT`."""
    for index, word in enumerate(argv[:4]):
        name = program_name(word.text)
        if name in SHELLS:
            return _after_dash_c(argv[index + 1 :])
        if not (name in _TRANSPARENT or is_entrypoint(name) or "=" in word.text):
            break
    return None


def _after_dash_c(words: list[W]) -> W | None:
    seen_dash_c = False
    remaining = iter(words)
    for word in remaining:
        if not word.text.startswith("-") or re.search(r"\s", word.text):
            return word if seen_dash_c else None
        if word.text.startswith("--"):
            continue
        if "c" in word.text:
            seen_dash_c = True
        if word.text.endswith(("o", "O")):
            next(remaining, None)  # the name in `-o pipefail` or `-O extglob`
    return None


class _Parser(Generic[W]):
    def __init__(self, script: W, depth: int) -> None:
        self.script, self.text, self.depth = script, script.text, depth
        self.found: list[Command[W]] = []
        self.current: Command[W] = Command()
        self.open_branches = 0
        self.open_loops: list[tuple[Loop[W], int]] = []  # each with the offset at which it starts
        self.awaiting_body: deque[Command[W]] = deque()

    def run(self) -> list[Command[W]]:
        previous = Token("operator", "\n", 0, 0)
        for token in tokens(self.text):
            if token.kind == "operator":
                self.end_command(token.text, previous)
            elif token.kind == "heredoc":
                self.awaiting_body.append(self.current)
            elif token.kind == "body":
                self.read_body(token)
            elif token.kind == "redirect":
                self.current.redirected = True
            else:
                if previous.kind != "redirect":  # the word after `>` is a file, not an argument
                    self.add_word(token, previous)
                self.current.end = token.end
            previous = token
        self.end_command("", previous)
        return self.found

    def add_word(self, token: Token, previous: Token) -> None:
        word, current = self.script.inner(token.text, token.start, token.end), self.current
        if current.words:
            current.words.append(word)
            return
        if not current.assignments:
            if (previous.text, token.text) == ("time", "-p"):
                return
            if word.raw in _KEYWORDS:
                self.keyword(word, token)
                if token.text not in ("for", "case"):  # the heads of these two are kept as commands
                    return
            current.start = token.start
            current.conditional = self.open_branches > 0
            current.loop = self.open_loops[0][0] if self.open_loops else None
        if ASSIGNMENT.match(word.raw):
            current.assignments.append(word)
        else:
            current.words.append(word)

    def keyword(self, word: W, token: Token) -> None:
        if word.text in ("if", "case"):
            self.open_branches += 1
        elif word.text in ("fi", "esac"):
            self.open_branches = max(0, self.open_branches - 1)
        elif word.text in ("for", "while", "until"):
            self.open_loops.append((Loop(word), token.start))
        elif word.text == "done" and self.open_loops:
            loop, start = self.open_loops.pop()
            if not self.open_loops:
                loop.text = self.text[start : token.end]

    def end_command(self, operator: str, previous: Token) -> None:
        current = self.current
        if not (current.words or current.assignments):
            current.redirected = False
            if self.found and (previous.kind, previous.text) == ("operator", ")"):
                self.found[-1].then = _THEN.get(operator, ";")  # what follows `(a; b)` follows `b`
            return
        self.current = Command()
        current.script = self.text
        current.then = _THEN.get(operator, ";")
        inner = script_word(current.words) if self.depth <= MAX_NESTING else None
        if inner is None:
            self.found.append(current)
        else:
            self.add_nested(inner, current)

    def read_body(self, body: Token) -> None:
        """A here-document is data, unless it is fed to a shell."""
        owner = self.awaiting_body.popleft()
        if owner.name not in SHELLS or self.depth > MAX_NESTING:
            return
        if self.found and self.found[-1] is owner:
            self.found.pop()
        self.add_nested(self.script.inner(body.text, body.start, body.start + len(body.text)), owner)

    def add_nested(self, script: W, outer: Command[W]) -> None:
        """Put a script's commands in the place of the shell that runs it."""
        inner = parse(script, self.depth + 1)
        for command in inner:
            command.conditional = command.conditional or outer.conditional
            command.loop = outer.loop or command.loop
        if inner:
            inner[0].assignments[:0] = outer.assignments
            inner[-1].then = outer.then
        self.found += inner
