"""Says how long this node's ranks have printed nothing. The lead decides whether the whole gang has stalled."""

from __future__ import annotations

from typing import Iterator

from rankup.agent.gang import events
from rankup.agent.monitors import Monitor
from rankup.agent.ranks import Share


class StallMonitor(Monitor):
    name = "stall"

    def __init__(self, share: Share) -> None:
        self._share = share

    def check(self) -> Iterator[object]:
        yield events.Quiet(round(self._share.seconds_quiet(), 1))
