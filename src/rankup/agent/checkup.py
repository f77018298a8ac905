"""`health_check` on this node: the built-in checks, then the user's command. The lead draws the conclusions."""

from __future__ import annotations

import signal
import time
from typing import Callable

from rankup.agent import processes
from rankup.agent.gang import events
from rankup.agent.loop import spawn
from rankup.agent.monitors.health import Hardware
from rankup.agent.output import Pump
from rankup.agent.protocol.events import LogEvent, ending
from rankup.agent.protocol.settings import Health
from rankup.agent.protocol.vitals import Ailment
from rankup.agent.ranks import Surroundings

LONGEST_SECONDS = 600


class Checkup:
    """Reports `Examined` after each `begin`. Call it from the loop's thread only. `post` runs a function there."""

    def __init__(self, around: Surroundings, health: Health, post: Callable[..., None]) -> None:
        self._around, self._health, self._post = around, health, post
        self._hardware = Hardware(health)
        self._deadline: float | None = None  # while one is under way
        self._command: tuple[int, Pump] | None = None  # its process group and its output
        self._said: set[str] = set()

    def begin(self) -> None:
        self._deadline = time.monotonic() + LONGEST_SECONDS
        spawn(self._look_at_hardware)

    def expire(self) -> None:
        if self._deadline is not None and time.monotonic() > self._deadline:
            self._end(Ailment(f"the check did not end within {LONGEST_SECONDS // 60} minutes"))

    def _look_at_hardware(self) -> None:
        ailment = None
        try:
            ailment = self._hardware.ailment()
        except Exception as error:  # a bug here must not keep a healthy node from training
            self._hardware.unchecked.add(f"the hardware, since the check broke with {error!r}")
        self._post(self._on_hardware, ailment)

    def _on_hardware(self, ailment: Ailment | None) -> None:
        for what in sorted(self._hardware.unchecked - self._said):
            self._said.add(what)
            self._around.say(LogEvent("notice", f"`health_check` cannot check {what}"))
        if ailment or not self._health.has_command or self._deadline is None:
            self._end(ailment)
            return
        try:
            group, pipe = self._around.children.start("health", self._on_command_exit)
            self._command = (group, Pump(self._around.output, pipe))
        except OSError as error:
            self._end(Ailment(f"the command cannot start: {error}"))

    def _on_command_exit(self, code: int) -> None:
        if self._command:
            processes.signal_group(self._command[0], signal.SIGKILL)  # what it left running could hold a GPU
            spawn(self._await_last_lines, self._command[1], code)
            self._command = None

    def _await_last_lines(self, output: Pump, code: int) -> None:
        output.thread.join(2)
        self._post(self._end, Ailment(f"the command {ending(code)}") if code else None)

    def _end(self, ailment: Ailment | None) -> None:
        if self._deadline is None:
            return
        self._deadline = None
        if self._command:
            processes.signal_group(self._command[0], signal.SIGKILL)
        if ailment:
            self._around.say(LogEvent("unhealthy", f"this node fails its health check: {ailment.text}"))
        self._around.report(events.Examined(ailment))
