"""The lines around a hit: what led up to it, and whether training went on after it."""

from __future__ import annotations

import re
from dataclasses import dataclass

from rankup.tools.diagnose.origin import Origin, parse

TRACEBACK = "Traceback (most recent call last)"

_PROGRESS = r"[Ll]oss['\"]?[ =:]{1,3}\d+\.\d|\b(?:[Ss]tep|[Ii]ter|iteration)[ =:]+\d+[ /|,:].{0,80}\d\.\d"
_FAILURE = r"closing signal|failed \(exitcode|ChildFailedError|Watchdog caught|terminate called|Primary job"
_HAS_PROGRESS = re.compile(_PROGRESS.encode())
_OUTCOME = re.compile(rf'(?P<failure>{_FAILURE}|Killing subprocess|ORTE |"event": ?"exited")|{_PROGRESS}'.encode())
_INNER_EXCEPTION = re.compile(r"\s[\w.]+(?:Error|Exception): ")
_LOOK_AHEAD = 6000  # bytes
_MOST_OUTCOMES = 24  # steps and failures to look through, since most may be other pods'


def has_progress(data: bytes) -> bool:
    """Whether some line reports a training step."""
    return _HAS_PROGRESS.search(data) is not None


@dataclass(slots=True)
class Around:
    """The line at `data[first:last]`, with up to `reach` bytes on each side."""

    data: bytes
    first: int
    last: int
    origin: Origin
    reach: int

    def _earlier(self) -> bytes:
        return self.data[max(self.first - self.reach, 0) : self.first]

    def before(self, limit: int = 40) -> tuple[str, ...]:
        """The messages of the same pod and rank before this one, back to the start of their traceback."""
        own, messages = self.origin, []
        for line in reversed(self._earlier().decode(errors="replace").split("\n")[-160:-1]):
            other = parse(line[:400])
            if other.pod == own.pod and (not other.tagged or not own.tagged or other.rank == own.rank):
                messages.append(other.message[:160])
                if len(messages) == limit or (len(messages) > 1 and messages[-2].startswith(TRACEBACK)):
                    break
        return tuple(reversed(messages))

    def follows_progress(self) -> bool:
        """Whether a training step was reported shortly before."""
        return has_progress(self._earlier())

    def went_on(self) -> bool:
        """Whether the same pod reports two more steps before any sign of failure."""
        steps, done = 0, 0
        for tried, found in enumerate(_OUTCOME.finditer(self.data, self.last, self.last + _LOOK_AHEAD)):
            if found.start() < done:
                continue
            start = self.data.rfind(b"\n", self.last, found.start()) + 1 or self.last
            done = self.data.find(b"\n", found.start(), found.start() + 2000)
            other = parse(self.data[start : found.end()].decode(errors="replace"))
            if other.pod == self.origin.pod:
                if found["failure"]:
                    return False
                if other.tagged or not self.origin.tagged:
                    steps += 1
            if steps == 2 or tried == _MOST_OUTCOMES:
                break
        return steps == 2

    def without_unknown_prefix(self) -> str:
        """The message, less as many words as stand before the head of its traceback."""
        message = self.origin.message
        if not _INNER_EXCEPTION.search(message, 0, 300):
            return message
        at = self.data.rfind(TRACEBACK.encode(), max(self.first - self.reach, 0), self.first)
        if at < 0:
            return message
        head = self.data[max(self.data.rfind(b"\n", 0, at) + 1, at - 300) : at]
        words = len(parse(head.decode(errors="replace") + "x").message.split()) - 1
        rest = message.split(None, words)[-1]
        return rest if _INNER_EXCEPTION.match(" " + rest) else message
