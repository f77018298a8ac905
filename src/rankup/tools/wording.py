"""Lists, as the tools' messages write them."""

from collections.abc import Sequence


def some(names: Sequence[str], most: int = 3) -> str:
    """A list that stays one line long for a thousand nodes."""
    listed = ", ".join(names[:most])
    if len(names) > most:
        return f"{listed} and {len(names) - most} more"
    return listed
