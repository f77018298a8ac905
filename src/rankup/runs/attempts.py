"""The attempt in which each log line was written."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from rankup.runs.lines import LogLine
from rankup.runs.status import AttemptStatus


class AttemptTracker:
    """Show it a run's lines in order.

    An agent marks each start in its own log, which is exact whatever the nodes' clocks say. Where that mark has been
    rotated away or dropped, the journal's times decide.
    """

    def __init__(self, attempts: Sequence[AttemptStatus] = ()) -> None:
        self._attempts = attempts
        self._starts = [attempt.started for attempt in attempts]
        self._marked: dict[tuple[int | None, str], int] = {}  # by node and pod

    def see(self, line: LogLine) -> None:
        """Only events need to be shown."""
        match line.event:
            case {"event": "started", "attempt": int(attempt)}:
                self._marked[line.node, line.pod] = attempt
            case {"event": "gap"} if self._attempts:
                self._marked.pop((line.node, line.pod), None)

    def attempt_of(self, line: LogLine) -> int:
        marked = self._marked.get((line.node, line.pod))
        if marked is not None:
            return marked
        begun = bisect.bisect_right(self._starts, line.time)
        return self._attempts[begun - 1].attempt if begun else 0
