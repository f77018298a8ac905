"""What watches an attempt on one node. A monitor only reports events, and one that breaks is switched off."""

from __future__ import annotations

import threading
from typing import Callable, Iterable

from rankup.agent.gang import events
from rankup.agent.loop import spawn
from rankup.agent.protocol.events import LogEvent

_CHECK_SECONDS = 1


class Monitor:
    name = ""

    def observe(self, text: bytes) -> None:
        """Some whole lines that a rank has printed. The rank waits for this, so it must be quick."""

    def check(self) -> Iterable[object]:
        """The events to report now. It is called about once a second."""
        return ()


class Watch:
    """Runs monitors in a thread of its own, until `end`."""

    def __init__(
        self, monitors: Iterable[Monitor], report: Callable[[object], None], say: Callable[[LogEvent], None]
    ) -> None:
        self._monitors, self._report, self._say = tuple(monitors), report, say
        self._ended = threading.Event()
        spawn(self._run)

    def observe(self, text: bytes) -> None:
        for monitor in self._monitors:
            try:
                monitor.observe(text)
            except Exception as error:
                self._switch_off(monitor, error)

    def end(self) -> None:
        self._ended.set()

    def _run(self) -> None:
        while not self._ended.wait(_CHECK_SECONDS):
            for monitor in self._monitors:
                try:
                    for event in monitor.check():
                        self._report(event)
                except Exception as error:
                    self._switch_off(monitor, error)

    def _switch_off(self, broken: Monitor, error: Exception) -> None:
        self._monitors = tuple(monitor for monitor in self._monitors if monitor is not broken)
        self._report(events.Quiet(0))  # a stale figure must not end the attempt
        self._say(LogEvent("notice", f"the {broken.name} monitor failed, and is off for this attempt: {error!r}"))
