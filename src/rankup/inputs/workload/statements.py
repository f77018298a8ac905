"""Cut a shell script into its top-level statements, so that each can be moved or left out whole.

A statement is a pipeline or an `&&` chain, a whole `if`, loop, group or function, with any here-document.
"""

from __future__ import annotations

import re

from rankup.inputs.workload.shell import _TOKEN, _word

_OPENS = {"if": "fi", "case": "esac", "for": "done", "while": "done", "until": "done", "{": "}"}
_LEADS = frozenset({"then", "else", "elif", "do", "!", "time", "if", "while", "until", "{"})


def statements(text: str, start: int = 0) -> list[tuple[int, int]]:
    """Each statement's start and end. From inside a branch, those up to its `else` or `fi`."""
    return _Cutter(text).run(start)


def links(statement: str) -> list[str]:
    """The parts of an `&&` chain, outside any `if`, loop or group."""
    return [statement[start:end] for start, end in _Cutter(statement, chains=True).run(0)]


class _Cutter:
    def __init__(self, text: str, chains: bool = False) -> None:
        self.text, self.chains = text, chains
        self.found: list[tuple[int, int]] = []
        self.closers: list[str] = []
        self.marks: list[str] = []
        self.start: int | None = None
        self.end = 0
        self.first = True  # whether the next word begins a command
        self.joined = False  # whether the last token asks for another command

    def run(self, at: int) -> list[tuple[int, int]]:
        while at < len(self.text):
            token = _TOKEN.match(self.text, at)
            assert token is not None  # every part of the pattern is optional
            kind, at = token.lastgroup, token.end()
            if kind == "operator":
                at = self.operator(token[kind], at)
            elif kind != "comment" and (kind or at < len(self.text)):
                begin = token.start(kind) if kind else at
                at = at if kind else _word(self.text, at)[1]
                if kind == "heredoc":
                    self.marks.append(token["mark"].strip("'\"\\"))
                if not self.word(self.text[begin:at], begin):
                    break
        self.cut()
        return self.found

    def word(self, word: str, begin: int) -> bool:
        if self.first and not self.closers and word in ("else", "elif", "fi", "done", "esac"):
            return False
        if self.first and self.closers[-1:] == [word]:
            self.closers.pop()
        elif word in _OPENS and (self.first or re.search(r"\bfunction +\w+ +$", self.text[max(0, begin - 80) : begin])):
            self.closers.append(_OPENS[word])
            self.first = True
        self.first, self.joined = self.first and word in _LEADS, False
        self.extend(begin, begin + len(word))
        return True

    def operator(self, operator: str, at: int) -> int:
        if operator == "&&" and self.chains and not self.closers:
            operator = ";"
        if operator == "(":
            self.closers.append(")")
        elif operator == ")" and self.closers[-1:] == [")"]:
            self.closers.pop()
        if operator not in ("\n", ";"):
            self.extend(at - len(operator), at)
            self.joined = operator in ("&&", "||", "|", "|&")
        while operator == "\n" and self.marks:
            mark = re.escape(self.marks.pop(0))
            closing = re.compile(rf"^[ \t]*{mark}[ \t]*$", re.MULTILINE).search(self.text, at)
            at = self.end = closing.end() if closing else len(self.text)
        self.first = True
        if operator in ("\n", ";", "&") and not (self.closers or self.joined or self.marks):
            self.cut()
        return at

    def extend(self, begin: int, end: int) -> None:
        self.start, self.end = begin if self.start is None else self.start, end

    def cut(self) -> None:
        if self.start is not None:
            self.found.append((self.start, self.end))
        self.start = None
