"""The stored form of a run's history, which agents write and the client reads.

    ID/INSTANCE/node-3-WRITER/about.json           an `About`
                              journal-000007.json  a `Journal`; the highest number that is whole counts
                              log-000004194304.txt lines under their times, named by where in the log they start
                              alive                when it last ran, from nodes 0 to 2
                              closed               the log's length. It is made last, so a log without it was cut off

Each agent writes to a folder of its own. No file is shared, locked, renamed or changed in the middle, which suits
NFS, Lustre and bucket mounts alike.
"""

import os
import time
from dataclasses import dataclass
from typing import Optional

from rankup.agent.journal import Journal, Seat
from rankup.agent.protocol import codec
from rankup.agent.protocol.events import LAUNCHER

VERSION = 1
ROOT = ".rankup/history"  # on the volume
ABOUT = "about.json"
ALIVE = "alive"
CLOSED = "closed"
WHOLE_JOURNALS = 3  # the nodes below this index store every node's seats, and the others only their own


@dataclass(frozen=True)
class About:
    """Who wrote a folder."""

    version: int
    run: str
    seat: Seat
    nodes: int
    started: float
    record: str = ""  # the run's record, as JSON


def writer_name(node: int, token: str) -> str:
    return f"launcher-{token}" if node == LAUNCHER else f"node-{node}-{token}"


def keeps_whole_journal(writer: str) -> bool:
    return writer.startswith(("launcher-", *(f"node-{node}-" for node in range(WHOLE_JOURNALS))))


def journal_name(number: int) -> str:
    return f"journal-{number:06d}.json"


def log_name(offset: int) -> str:
    return f"log-{offset:012d}.txt"


def stamp(seconds: float) -> str:
    """RFC 3339 in UTC, always of one length, so that times compare as text."""
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)) + f".{int(seconds % 1 * 1e6):06d}Z"


def read_journal(writer_folder: str) -> Optional[Journal]:
    """A writer's newest journal. A file that was cut short is passed over."""
    names = (name for name in os.listdir(writer_folder) if name.startswith("journal-"))
    for name in sorted(names, reverse=True):
        try:
            with open(os.path.join(writer_folder, name), "rb") as stream:
                return codec.loads(Journal, stream.read())
        except (OSError, codec.Malformed):
            continue
    return None
