"""Find where a piece of a scalar's text stands in its file, without searching the scalar again for each piece.

Indentation, folding, quotes and escapes shift every offset, but leave the same words in the same order.
"""

from __future__ import annotations

import re
from bisect import bisect_right

_WORD = re.compile(r"(\w+)")
_ESCAPE_OR_WORD = re.compile(r"\\.|(\w+)", re.DOTALL)


class Alignment:
    """`text` is the scalar's value, and `source[start:end]` is how it is written."""

    def __init__(self, text: str, source: str, start: int, end: int, has_escapes: bool) -> None:
        pattern = _ESCAPE_OR_WORD if has_escapes else _WORD
        read = list(_WORD.finditer(text))
        written = [word for word in pattern.finditer(source, start, end) if word[1]]
        if [word[1] for word in read] != [word[1] for word in written]:
            read, written = [], []  # an anchor, a tag or an escape such as \u00e9 is in the way
        self._source = source
        self._starts = [word.start() for word in read]
        self._ends = [word.end() for word in read]
        self._written_starts = [word.start() for word in written]

    def locate(self, piece: str, offset: int) -> int | None:
        """The offset in the file of the `piece` at `offset` of the text. None if its words do not settle that."""
        index = bisect_right(self._ends, offset)  # the piece's first word
        if index == len(self._ends) or self._starts[index] >= offset + len(piece):
            return None
        at = offset + self._written_starts[index] - self._starts[index]
        return at if self._source.startswith(piece, at) else None
