"""What a node knows of its health and of its ranks' progress. It travels with each heartbeat."""

import enum
from dataclasses import dataclass
from typing import Optional, Tuple


class Sign(enum.Enum):
    """What shows progress, the best first."""

    COLLECTIVES = "collectives"
    METRICS = "metrics"
    OUTPUT = "output"


@dataclass(frozen=True)
class Ailment:
    """Why a node fails its health check."""

    text: str
    is_hardware: bool = False  # whether no mistake in the job could look the same


@dataclass(frozen=True)
class Pace:
    """The share of a rank's time that it lately spent outside collectives, and the samples that say so."""

    rank: int
    busy: float
    samples: int


@dataclass(frozen=True)
class Vitals:
    """Times are in seconds before now."""

    sign: Sign
    still: float = 0  # since the last sign of progress
    idle: float = 0  # since that, or since a rank was last seen at other work
    training: Optional[float] = None  # since training began
    is_steady: bool = False  # whether start-up is over
    paces: Tuple[Pace, ...] = ()
    # The rest is filled in only once the ranks stand still.
    waiting: int = 0  # how many are inside a collective
    absent: Tuple[int, ...] = ()  # those that are not
    silent: Tuple[int, ...] = ()  # those that cannot say, since they hold the GIL or are stopped
    is_spinning: bool = False  # whether one that does not wait uses the CPU or a disk, all in one function
