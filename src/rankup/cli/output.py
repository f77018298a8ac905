"""A run's log lines on their way to a terminal or a pipe."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Self, TextIO

from rankup.base.formats.terminal import safe
from rankup.cli.common import note, use_color
from rankup.runs import LogLine

_FLUSH_SECONDS = 0.05


class Output:
    """Writes in blocks, yet no line waits long. Once the reader is `gone`, lines are dropped."""

    def __init__(self, stream: TextIO) -> None:
        self.gone = False
        self._stream = stream
        self._color = use_color(stream)
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._open = threading.Event()
        self._open.set()

    def __enter__(self) -> Self:
        threading.Thread(target=self._keep_flushing, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        """Python aborts if it shuts down while a thread is inside a stream, so wait for that thread."""
        self._closed.set()
        if self._lock.acquire(timeout=2):
            self._lock.release()

    def write(self, line: LogLine) -> None:
        """One line under its prefix. It is made safe first, or a `\\r` would take the prefix along."""
        line.text = safe(line.text, self._color)
        self.write_text(f"{line}\n")

    def write_text(self, text: str) -> None:
        """Text that is safe already."""
        if not self._open.is_set():
            self._open.wait()
        with self._lock:
            try:
                if not self._closed.is_set():
                    self._stream.write(text)
            except OSError:
                self._discard(self._stream)

    def flush(self) -> None:
        """Hand over what is buffered. It blocks while the reader does."""
        with self._lock:
            try:
                if not self._closed.is_set():
                    self._stream.flush()
            except OSError:
                self._discard(self._stream)

    def note(self, text: str, color: str | None = None) -> None:
        """A line on stderr, whose reader may have left too."""
        try:
            if not self._closed.is_set():
                note(text, color)
        except OSError:
            self._discard(sys.stderr)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Hold lines back, so that a question stays on the screen."""
        self._open.clear()
        try:
            yield
        finally:
            self._open.set()

    def _keep_flushing(self) -> None:
        while not self._closed.wait(_FLUSH_SECONDS):
            self.flush()

    def _discard(self, stream: TextIO) -> None:
        self.gone = self.gone or stream is self._stream
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
