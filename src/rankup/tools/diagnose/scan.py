"""Read gigabytes of logs once, in constant memory, and keep only the lines that signatures know.

One automaton finds every signature's literal text in large blocks, and only the lines that it hits are parsed.
A log that repeats some harmless warning a million times would still be slow, so lines are also reduced to their
shape (the line without its digits), and of a shape seen often enough only the last line in each block is parsed.
"""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

from ahocorasick_rs import BytesAhoCorasick, Implementation

from rankup.runs import parse_event
from rankup.runs.lines import EVENT_PREFIX
from rankup.tools.diagnose import context
from rankup.tools.diagnose.findings import Findings, Hit, Told
from rankup.tools.diagnose.origin import Origin, parse, time_of
from rankup.tools.diagnose.signatures import Signature, signatures

BLOCK = 1 << 20
MARGIN = 1 << 14  # how far before and after a line its context reaches
LINE_LIMIT = 4000
# A signature's pattern may search on from every place in a message, so only this much of one is searched.
MESSAGE_LIMIT = LINE_LIMIT + 500
HITS_PER_SIGNATURE = 2048
HITS_WITH_CONTEXT = 256  # for each signature
SHAPES = 50_000
EVENTS = 20_000
# How many lines of a shape are all parsed. Errors get more, so that every rank that printed one is counted.
QUIET_REPEATS, LOUD_REPEATS = 48, 2048

Window = tuple[bytes, int, int]
Matches = list[tuple[int, int, int]]

_AHEAD = 3  # how many windows the automaton may search ahead of the parser
_EVENT = EVENT_PREFIX.encode() + b"{"
_EVENT_INDEX = 0  # its place among the automaton's texts
_VARYING = b"0123456789abcdef"
_COLOR = re.compile(rb"\x1b\[[0-9;]{0,40}[mKA]")
_SOURCE_CODE = re.compile(r"(raise|if|elif|except|assert|print|return)\b[ (].*[\"'(]|\++ |>>> ")


class _Line(NamedTuple):
    """Offsets into a window."""

    first: int
    last: int
    near: int  # where a signature's text was found
    copies: int  # how many lines of its shape it stands for


@cache
def _automaton() -> tuple[BytesAhoCorasick, list[list[int]]]:
    """The automaton, and for each of its texts the signatures that have it."""
    owners: dict[bytes, list[int]] = {_EVENT: []}
    for index, signature in enumerate(signatures()):
        for text in signature.text:
            owners.setdefault(text.encode(), []).append(index)
    return BytesAhoCorasick(list(owners), implementation=Implementation.DFA), list(owners.values())


def classify(message: str) -> list[tuple[Signature, dict[str, str]]]:
    """The signatures that a message, without its prefixes, matches."""
    message = message[:MESSAGE_LIMIT]
    automaton, owners = _automaton()
    texts = automaton.find_matches_as_indexes(message.encode(errors="replace"), overlapping=True)
    if not texts or _SOURCE_CODE.match(message):
        return []
    found: list[tuple[Signature, dict[str, str]]] = []
    for index in sorted({index for text, _, _ in texts for index in owners[text]}):
        signature = signatures()[index]
        if signature.fallback and any(other.explains for other, _ in found):
            break
        if (groups := signature.match(message)) is not None:
            found.append((signature, groups))
    return found


def _windows(chunks: Iterable[bytes]) -> Iterator[Window]:
    """Buffers, each with the span of whole lines to scan in it; the rest of the buffer is context."""
    parts: list[bytes] = []
    size = 0
    start = 0
    for chunk in chunks:
        for at in range(0, len(chunk), BLOCK):
            parts.append(_tidy(chunk[at : at + BLOCK]))
            size += len(parts[-1])
            if size - start < BLOCK + MARGIN:
                continue
            data = b"".join(parts)
            end = data.rfind(b"\n", start, len(data) - MARGIN) + 1 or len(data) - MARGIN
            yield data, start, end
            start = min(end, MARGIN)
            parts = [data[end - start :]]
            size = len(parts[0])
    data = b"".join(parts)
    yield data, start, len(data)


def _searched(windows: Iterable[Window]) -> Iterator[tuple[Window, Matches]]:
    """Each window with the automaton's matches. On `bytes` it frees the GIL, so it runs ahead on other cores."""
    find = _automaton()[0].find_matches_as_indexes
    ahead: deque[tuple[Window, Future[Matches]]] = deque()
    with ThreadPoolExecutor(2) as pool:
        for data, start, end in windows:
            ahead.append(((data, start, end), pool.submit(find, data[start:end])))
            if len(ahead) > _AHEAD:
                window, matches = ahead.popleft()
                yield window, matches.result()
        for window, matches in ahead:
            yield window, matches.result()


def _tidy(chunk: bytes) -> bytes:
    if b"\x1b" in chunk:
        chunk = _COLOR.sub(b"", chunk)
    # Lines that end in a carriage return alone, as opposed to one line that a progress bar redraws.
    if b"\n" not in chunk and chunk.count(b"\r") > 1 and (len(chunk) > LINE_LIMIT or b"%|" not in chunk):
        chunk = chunk.replace(b"\r", b"\n")
    return chunk.removeprefix(b"\xef\xbb\xbf")


class Scanner:
    """Collects `findings` from any number of logs."""

    def __init__(self) -> None:
        self.findings = Findings()
        self._known: dict[tuple[object, ...], Hit] = {}
        self._kept: Counter[Signature] = Counter()
        self._allowance: dict[bytes, int] = {}
        self._attempts: dict[str, int] = {}
        self._source = ""
        self._pod = ""
        self._progress = False

    def scan(self, source: str, chunks: Iterable[bytes], pod: str = "") -> None:
        """Read one log. `pod` is whose it is, if all of it is one pod's."""
        self._source = source
        self._pod = pod
        self._progress = False
        number = 1
        for (data, start, end), matches in _searched(_windows(chunks)):
            at = start
            for first, last, near, count in self._lines(data, start, end, matches):
                number += data.count(b"\n", at, first)
                at = first
                self._examine(data, first, last, near, number, count)
            number += data.count(b"\n", at, end)
            self._progress = self._progress or context.has_progress(data[max(end - 2000, 0) : end])
        self.findings.lengths[source] = number

    def _lines(self, data: bytes, start: int, end: int, matches: Matches) -> list[_Line]:
        """The lines worth parsing."""
        chosen = []
        repeats: dict[bytes, _Line] = {}
        allowance, done = self._allowance, -1
        if len(allowance) > SHAPES:
            allowance.clear()
        for text, offset, _ in matches:
            near = start + offset
            if near < done:
                continue
            first = data.rfind(b"\n", start, near) + 1 or start
            last = data.find(b"\n", near, end)
            last = end if last < 0 else last
            is_event = text == _EVENT_INDEX
            # A very long line is examined in several stretches, since `_decode` keeps only one.
            done = last if is_event or last - first <= LINE_LIMIT else min(last, near + LINE_LIMIT // 2)
            shape = data[max(first, near - 200) : min(last, near + 200)].translate(None, _VARYING)
            left = allowance.get(shape)
            if left is None:
                left = _allowance(_decode(data, first, last, near))
            if left or is_event:
                allowance[shape] = max(left - 1, 0)
                chosen.append(_Line(first, last, near, copies=1))
            else:
                earlier = repeats[shape].copies if shape in repeats else 0
                repeats[shape] = _Line(first, last, near, copies=earlier + 1)
        return sorted([*chosen, *repeats.values()])

    def _examine(self, data: bytes, first: int, last: int, near: int, number: int, count: int) -> None:
        if data.startswith(_EVENT, near) and self._event(data[first:last].decode(errors="replace"), number):
            return
        line = _decode(data, first, last, near)
        whole = parse(line)
        origins = [whole]
        if whole.lead:
            origins.insert(0, Origin(whole.lead, pod=whole.pod))
        for origin in origins:
            around = context.Around(data, first, last, origin, MARGIN)
            origin.message = around.without_unknown_prefix()
            for signature, groups in classify(origin.message):
                hit = Hit(signature, self._source, number, origin.message[:1500], groups=groups, count=count)
                hit.time = time_of(line)
                hit.last_time = hit.time
                hit.last_line = number
                self._keep(hit, origin, around)

    def _keep(self, hit: Hit, origin: Origin, around: context.Around) -> None:
        signature, groups = hit.signature, hit.groups
        hit.pod, hit.uncaught = origin.pod or self._pod, origin.uncaught
        hit.host = groups.get("host", origin.host)
        hit.rank = int(groups["rank"][:9]) if "rank" in groups else origin.rank
        hit.local = int(groups["local"][:9]) if "local" in groups else origin.local
        hit.attempt = self._attempts.get(hit.stream)
        detailed = bool(signature.cause or signature.fact == "summary")
        if detailed and not signature.certain and self._kept[signature] < HITS_PER_SIGNATURE:
            hit.survived = around.went_on()
        process = (hit.stream, hit.host, hit.rank, hit.local, hit.attempt)
        exception = hit.text[:24] if signature.fallback else ""  # a fallback matches errors of many kinds
        key = (signature, *process, hit.survived, *groups.values(), exception)
        if known := self._known.get(key):
            known.count += hit.count
            known.last_line, known.last_time = hit.last_line, hit.last_time
            return
        # Lines that the run outlived may not crowd out the one that ended it.
        if self._kept[signature] >= (HITS_WITH_CONTEXT // 2 if hit.survived else HITS_PER_SIGNATURE):
            return
        if detailed and self._kept[signature] < HITS_WITH_CONTEXT:
            hit.before = around.before()
            hit.after_progress = self._progress or around.follows_progress()
        self._kept[signature] += 1
        self._known[key] = hit
        self.findings.hits.append(hit)

    def _event(self, line: str, number: int) -> bool:
        origin = parse(line)
        event = parse_event(origin.message) if not origin.tagged else None
        if not event:
            return False
        pod = origin.pod or self._pod
        stream = pod or self._source
        if isinstance(event.get("attempt"), int) and (event["event"] == "started" or stream not in self._attempts):
            self._attempts[stream] = event["attempt"]
        if len(self.findings.events) < EVENTS:
            self.findings.events.append(Told(event, self._source, number, pod, self._attempts.get(stream, 0)))
        return True


def _allowance(line: str) -> int:
    loud = any(found.symptom or found.fatal for found, _ in classify(parse(line).message))
    return LOUD_REPEATS if loud else QUIET_REPEATS


def _decode(data: bytes, first: int, last: int, near: int) -> str:
    """A line as text. Of a very long one, or one redrawn with carriage returns, its prefixes and the part hit."""
    start = max(data.rfind(b"\r", max(first, near - LINE_LIMIT), near) + 1, first, near - LINE_LIMIT // 2)
    end = min(last, near + LINE_LIMIT // 2 + 100)
    line = data[start:end].decode(errors="replace")
    if start > first:
        head = data[first : min(first + 300, start)].decode(errors="replace").partition("\r")[0]
        line = head[: head.rfind(parse(head).message)] + line
    return line.rstrip("\r").rpartition("\r")[2] if "%|" in line else line.partition("\r")[0]
