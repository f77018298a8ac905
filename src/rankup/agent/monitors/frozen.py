"""Finds ranks that a signal has stopped. Their peers would wait for them until NCCL's timeout."""

from __future__ import annotations

import time
from typing import Iterator

from rankup.agent import processes
from rankup.agent.gang import events
from rankup.agent.monitors import Monitor
from rankup.agent.protocol.events import Fault, Reason
from rankup.agent.ranks import Share

_SCAN_SECONDS = 3  # a scan reads a file for each process of the node


class FrozenMonitor(Monitor):
    name = "frozen"

    def __init__(self, share: Share, node: int, frozen_after: float) -> None:
        self._share, self._node, self._limit = share, node, frozen_after
        self._scanned = time.monotonic()
        self._stopped_since: dict[int, float] = {}  # by rank

    def check(self) -> Iterator[object]:
        now = time.monotonic()
        if now - self._scanned < _SCAN_SECONDS and not self._stopped_since:
            return
        self._scanned, ranks = now, self._share.groups()
        stopped = {ranks[each.group] for each in processes.listing() if each.is_stopped and each.group in ranks}
        self._stopped_since = {rank: self._stopped_since.get(rank, now) for rank in stopped}
        if frozen := [rank for rank, since in self._stopped_since.items() if now - since > self._limit]:
            message = f"rank {min(frozen)} on node {self._node} has been stopped for {self._limit:g} s"
            yield events.Trouble(Fault(Reason.FROZEN, message, self._node, min(frozen)), self._share.attempt)
