"""Counts and lists, as the tools' messages write them."""

from collections.abc import Sequence


def counted(number: int, noun: str) -> str:
    """`1 node` or `3 nodes`."""
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def some(names: Sequence[str], most: int = 3) -> str:
    """A list that stays one line long for a thousand nodes."""
    listed = ", ".join(names[:most])
    if len(names) > most:
        return f"{listed} and {len(names) - most} more"
    return listed
