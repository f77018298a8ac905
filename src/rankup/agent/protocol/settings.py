"""What the planner decides for the agent. It travels as JSON in the node script."""

import re
from dataclasses import dataclass
from typing import Optional, Tuple

FROZEN_AFTER = "RANKUP_FROZEN_AFTER"  # the one setting that users give as a variable
DEFAULT_FROZEN_AFTER = 30.0
MIN_FROZEN_AFTER = 2  # two heartbeats

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([smhd]|$) ?"


@dataclass(frozen=True)
class Settings:
    """Times are in seconds."""

    port: int
    start_timeout: int
    retries: int = 0
    timeout: Optional[int] = None
    stall_timeout: Optional[int] = None
    stop_grace: float = 100
    fault_grace: float = 3
    mpi: bool = False  # only the lead starts a launcher, which reaches the other nodes
    fast: bool = False  # a fall back to sockets ends the run
    gpudirect: bool = False  # so does copying through host memory
    history: Optional[str] = None  # the folder that holds every run's history
    history_limit: Optional[int] = None  # bytes of log that each node keeps there
    record: str = ""  # stored with the history, for readers that have no cluster
    secrets: Tuple[str, ...] = ()  # the variables whose values are kept out of the history
    guess_secrets: bool = False  # whether others may hold secrets too, and only their names can tell


def parse_frozen_after(text: str) -> float:
    """Seconds from `45`, `90s` or `1m30s`.

    Raises:
        ValueError: with what is wrong.
    """
    text = text.strip().lower()
    if not re.fullmatch(f"(?:{_PART}){{1,4}}", text):
        raise ValueError(f"{FROZEN_AFTER} is not a duration")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))
    if seconds < MIN_FROZEN_AFTER:
        raise ValueError(f"{FROZEN_AFTER} is under {MIN_FROZEN_AFTER} s, so healthy nodes would be taken for dead")
    return seconds
