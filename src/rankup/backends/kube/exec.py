"""Run a command in a container, over the WebSocket protocol that kubectl uses.

Each message starts with the number of its channel. Only version 5 of the protocol (Kubernetes 1.30)
can say that the input has ended, so on older clusters a command must not wait for that.
"""

import asyncio
import base64
import contextlib
import json
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import httpcore2
from wsproto.connection import Connection, ConnectionState, ConnectionType
from wsproto.events import BytesMessage, CloseConnection, Event, Ping

from rankup.backends.kube.errors import Unreachable
from rankup.backends.kube.loop import in_thread
from rankup.backends.kube.session import Params, Request, Session
from rankup.base.errors import ClusterError

STDIN = 0
STDOUT = 1
STDERR = 2
STATUS = 3
RESIZE = 4
CLOSE = 255
CLOSING_PROTOCOL = "v5.channel.k8s.io"
BLOCK = 1 << 16
PING_SECONDS = 15


@dataclass(frozen=True)
class ExecResult:
    code: int
    stdout: bytes
    stderr: bytes


class _Channels:
    def __init__(self, stream: Any, protocol: str) -> None:
        self._stream, self._protocol = stream, protocol
        self._socket = Connection(ConnectionType.CLIENT)
        self._writing = asyncio.Lock()

    async def send(self, channel: int, data: bytes) -> None:
        await self._write(BytesMessage(bytes([channel]) + data))

    async def send_input(self, source: bytes | int) -> None:
        if isinstance(source, bytes):
            for start in range(0, len(source), BLOCK):
                await self.send(STDIN, source[start : start + BLOCK])
        else:
            while block := await _read(source):
                await self.send(STDIN, block)
        if self._protocol == CLOSING_PROTOCOL:
            await self.send(CLOSE, bytes([STDIN]))

    async def send_size(self, terminal: int) -> None:
        """Polls, because only the main thread may handle SIGWINCH."""
        sent = None
        while True:
            if (size := os.get_terminal_size(terminal)) != sent:
                await self.send(RESIZE, json.dumps({"Width": size.columns, "Height": size.lines}).encode())
                sent = size
            await asyncio.sleep(0.25)

    async def keep_alive(self) -> None:
        while True:
            await asyncio.sleep(PING_SECONDS)
            await self._write(Ping())

    async def receive(self) -> AsyncIterator[tuple[int, bytes]]:
        message = bytearray()
        with contextlib.suppress(httpcore2.NetworkError, OSError):
            while data := await self._stream.read(BLOCK):
                self._socket.receive_data(data)
                for event in self._socket.events():
                    if isinstance(event, CloseConnection):
                        return
                    if isinstance(event, Ping):
                        await self._write(event.response())
                    elif isinstance(event, BytesMessage):
                        message += event.data
                        if event.message_finished and message:
                            yield message[0], bytes(message[1:])
                            message.clear()

    async def _write(self, event: Event) -> None:
        async with self._writing:
            if self._socket.state is ConnectionState.OPEN:
                # A command may end without reading its input. The reader finds out how it ended.
                with contextlib.suppress(httpcore2.NetworkError, OSError):
                    await self._stream.write(self._socket.send(event))


async def _read(descriptor: int) -> bytes:
    """Waits before it reads, so that no read is left behind to swallow a key once the command has ended."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    with contextlib.suppress(PermissionError):  # files cannot be waited for, and need not be
        loop.add_reader(descriptor, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(descriptor)
    return await in_thread(lambda: os.read(descriptor, BLOCK))


async def run(
    session: Session,
    path: str,
    container: str | None,
    command: Sequence[str],
    stdin: bytes | int | None,
    tty: bool,
) -> AsyncGenerator[tuple[int, bytes], None]:
    """Yield the command's output by channel and, last, its status."""
    streams = {"stdin": stdin is not None, "stdout": True, "stderr": not tty, "tty": tty}
    params: Params = {"container": container, "command": list(command), **streams}
    headers = {
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": base64.b64encode(os.urandom(16)).decode(),
        "Sec-WebSocket-Protocol": f"{CLOSING_PROTOCOL}, v4.channel.k8s.io",
    }
    request = Request("GET", path, params, headers=headers, repeatable=False)
    async with session.stream(request) as response:
        if response.status_code != 101:
            raise ClusterError("cannot run a command in the pod: a proxy on the way does not pass WebSockets")
        channels = _Channels(response.extensions["network_stream"], response.headers["Sec-WebSocket-Protocol"])
        senders = [asyncio.create_task(channels.keep_alive())]
        if stdin is not None:
            senders.append(asyncio.create_task(channels.send_input(stdin)))
        if tty and isinstance(stdin, int) and os.isatty(stdin):
            senders.append(asyncio.create_task(channels.send_size(stdin)))
        try:
            async for channel, data in channels.receive():
                if data:
                    yield channel, data
        finally:
            for sender in senders:
                sender.cancel()
            await asyncio.gather(*senders, return_exceptions=True)


def exit_code(status: bytes) -> int:
    """A missing status means that the output may be cut short, which must not pass for success."""
    try:
        outcome = json.loads(status)
    except ValueError:
        raise Unreachable("the connection to the pod was lost before the command ended") from None
    if outcome.get("status") == "Success":
        return 0
    for cause in outcome.get("details", {}).get("causes", []):
        if cause.get("reason") == "ExitCode":
            return int(cause["message"])
    raise ClusterError(f"cannot run the command in the pod: {outcome.get('message', 'no reason was given')}")


@contextlib.contextmanager
def raw_terminal(descriptor: int) -> Iterator[None]:
    """Pass every key, Ctrl-C included, to the other side."""
    import termios
    import tty

    saved = termios.tcgetattr(descriptor)
    tty.setraw(descriptor, termios.TCSANOW)
    try:
        yield
    finally:
        termios.tcsetattr(descriptor, termios.TCSADRAIN, saved)
