"""The node's log. Only threads write to it, so a reader that is stuck never looks like a frozen node."""

from __future__ import annotations

import contextlib
import fcntl
import os
import queue
import termios
import threading
import time
from typing import Callable

from rankup.agent.loop import spawn

_LONGEST_LINE = 16 << 20
_BAR_SECONDS = 2  # between samples of a progress bar
_TAIL = 2000
_DRAIN_SECONDS = 10


class Output:
    """Writes whole lines to standard output, and hands a `copy` to the history."""

    def __init__(self, copy: Callable[[bytes], None]) -> None:
        self._copy = copy
        self._lock = threading.Lock()
        self._queued: queue.Queue[bytes] = queue.Queue()
        self._written = 0
        spawn(self._write_queued)

    def write(self, lines: bytes) -> None:
        """It blocks while the log is not being read."""
        with self._lock, contextlib.suppress(OSError):
            self._copy(lines)
            self._written += len(lines)
            rest = memoryview(lines)
            while rest:
                rest = rest[os.write(1, rest) :]

    def write_later(self, lines: bytes) -> None:
        self._queued.put(lines)

    def _write_queued(self) -> None:
        while True:
            self.write(self._queued.get())
            self._queued.task_done()

    def flush(self) -> None:
        """Wait for what `write_later` was given, unless nobody reads it."""
        spawn(self._queued.join).join(_DRAIN_SECONDS)

    def drain(self) -> None:
        """containerd drops what is still on its way when a container ends: the very lines that say why."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        with contextlib.suppress(OSError):
            while fcntl.ioctl(1, termios.FIONREAD, bytes(4)) != bytes(4) and time.monotonic() < deadline:
                time.sleep(0.05)
        if self._written > 1 << 14:  # containerd has read it all, but a long log may not be on disk yet
            time.sleep(1)


class Pump:
    """Copies one process's output to the log in whole lines, in a thread of its own."""

    def __init__(
        self,
        output: Output,
        source: int | str,
        prefix: bytes = b"",
        observe: Callable[[bytes], None] | None = None,
        muted: bool = False,
    ) -> None:
        """`source` is a pipe, or the path of a FIFO."""
        self._output, self._prefix, self._observe = output, prefix, observe
        self.last_read = time.monotonic()
        self.tail = b""
        self.muted = muted
        self.thread = spawn(self._run, source)

    def _run(self, source: int | str) -> None:
        pending, sampled = bytearray(), time.monotonic()
        with contextlib.suppress(OSError), open(source, "rb", buffering=0) as stream:
            while data := stream.read(1 << 16):
                pending += data
                self.last_read = time.monotonic()
                if b"\n" in data:
                    end = pending.rfind(b"\n")
                    self._pass_on(bytes(pending[:end]))
                    del pending[: end + 1]
                    continue
                # A progress bar redraws its line and never ends it.
                is_bar_due = b"\r" in data and self.last_read - sampled > _BAR_SECONDS
                if is_bar_due or len(pending) > _LONGEST_LINE:
                    self._pass_on(bytes(pending))
                    pending, sampled = bytearray(), self.last_read
        if pending:
            self._pass_on(bytes(pending))

    def _pass_on(self, text: bytes) -> None:
        self.tail = (self.tail + text[-_TAIL:])[-_TAIL:]
        if self._observe:
            self._observe(text)
        if prefix := self._prefix:
            text = prefix + text.replace(b"\n", b"\n" + prefix)
            text = text.replace(prefix + prefix, prefix)  # PyTorch puts the same prefix on its tracebacks
        if not self.muted:
            self._output.write(text + b"\n")
