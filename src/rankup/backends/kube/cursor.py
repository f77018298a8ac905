"""Remember a place in a container's log, so that a new request carries on where the last one broke off.

Logs are asked for with timestamps. The server can only resume by whole seconds, so the overlap is
discarded here, up to the last line that was handed over. If that line never comes, the log has been
rotated or replaced, and the caller is told.
"""

import re
from datetime import UTC, datetime

MAX_LINE = 16 << 20  # longer lines are handed over in pieces, to bound memory
RECENT_BYTES = 2048
# stdout and stderr are stamped by different threads, so a log's stamps can step back a little.
DISORDER_NS = 250_000_000

_STAMP = re.compile(rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.(\d{1,9}))?(?:Z|[+-]\d\d:\d\d)(?= )")


def nanoseconds(stamp: bytes) -> int:
    """Stamps are in the node's time zone, and finer than `datetime`."""
    found = _STAMP.match(stamp + b" ")
    if not found:
        return 0
    whole = datetime.fromisoformat(stamp.decode()).replace(microsecond=0)
    return int(whole.timestamp()) * 10**9 + int((found[1] or b"").ljust(9, b"0"))


class Cursor:
    def __init__(self) -> None:
        self.stamp = b""  # the timestamp of the last line handed over
        self.recent = b""  # the last bytes handed over
        self.missed = False  # whether this request went past the place without meeting it
        self._repeats = 0  # how many lines in a row bore that stamp
        self._to_meet = 0  # how many of those lines this request has yet to repeat
        self._place = 0  # that stamp in nanoseconds
        self._rest = bytearray()  # the start of a line whose end has not come

    @property
    def seeking(self) -> bool:
        return self._to_meet > 0

    def resume(self) -> str | None:
        """Get ready for a new request, and return its `sinceTime`."""
        self._rest = bytearray()
        self._to_meet = self._repeats
        self.missed = False
        if not self.stamp:
            return None
        self._place = nanoseconds(self.stamp)
        since = datetime.fromtimestamp((self._place - DISORDER_NS) // 10**9, UTC)
        return since.strftime("%Y-%m-%dT%H:%M:%SZ")

    def feed(self, chunk: bytes) -> bytes:
        """The whole, new lines that a chunk completes. Only `\\n` ends a line."""
        self._rest += chunk
        pieces = b""
        while len(self._rest) > MAX_LINE and self._rest.find(b"\n", 0, MAX_LINE + 1) < 0:
            pieces += self._rest[:MAX_LINE] + b"\n"
            self._rest[:MAX_LINE] = _stamp_at(self._rest, 0) + b" "
        end = self._rest.rfind(b"\n", max(0, len(self._rest) - len(chunk))) + 1
        block = pieces + self._rest[:end]
        del self._rest[:end]
        if self._to_meet:
            block = self._skip_overlap(block)
        if block:
            self._advance(block)
        return block

    def complaint(self) -> str:
        """What the kubelet wrote in place of a log. It reports some errors so, under status 200."""
        return "" if _stamp_at(self._rest, 0) else self._rest[:300].decode(errors="replace").strip()

    def flush(self) -> bytes:
        """The last line of a log that is known to be over, if it has no line end."""
        return self.feed(b"\n") if _stamp_at(self._rest, 0) else b""

    def _skip_overlap(self, block: bytes) -> bytes:
        start = 0
        while self._to_meet and start < len(block):
            stamp = _stamp_at(block, start)
            if stamp == self.stamp:
                self._to_meet -= 1
            elif nanoseconds(stamp) > self._place and stamp + b" " not in self.recent:
                self._to_meet, self.missed = 0, True
                break
            start = block.index(b"\n", start) + 1
        return block[start:]

    def _advance(self, block: bytes) -> None:
        self.recent = (self.recent + block[-RECENT_BYTES:])[-RECENT_BYTES:]
        last, repeats, is_only_stamp = _last_stamp(block)
        if is_only_stamp and last in (b"", self.stamp):
            self._repeats += repeats
        else:
            self.stamp, self._repeats = last, repeats


def _last_stamp(block: bytes) -> tuple[bytes, int, bool]:
    """A block's last timestamp, how many lines in a row end the block with it, and whether it has no other."""
    last, repeats = b"", 0
    start = len(block)
    while start:
        start = block.rfind(b"\n", 0, start - 1) + 1
        stamp = _stamp_at(block, start)
        if not stamp:
            continue
        if last and stamp != last:
            return last, repeats, False
        last = stamp
        repeats += 1
    return last, repeats, True


def _stamp_at(data: bytes | bytearray, start: int) -> bytes:
    found = _STAMP.match(data, start)
    return bytes(found[0]) if found else b""
