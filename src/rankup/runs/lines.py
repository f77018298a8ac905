"""A node's log lines, parsed. `rankup.agent.protocol.events` describes what the agent writes there."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rankup.base.secrets import Masker

Event = dict[str, Any]

EVENT_PREFIX = "[rankup] "
_RANK = re.compile(r"\[rank([0-9]{1,7})\]: ?")


@dataclass(slots=True)
class LogLine:
    """One line of a run's output, without its prefix or line end. `text` is not yet safe for a terminal."""

    text: str
    node: int | None = None  # the node's index in the run
    rank: int | None = None
    pod: str = ""
    time: str = ""  # RFC 3339
    event: Event | None = None  # when set, `text` is its message

    @property
    def is_gap(self) -> bool:
        return self.event is not None and self.event["event"] == "gap"

    def masked(self, masker: Masker) -> LogLine:
        text = masker.known_only(self.text)
        return self if text is self.text else replace(self, text=text)

    def __str__(self) -> str:
        if self.rank is not None:
            return f"[rank{self.rank}]: {self.text}"
        source = "launcher" if self.node is None or self.node < 0 else f"node{self.node}"
        return f"[{source}]: {self.text}"


def parse_event(text: str) -> Event | None:
    """The event in a log line or a termination message, if it holds one."""
    try:
        event = json.loads(text.removeprefix(EVENT_PREFIX))
    except (ValueError, RecursionError):
        return None
    valid = isinstance(event, dict) and all(isinstance(event.get(key), str) for key in ("event", "message"))
    return event if valid else None


def parse_line(text: str, node: int | None = None, pod: str = "", time: str = "") -> LogLine:
    """Tell a rank's output from an event and from the rest."""
    if found := _RANK.match(text):
        return LogLine(text[found.end() :], node, int(found[1]), pod, time)
    if text.startswith(EVENT_PREFIX) and (event := parse_event(text)):
        return LogLine(event["message"], node, None, pod, time, event)
    return LogLine(text, node, None, pod, time)


def format_line(line: LogLine) -> str:
    """The line as its node wrote it, under its time."""
    if line.event:
        return f"{line.time} {EVENT_PREFIX}{json.dumps(line.event)}"
    if line.rank is not None:
        return f"{line.time} [rank{line.rank}]: {line.text}"
    return f"{line.time} {line.text}"


def gap_line(message: str, node: int | None = None, pod: str = "", time: str = "") -> LogLine:
    """Stands where lines are, or may be, missing."""
    return LogLine(message, node, None, pod, time, {"event": "gap", "message": message})
