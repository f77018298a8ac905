"""Cut a shell script into its top-level statements, so that each can be moved or left out whole.

A statement is a pipeline or an `&&` chain, a whole `if`, loop, group or function, with any here-document.
"""

from __future__ import annotations

import re

from rankup.base.shell.tokens import Token, tokens

_CLOSER_OF = {"if": "fi", "case": "esac", "for": "done", "while": "done", "until": "done", "{": "}"}
_FOLLOWED_BY_A_COMMAND = frozenset({"then", "else", "elif", "do", "!", "time", "if", "while", "until", "{"})
_ENDS_A_BRANCH = ("else", "elif", "fi", "done", "esac")
_FUNCTION_HEAD = re.compile(r"\bfunction +\w+ +$")


def statements(text: str, start: int = 0) -> list[tuple[int, int]]:
    """Each statement's start and end. From inside a branch, those up to its `else` or `fi`."""
    return _Cutter(text).run(start)


def links(statement: str) -> list[str]:
    """The parts of an `&&` chain, outside any `if`, loop or group."""
    return [statement[start:end] for start, end in _Cutter(statement, cut_chains=True).run(0)]


class _Cutter:
    def __init__(self, text: str, cut_chains: bool = False) -> None:
        self.text, self.cut_chains = text, cut_chains
        self.found: list[tuple[int, int]] = []
        self.closers: list[str] = []  # the words that will close what is open, innermost last
        self.bodies_to_come = 0
        self.start: int | None = None
        self.end = 0
        self.at_command_start = True
        self.needs_another_command = False  # as after `&&` or `|`

    def run(self, at: int) -> list[tuple[int, int]]:
        for token in tokens(self.text, at):
            written = self.text[token.start : token.end]
            if token.kind == "operator":
                self.operator(token)
            elif token.kind == "body":
                self.bodies_to_come -= 1
                self.end = token.end
                self.cut_if_complete()
            elif self.at_command_start and not self.closers and written in _ENDS_A_BRANCH:
                break
            else:
                self.word(written, token)
        self.cut()
        return self.found

    def word(self, word: str, token: Token) -> None:
        if token.kind == "heredoc":
            self.bodies_to_come += 1
        if self.at_command_start and self.closers[-1:] == [word]:
            self.closers.pop()
        elif word in _CLOSER_OF and (self.at_command_start or self.follows_function_head(token)):
            self.closers.append(_CLOSER_OF[word])
            self.at_command_start = True
        self.at_command_start = self.at_command_start and word in _FOLLOWED_BY_A_COMMAND
        self.needs_another_command = False
        self.extend(token)

    def follows_function_head(self, token: Token) -> bool:
        return _FUNCTION_HEAD.search(self.text[max(0, token.start - 80) : token.start]) is not None

    def operator(self, token: Token) -> None:
        operator = token.text
        if operator == "&&" and self.cut_chains and not self.closers:
            operator = ";"
        if operator == "(":
            self.closers.append(")")
        elif operator == ")" and self.closers[-1:] == [")"]:
            self.closers.pop()
        if operator not in ("\n", ";"):
            self.extend(token)
            self.needs_another_command = operator in ("&&", "||", "|", "|&")
        self.at_command_start = True
        if operator in ("\n", ";", "&"):
            self.cut_if_complete()

    def extend(self, token: Token) -> None:
        if self.start is None:
            self.start = token.start
        self.end = token.end

    def cut_if_complete(self) -> None:
        if not (self.closers or self.needs_another_command or self.bodies_to_come):
            self.cut()

    def cut(self) -> None:
        if self.start is not None:
            self.found.append((self.start, self.end))
        self.start = None
