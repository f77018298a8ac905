"""Ends a run whose NCCL has taken a slow path that the job forbids."""

from __future__ import annotations

import time
from typing import Iterator

from rankup.agent.gang import events
from rankup.agent.monitors import Monitor
from rankup.agent.nccl import NcclReader
from rankup.agent.protocol.events import Fault, Reason
from rankup.agent.protocol.settings import Settings

_CONNECTING_SECONDS = 10  # NCCL's first channels may copy through the host although later ones do not


class FabricMonitor(Monitor):
    name = "fabric"

    def __init__(self, settings: Settings, node: int, attempt: int) -> None:
        self._settings, self._node, self._attempt = settings, node, attempt
        self._reader = NcclReader()
        self._seen = self._reader.host("")
        self._copying_since: float | None = None

    def observe(self, rank: int, text: bytes) -> tuple[object, ...]:
        if b"NCCL INFO" in text:
            for line in text.decode(errors="replace").split("\n"):
                self._reader.feed(line, host="")
        return ()

    def check(self) -> Iterator[object]:
        if self._settings.fast and "socket" in self._seen.transports():
            yield self._trouble(f"NCCL fell back to sockets on node {self._node}")
        elif self._settings.gpudirect and self._seen.staged and not self._seen.direct:
            self._copying_since = self._copying_since or time.monotonic()
            if time.monotonic() - self._copying_since > _CONNECTING_SECONDS:
                yield self._trouble(f"NCCL copies through host memory on node {self._node}: no channel uses GPUDirect")

    def _trouble(self, message: str) -> events.Trouble:
        return events.Trouble(Fault(Reason.FALLBACK, message, self._node), self._attempt)
