"""`fail_on_nan`: ends a run that prints NaN or an infinity for one of the named metrics."""

from __future__ import annotations

import re

from rankup.agent.gang import events
from rankup.agent.monitors import Monitor
from rankup.agent.protocol.events import Fault, Reason
from rankup.agent.protocol.settings import Metric

_MIGHT_BE = re.compile(rb"(?i)nan|inf(?!o)")
_NOT_FINITE = re.compile(r"(?i)(?<![a-z_])[-+]?(?:nan|inf(?:inity)?)(?![a-z_]|[-/][a-z])")
_INSIDE_A_WORD = re.compile(r"\w\w")
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,32}m")
# Most patterns are written for digits, as in `loss ([0-9.]+)`, and so would never match the very line that matters.
_STAND_INS = ("1.0", "1", "1.0e+00", "1.0E+00")
_LONGEST_LINE = 4096
_MOST_WORDS = 32


class NanMonitor(Monitor):
    name = "fail_on_nan"

    def __init__(self, metrics: tuple[Metric, ...], node: int, attempt: int) -> None:
        self._patterns = {metric.name: re.compile(metric.pattern) for metric in metrics}
        self._node, self._attempt = node, attempt

    def observe(self, rank: int, text: bytes) -> tuple[object, ...]:
        """It reports at once, because the line may be the program's last."""
        if not _MIGHT_BE.search(text):
            return ()
        for line in re.split(r"[\r\n]", _COLOUR.sub("", text.decode(errors="replace"))):
            for name, pattern in self._patterns.items():
                if word := not_finite(pattern, line[:_LONGEST_LINE]):
                    message = f"{name} became {word.lower()} on rank {rank}, and the job has `fail_on_nan`"
                    return (events.Trouble(Fault(Reason.NAN, message, self._node, rank), self._attempt),)
        return ()


def not_finite(pattern: re.Pattern[str], line: str) -> str:
    """The word that stands where the pattern takes its value from; empty if that is a number, or nothing."""
    words = list(_NOT_FINITE.finditer(line))[:_MOST_WORDS]
    as_printed = pattern.search(line)
    if as_printed and (word := _NOT_FINITE.fullmatch(_value(as_printed))):
        return word[0]
    for stand_in in _STAND_INS if words else ():
        rewritten, places, end = "", {}, 0
        for word in words:
            rewritten += line[end : word.start()]
            places[len(rewritten)] = word[0]
            rewritten, end = rewritten + stand_in, word.end()
        found = pattern.search(rewritten + line[end:])
        if not found or _value(found) != stand_in or _begins_inside_a_word(found):
            continue
        if as_printed and as_printed.start() <= found.start():  # the line has a value of its own there
            continue
        start, stop = found.span(value_group(pattern))
        return next((text for place, text in places.items() if start <= place < stop), "")
    return ""


def _value(found: re.Match[str]) -> str:
    """Without the punctuation that a loose `(\\S+)` also takes."""
    return (found[value_group(found.re)] or "").strip().lstrip("([").rstrip(".,;:)]}%")


def _begins_inside_a_word(found: re.Match[str]) -> bool:
    """As `loss=` does in `best_loss=inf`, which many programs print before their first step."""
    return found.start() > 0 and _INSIDE_A_WORD.match(found.string, found.start() - 1) is not None


def value_group(pattern: re.Pattern[str]) -> int:
    """The group named `value`, else the first one that is not `step`, else the whole match."""
    others = (index for index in range(1, pattern.groups + 1) if index != pattern.groupindex.get("step"))
    return pattern.groupindex.get("value") or next(others, 0)
