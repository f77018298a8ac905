"""Cut shell text into words, operators, redirections and here-documents."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

_TOKEN = re.compile(
    r"""(?:[ \t\r]|\\\n)*+(?:
        (?P<comment>\#[^\n]*)
      | (?P<heredoc><<-?(?!<)[ \t]*(?P<mark>'[^'\n]*'|"[^"\n]*"|\\?[A-Za-z_][\w.-]*))
      | (?P<redirect>\d{0,2}(?:<<<|>>|>&|<&|>\||[<>](?!\())|&>>?)
      | (?P<operator>&&|\|\||\|&|;;|[;&|()\n])
      | (?P<plain>[^\s'"\\$`;&|()<>]++(?!['"\\$`(]))
    )?""",
    re.VERBOSE,
)
_LINE = re.compile(r"^.*", re.MULTILINE)
_BARE_RUN = re.compile(r"""[^ \t\r\n'"\\$`;&|()<>]+""")
_QUOTED_RUN = re.compile(r"""[^"\\$`]+""")
_BRACKET_OR_QUOTE = re.compile(r"""[(){}'"\\]""")
# `${DOLLAR}(` and `$$(` are how a manifest hides `$(` from envsubst and from Kubernetes.
_OPENING = re.compile(r"\$\{DOLLAR\}[({]|\$\$?[({]")
_QUOTING = re.compile(r"""(?P<escape>\\.)|(?P<double>"(?:[^"\\]|\\.)*+"?)|'[^']*+'?""", re.DOTALL)


class Token(NamedTuple):
    """`text` is a word without its quotes, an operator, or the lines of a here-document.

    A `heredoc` is the `<<MARK` on a command's line. Its `body` comes after that line's end.
    """

    kind: Literal["word", "operator", "redirect", "heredoc", "body"]
    text: str
    start: int
    end: int


def tokens(text: str, at: int = 0) -> Iterator[Token]:
    """The tokens from offset `at` on, without comments."""
    marks: list[str] = []
    while at < len(text):
        found = _TOKEN.match(text, at)
        assert found is not None  # every part of the pattern is optional
        at = found.end()
        if found["plain"]:
            yield Token("word", found["plain"], found.start("plain"), at)
        elif found["redirect"]:
            yield Token("redirect", found["redirect"], found.start("redirect"), at)
        elif found["heredoc"]:
            marks.append(found["mark"].strip("'\"\\"))
            yield Token("heredoc", found["heredoc"], found.start("heredoc"), at)
        elif found["operator"]:
            yield Token("operator", found["operator"], found.start("operator"), at)
            if found["operator"] == "\n":
                for mark in marks:
                    body = _body(text, at, mark)
                    yield body
                    at = body.end
                marks.clear()
        elif not found["comment"] and at < len(text):
            pieces = list(_pieces(text, at))
            word = Token("word", "".join(piece.text for piece in pieces), at, min(pieces[-1].end, len(text)))
            yield word
            at = word.end


def substitutions(raw: str) -> list[str]:
    """The scripts in a word's `$( )` and backticks."""
    scripts = []
    for piece in _pieces(raw, 0):
        if piece.expands and piece.text.startswith("$(") and not piece.text.startswith("$(("):
            scripts.append(piece.text[2:].removesuffix(")"))
        elif piece.expands and piece.text.startswith("`"):
            scripts.append(piece.text.strip("`"))
    return scripts


def without_quoted(text: str) -> str:
    """`text` less all that stands in single or double quotes."""
    return _QUOTING.sub(lambda found: found["escape"] or "", text)


def without_single_quoted(text: str) -> str:
    """`text` less what stands in single quotes, where nothing expands."""
    return _QUOTING.sub(lambda found: found["escape"] or found["double"] or "", text)


def _body(text: str, at: int, mark: str) -> Token:
    """A here-document. The token's `end` lies after its closing mark."""
    for line in _LINE.finditer(text, at):
        if line[0].strip(" \t") == mark:
            return Token("body", text[at : line.start()], at, line.end())
    return Token("body", text[at:], at, len(text))


class _Piece(NamedTuple):
    text: str
    end: int
    expands: bool = False


def _pieces(text: str, at: int) -> Iterator[_Piece]:
    """The parts of one word that holds quotes or substitutions. There is always at least one."""
    start, quoted = at, False
    while at < len(text):
        char = text[at]
        if run := (_QUOTED_RUN if quoted else _BARE_RUN).match(text, at):
            piece = _Piece(run[0], run.end())
        elif char == '"':
            piece, quoted = _Piece("", at + 1), not quoted
        elif char == "\\":
            piece = _Piece(_escaped(text[at + 1 : at + 2], quoted), at + 2)
        elif char == "'":
            end = _after_next("'", text, at + 1)
            piece = _Piece(text[at + 1 : end].removesuffix("'"), end)
        elif char == "`":
            end = _after_next("`", text, at + 1)
            piece = _Piece(text[at:end], end, expands=True)
        elif char == "$":
            opening = _OPENING.match(text, at)
            end = _after_closing(text, opening.end() - 1) if opening else at + 1
            piece = _Piece(text[at:end], end, expands=True)
        elif char == "(" and at > start and text[at - 1] in "=<>":  # an array, or a process substitution
            end = _after_closing(text, at)
            piece = _Piece(text[at:end], end)
        elif at == start:
            piece = _Piece(char, at + 1)
        else:
            return
        yield piece
        at = piece.end


def _escaped(char: str, quoted: bool) -> str:
    """What a backslash and `char` stand for. In double quotes, most characters keep their backslash."""
    if char == "\n":
        return ""
    if quoted and char not in '"\\$`':
        return "\\" + char
    return char


def _after_next(char: str, text: str, at: int) -> int:
    found = text.find(char, at)
    return len(text) if found < 0 else found + 1


def _after_closing(text: str, at: int) -> int:
    """The place after the bracket that closes the one at `at`."""
    opener = text[at]
    closer = ")" if opener == "(" else "}"
    depth, quoted = 0, False
    while found := _BRACKET_OR_QUOTE.search(text, at):
        char, at = found[0], found.end()
        if char == "\\":
            at += 1
        elif char == '"':
            quoted = not quoted
        elif quoted:
            continue
        elif char == "'":
            at = _after_next("'", text, at)
        elif char == opener:
            depth += 1
        elif char == closer:
            depth -= 1
            if depth == 0:
                return at
    return len(text)
