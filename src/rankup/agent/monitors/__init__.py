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

    def observe(self, rank: int, text: bytes) -> Iterable[object]:
        """The events that some whole lines of a rank call for. The rank waits for this, so it must be quick."""
        return ()

    def check(self) -> Iterable[object]:
        """The events to report now. It is called about once a second."""
        return ()


class Watch:
    """Runs monitors in a thread of its own, until `end`."""

    def __init__(
        self,
        makers: Iterable[Callable[[], Monitor]],
        report: Callable[[object], None],
        say: Callable[[LogEvent], None],
    ) -> None:
        self._report, self._say = report, say
        self._monitors: tuple[Monitor, ...] = ()
        for make in makers:
            try:
                self._monitors += (make(),)
            except Exception as error:  # a pattern may use what the image's Python is too old for
                say(LogEvent("notice", f"a monitor cannot start, and is off for this attempt: {error!r}"))
        self._ended = threading.Event()
        spawn(self._run)

    def observe(self, rank: int, text: bytes) -> None:
        for monitor in self._monitors:
            try:
                for event in monitor.observe(rank, text):
                    self._report(event)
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
        self._report(events.Quiet(0))  # stale figures must not end the attempt
        self._report(events.Checked(None))
        self._say(LogEvent("notice", f"the {broken.name} monitor failed, and is off for this attempt: {error!r}"))
