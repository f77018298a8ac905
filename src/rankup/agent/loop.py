"""The agent's one thread of decisions. It only waits for sockets; whatever may block runs in another thread."""

from __future__ import annotations

import contextlib
import functools
import queue
import selectors
import signal
import socket
import threading
from typing import Any, Callable


def spawn(function: Callable[..., object], *arguments: Any) -> threading.Thread:
    """Start a thread that cannot keep the agent from exiting."""
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


class Loop:
    """Calls back when a socket is ready, and runs what threads and signals have posted."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._posted: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._bell, self._rope = socket.socketpair()
        self._rope.setblocking(False)
        self.watch(self._bell, lambda: self._bell.recv(4096))

    def watch(self, sock: socket.socket, on_ready: Callable[[], object], writing: bool = False) -> None:
        """Call `on_ready` whenever `sock` can be read or, with `writing`, written. It replaces an earlier watch."""
        events = selectors.EVENT_READ | selectors.EVENT_WRITE if writing else selectors.EVENT_READ
        self.forget(sock)
        self._selector.register(sock, events, on_ready)

    def forget(self, sock: socket.socket) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(sock)

    def post(self, function: Callable[..., object], *arguments: Any) -> None:
        """Have the loop call `function`. Safe from any thread, and from a signal handler."""
        self._posted.put(functools.partial(function, *arguments))
        with contextlib.suppress(OSError):  # it is full, so the loop is about to wake anyway
            self._rope.send(b"!")

    def on_signal(self, number: int, function: Callable[[], object]) -> None:
        signal.set_wakeup_fd(self._rope.fileno(), warn_on_full_buffer=False)
        signal.signal(number, lambda *_: self.post(function))

    def turn(self, timeout: float) -> None:
        """Wait up to `timeout` seconds, and do all that is due."""
        for key, _ in self._selector.select(timeout):
            if self._selector.get_map().get(key.fd) is key:  # else an earlier callback has closed it
                key.data()
        for _ in range(self._posted.qsize()):
            self._posted.get()()

    def close(self) -> None:
        self._selector.close()
        self._bell.close()
        self._rope.close()
