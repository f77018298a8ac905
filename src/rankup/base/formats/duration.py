"""Durations written as `90s`, `2h` or `1h30m`."""

from __future__ import annotations

import re
from datetime import UTC, datetime

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([dhms]) ?"


def parse(text: str) -> float:
    """Seconds. A bare number raises ValueError: readers disagree on its unit."""
    if not re.fullmatch(f"(?:{_PART})+", text.lower()):
        raise ValueError(f"{text!r} is not a duration with a unit, such as 90s, 30m or 2h")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text.lower()))


def show(seconds: float) -> str:
    """The two largest units, as in `2h5m`."""
    left, parts = max(0, round(seconds)), list[str]()
    for unit, size in _UNITS.items():
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"


def seconds_since(timestamp: str | None) -> float:
    """The age of an RFC 3339 time."""
    return (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds() if timestamp else 0.0
