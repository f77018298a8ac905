"""What an agent can be told to do."""

from __future__ import annotations

from dataclasses import dataclass

from rankup.agent.journal import Journal
from rankup.agent.protocol.events import LogEvent


@dataclass
class Dial:
    """Look for the lead until it answers, then report `Linked`."""


@dataclass
class TellLead:
    message: object


@dataclass
class LeaveLead:
    """Close the link to the lead, with no `LeadGone` to follow."""


@dataclass
class TellNodes:
    peers: tuple[int, ...]
    message: object


@dataclass
class DropNode:
    """Close a peer's link, with no `NodeGone` to follow."""

    peer: int


@dataclass
class Examine:
    """Check this node's health, then report `Examined`."""


@dataclass
class Launch:
    """Start this node's share of an attempt."""

    attempt: int
    master: str
    hosts: tuple[str, ...]


@dataclass
class Halt:
    """Send the ranks SIGTERM, and SIGKILL after `grace` seconds, then report `RanksGone`.

    A second halt can only shorten the grace.
    """

    grace: float
    record_stacks: bool = False
    mute_launcher: bool = False  # one that is being killed has only misleading things to say
    may_restart: bool = False  # if so, the ranks' GPU memory must be free before they count as gone


@dataclass
class Keep:
    """Store the journal where the client and later pods can read it."""

    journal: Journal


@dataclass
class Say:
    event: LogEvent


@dataclass
class Exit:
    code: int
    last_words: LogEvent
