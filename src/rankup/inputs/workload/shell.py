"""Find the commands in a container's `command` and `args`, looking inside `bash -c`.

This is a reader, not a shell: it never fails, expands nothing, and keeps substitutions inside their
word. The flat list that it gives is enough to find a launcher, what is exported before it, and what
happens to its exit status.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from rankup.inputs.workload.value import Value

SHELLS = frozenset({"sh", "bash", "dash", "ash", "zsh", "ksh"})
_MAX_NESTING = 6

_TOKEN = re.compile(
    r"""(?:[ \t\r]|\\\n)*(?:
        (?P<comment>\#[^\n]*)
      | (?P<heredoc><<-?(?!<)[ \t]*(?P<mark>'[^'\n]*'|"[^"\n]*"|\\?[A-Za-z_][\w.-]*))
      | (?P<redirect>\d{0,2}(?:<<<|>>|>&|<&|>\||[<>](?!\())|&>>?)
      | (?P<operator>&&|\|\||\|&|;;|[;&|()\n])
      | (?P<plain>[^\s'"\\$`;&|()<>]++(?!['"\\$`(]))
    )?""",
    re.VERBOSE,
)
_BARE = re.compile(r"""[^ \t\r\n'"\\$`;&|()<>]+""")
_QUOTED = re.compile(r"""[^"\\$`]+""")
_NESTED = re.compile(r"""[(){}'"\\]""")
_OPENING = re.compile(r"\$\{DOLLAR\}[({]|\$\$?[({]")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_KEYWORDS = frozenset(
    [
        "if",
        "then",
        "elif",
        "else",
        "fi",
        "case",
        "esac",
        "for",
        "while",
        "until",
        "do",
        "done",
        "{",
        "}",
        "!",
        "time",
    ]
)


@dataclass(slots=True)
class Word:
    """One argument. `text` is what the program receives before expansion; `raw` keeps the quotes."""

    text: str
    raw: str
    at: Value
    offset: int = 0
    shell: bool = False

    def part(self, start: int, end: int | None = None) -> Word:
        """A piece of the word, such as the value of `--nnodes=2`, that still knows its place."""
        text = self.text[start:end]
        found = self.raw.find(text, start)
        if found < 0 or not text:
            return Word(text, self.raw, self.at, self.offset, self.shell)
        return Word(text, text, self.at, self.offset + found, self.shell)

    @property
    def span(self) -> tuple[int, int] | None:
        """Where `raw` stands in the file, unless YAML's folding or escapes have changed its spelling."""
        return self.at.locate(self.raw, self.offset)

    @property
    def start(self) -> int:
        span = self.span or self.at.locate(self.raw.split("\n")[0].split(" ")[0], self.offset)
        return span[0] if span else self.at.start

    @property
    def line(self) -> int:
        return self.at.source.position(self.start)[0]


@dataclass(slots=True)
class Loop:
    keyword: Word
    text: str = ""


@dataclass(slots=True)
class Command:
    """A simple command. `script[start:end]` is its text, where it came from a script."""

    words: list[Word] = field(default_factory=list)
    assignments: list[Word] = field(default_factory=list)
    then: str = ""  # the operator that follows: `&&`, `||`, `|`, `&`, `;` or nothing
    conditional: bool = False
    loop: Loop | None = None  # the outermost
    redirected: bool = False
    script: str = ""
    start: int = 0
    end: int = 0

    @property
    def name(self) -> str:
        return self.words[0].text.rpartition("/")[2] if self.words else ""


def commands(argv: list[Word], depth: int = 0) -> list[Command]:
    """What this argument list runs: itself, or the script that it hands to a shell."""
    script = script_word(argv)
    if script is None or depth > _MAX_NESTING:
        return [Command(argv)] if argv else []
    return parse(script, depth + 1)


def script_word(argv: list[Word]) -> Word | None:
    """The SCRIPT of `[wrapper] bash [options] -c SCRIPT`."""
    for index, word in enumerate(argv[:4]):
        name = word.text.rpartition("/")[2]
        if name in SHELLS:
            return _after_dash_c(argv[index + 1 :])
        if not (name in ("exec", "env", "tini", "dumb-init", "--") or "entrypoint" in name or "=" in word.text):
            break
    return None


def _after_dash_c(words: list[Word]) -> Word | None:
    wanted = skip = False
    for word in words:
        if skip:
            skip = False
        elif word.text.startswith("-") and not re.search(r"\s", word.text):
            short = not word.text.startswith("--")
            wanted = wanted or (short and "c" in word.text)
            skip = short and word.text.endswith("o")
        else:
            return word if wanted else None
    return None


def parse(script: Word, depth: int = 1) -> list[Command]:
    return _Parser(script, depth).run()


class _Parser:
    def __init__(self, script: Word, depth: int) -> None:
        self.script, self.text, self.depth = script, script.text, depth
        self.found: list[Command] = []
        self.current = Command()
        self.branches = 0
        self.loops: list[tuple[Loop, int]] = []
        self.heredocs: list[tuple[str, Command]] = []

    def run(self) -> list[Command]:
        text, at, target = self.text, 0, False
        while at < len(text):
            token = _TOKEN.match(text, at)
            assert token is not None  # every part of the pattern is optional
            kind, at = token.lastgroup, token.end()
            if kind == "operator":
                self.finish(token[kind])
                if token[kind] == "\n" and self.heredocs:
                    at = self.read_heredocs(at)
            elif kind == "heredoc":
                self.heredocs.append((token["mark"].strip("'\"\\"), self.current))
            elif kind == "redirect":
                target = self.current.redirected = True
            elif kind != "comment" and (kind or at < len(text)):
                start = token.start(kind) if kind else at
                value, at = (token[kind], at) if kind else _word(text, at)
                if not target:
                    self.add(value, start, at)
                self.current.end, target = at, False
        self.finish("")
        return self.found

    def word(self, value: str, start: int, end: int) -> Word:
        raw, script = self.text[start:end], self.script
        offset = script.offset + start
        if script.raw != script.text:  # a script inside quotes: its words lie a little further on
            offset = max((script.at.text or "").find(raw, offset), offset)
        return Word(value, raw, script.at, offset, True)

    def add(self, value: str, start: int, end: int) -> None:
        word, current = self.word(value, start, end), self.current
        if current.words:
            current.words.append(word)
            return
        if not current.assignments:
            if value == "-p" and self.text[max(0, start - 20) : start].split()[-1:] == ["time"]:
                return
            if word.raw in _KEYWORDS:
                self.keyword(word, start, end)
                if value not in ("for", "case"):
                    return
            current.start, current.conditional = start, self.branches > 0
            current.loop = self.loops[0][0] if self.loops else None
        (current.assignments if _ASSIGNMENT.match(word.raw) else current.words).append(word)

    def keyword(self, word: Word, start: int, end: int) -> None:
        if word.text in ("if", "case"):
            self.branches += 1
        elif word.text in ("fi", "esac"):
            self.branches = max(0, self.branches - 1)
        elif word.text in ("for", "while", "until"):
            self.loops.append((Loop(word), start))
        elif word.text == "done" and self.loops:
            loop, began = self.loops.pop()
            if not self.loops:
                loop.text = self.text[began:end]

    def finish(self, operator: str) -> None:
        current = self.current
        if not (current.words or current.assignments):
            current.redirected = False
            return
        self.current = Command()
        current.script = self.text
        current.then = operator if operator in ("&&", "||", "|", "&") else "|" if operator == "|&" else ";"
        inner = script_word(current.words) if self.depth <= _MAX_NESTING else None
        if inner is None:
            self.found.append(current)
        else:
            self.nest(inner, current)

    def nest(self, script: Word, outer: Command) -> None:
        inner = parse(script, self.depth + 1)
        for command in inner:
            command.conditional = command.conditional or outer.conditional
            command.loop = outer.loop or command.loop
        if inner:
            inner[0].assignments[:0] = outer.assignments
            inner[-1].then = outer.then
        self.found += inner

    def read_heredocs(self, at: int) -> int:
        for mark, owner in self.heredocs:
            end = re.compile(rf"^[ \t]*{re.escape(mark)}[ \t]*$", re.MULTILINE).search(self.text, at)
            stop = end.start() if end else len(self.text)
            if owner.name in SHELLS and self.depth <= _MAX_NESTING:
                if self.found and self.found[-1] is owner:
                    self.found.pop()
                self.nest(self.word(self.text[at:stop], at, stop), owner)
            at = end.end() if end else stop
        self.heredocs = []
        return at


def _word(text: str, at: int) -> tuple[str, int]:
    """Read one word that holds quotes or substitutions. It always consumes something."""
    parts: list[str] = []
    start, quoted = at, False
    while at < len(text):
        run = (_QUOTED if quoted else _BARE).match(text, at)
        char = text[at]
        if run:
            piece, end = run[0], run.end()
        elif char == '"':
            piece, end, quoted = "", at + 1, not quoted
        elif char == "\\":
            following, end = text[at + 1 : at + 2], at + 2
            literal = quoted and following not in '"\\$`'
            piece = "" if following == "\n" else "\\" + following if literal else following
        elif char in "'`":
            end = text.find(char, at + 1) + 1 or len(text)
            piece = text[at:end] if char == "`" else text[at + 1 : end].removesuffix("'")
        elif char == "$":
            opening = _OPENING.match(text, at)
            end = _closing(text, opening.end() - 1) if opening else at + 1
            piece = text[at:end]
        elif char == "(" and at > start and text[at - 1] in "=<>":
            end = _closing(text, at)
            piece = text[at:end]
        elif at == start:
            piece, end = char, at + 1
        else:
            break
        parts.append(piece)
        at = end
    return "".join(parts), min(at, len(text))


def _closing(text: str, at: int) -> int:
    """The place after the bracket that closes the one at `at`."""
    opener = text[at]
    closer = ")" if opener == "(" else "}"
    depth, quoted = 0, False
    while found := _NESTED.search(text, at):
        char, at = found[0], found.end()
        if char == "\\":
            at += 1
        elif char == '"':
            quoted = not quoted
        elif quoted:
            continue
        elif char == "'":
            at = text.find("'", at) + 1 or len(text)
        elif char == opener:
            depth += 1
        elif char == closer:
            depth -= 1
            if depth == 0:
                return at
    return len(text)
