"""Messages as frames on a stream: four bytes of length, then JSON that is deflated when it is long."""

from __future__ import annotations

import json
import socket
import struct
import zlib
from typing import Any, Sequence

from rankup.agent.protocol import codec
from rankup.agent.protocol.codec import Malformed

GREETING_LIMIT = 4 << 10  # bytes in a message from a peer that has proved nothing yet
MESSAGE_LIMIT = 32 << 20  # bytes in any other, before and after inflating

_LENGTH = struct.Struct(">I")
_DEFLATE_FROM = 2 << 10


def frame(message: object) -> bytes:
    """A dataclass, under its class's name."""
    body = json.dumps([type(message).__name__, codec.to_plain(message)], separators=(",", ":")).encode()
    if len(body) >= _DEFLATE_FROM:
        body = zlib.compress(body, 1)
    return _LENGTH.pack(len(body)) + body


class Reader:
    """Cuts a stream into messages of the expected `kinds`. This is the one place where a message is checked."""

    def __init__(self, kinds: Sequence[type], limit: int) -> None:
        self._buffer = bytearray()
        self.expect(kinds, limit)

    def expect(self, kinds: Sequence[type], limit: int) -> None:
        """Change what the next messages may be."""
        self._kinds = {kind.__name__: kind for kind in kinds}
        self._limit = limit

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def take(self) -> Any:
        """The next message, or None until it is whole.

        Raises:
            Malformed: the stream is not ours, and cannot be read further.
        """
        if len(self._buffer) < _LENGTH.size:
            return None
        (length,) = _LENGTH.unpack_from(self._buffer)
        if length > self._limit:
            raise Malformed("the message is too long")
        end = _LENGTH.size + length
        if len(self._buffer) < end:
            return None
        body = bytes(self._buffer[_LENGTH.size : end])
        del self._buffer[:end]
        parsed = codec.parse(body if body.startswith(b"[") else inflate(body, self._limit))
        if not (isinstance(parsed, list) and len(parsed) == 2 and isinstance(parsed[0], str)):
            raise Malformed("the message has no name")
        if parsed[0] not in self._kinds:
            raise Malformed("the message is not expected here")
        return codec.from_plain(self._kinds[parsed[0]], parsed[1])

    def receive(self, sock: socket.socket) -> Any:
        """Wait on a blocking socket for the next message.

        Raises:
            OSError: the stream ended first.
        """
        while (message := self.take()) is None:
            data = sock.recv(1 << 16)
            if not data:
                raise ConnectionResetError("the other side hung up")
            self.feed(data)
        return message


def inflate(data: bytes, limit: int) -> bytes:
    """Undo `zlib.compress`, unless that gives more than `limit` bytes."""
    stream = zlib.decompressobj()
    try:
        plain = stream.decompress(data, limit)
    except zlib.error:
        raise Malformed("it is not deflated data") from None
    if not stream.eof:
        raise Malformed("it is cut short, or too long")
    return plain
