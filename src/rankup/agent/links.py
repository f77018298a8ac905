"""Connections that carry messages. Sending never blocks, so a peer that does not read delays nobody."""

from __future__ import annotations

import contextlib
import socket
import time
from collections import deque
from typing import Any, Callable

from rankup.agent.loop import Loop
from rankup.agent.protocol import wire
from rankup.agent.protocol.codec import Malformed

OUTBOX_LIMIT = 2 * wire.MESSAGE_LIMIT  # bytes that a peer may leave unread before it counts as gone

_READ_SIZE = 1 << 16
_ACCEPTS_PER_TURN = 64


class Link:
    """`on_message` gets each checked message. `on_end` is called once, unless this side closes first."""

    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        reader: wire.Reader,
        on_message: Callable[[Link, Any], None],
        on_end: Callable[[Link], None],
    ) -> None:
        self.reader, self.on_message, self.on_end = reader, on_message, on_end
        self._loop, self._sock = loop, sock
        self._outbox: deque[memoryview] = deque()
        self._unsent = 0
        self._awaits_room = False
        sock.setblocking(False)
        loop.watch(sock, self._on_ready)

    @property
    def is_open(self) -> bool:
        return self._sock.fileno() >= 0

    def send(self, message: object) -> None:
        self.send_frame(wire.frame(message))

    def send_frame(self, frame: bytes) -> None:
        """Many links can share one frame."""
        if not self.is_open:
            return
        if self._unsent > OUTBOX_LIMIT:
            self._loop.post(self._end)
            return
        self._outbox.append(memoryview(frame))
        self._unsent += len(frame)
        self._write()

    def flush(self, deadline: float) -> None:
        """For the agent's last moments: wait until all is sent, or until `time.monotonic` reaches `deadline`."""
        while self.is_open and self._outbox and time.monotonic() < deadline:
            time.sleep(0.01)
            self._write()

    def close(self) -> None:
        if self.is_open:
            self._loop.forget(self._sock)
            self._sock.close()

    def _on_ready(self) -> None:
        self._write()
        self._read()

    def _write(self) -> None:
        try:
            while self._outbox:
                sent = self._sock.send(self._outbox[0])
                self._unsent -= sent
                if rest := self._outbox.popleft()[sent:]:
                    self._outbox.appendleft(rest)
        except BlockingIOError:
            pass
        except OSError:
            # The link stays open until its end is read, because the peer's last messages may come first.
            self._outbox.clear()
            self._unsent = 0
        if self._awaits_room != bool(self._outbox):
            self._awaits_room = bool(self._outbox)
            self._loop.watch(self._sock, self._on_ready, writing=self._awaits_room)

    def _read(self) -> None:
        try:
            data = self._sock.recv(_READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self.reader.feed(data)
        try:
            while self.is_open and (message := self.reader.take()) is not None:
                self.on_message(self, message)
        except Malformed:
            self._end()
        if not data:
            self._end()

    def _end(self) -> None:
        if self.is_open:
            self.close()
            self.on_end(self)


def listen(loop: Loop, listener: socket.socket, on_accept: Callable[[socket.socket, Any], None]) -> None:
    """Pass each new connection and its address to `on_accept`."""

    def accept() -> None:
        with contextlib.suppress(OSError):  # none is left, or one was reset while it waited
            for _ in range(_ACCEPTS_PER_TURN):
                on_accept(*listener.accept())

    listener.listen(4096)
    listener.setblocking(False)
    loop.watch(listener, accept)


def bind(kind: int, host: str, port: int) -> socket.socket:
    """A socket on `host`, or with none, on every IPv4 and IPv6 address."""
    both = not host and socket.has_dualstack_ipv6()
    sock = socket.socket(socket.AF_INET6 if both else socket.AF_INET, kind)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if both:
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    sock.bind((host, port))
    return sock


def host_of(address: Any) -> str:
    """The IP address in a socket's address, spelled as DNS would give it."""
    return str(address[0]).replace("::ffff:", "")
