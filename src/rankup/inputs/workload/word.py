"""A word of a container's command that knows its place in the manifest."""

from __future__ import annotations

from dataclasses import dataclass

from rankup.base import shell
from rankup.inputs.workload.value import Value


@dataclass(slots=True)
class Word:
    """One argument. `text` is what the program receives before expansion; `raw` keeps the quotes."""

    text: str
    raw: str
    at: Value  # the YAML scalar that holds it
    offset: int = 0  # where it starts in that scalar's text
    shell: bool = False  # whether a shell reads it

    def inner(self, text: str, start: int, end: int) -> Word:
        """The word that stands from `start` to `end` in this one, which is a script."""
        raw, offset = self.text[start:end], self.offset + start
        # Quotes and escapes push a script's words further on, but by no more than their own length.
        if slack := len(self.raw) - len(self.text):
            offset = max((self.at.text or "").find(raw, offset, offset + slack + len(raw)), offset)
        return Word(text, raw, self.at, offset, shell=True)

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


Command = shell.Command[Word]
