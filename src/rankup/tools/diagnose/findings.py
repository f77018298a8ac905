"""What a scan keeps of the logs: a bounded number of lines for each signature, and rankup's own events."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from rankup.base.formats.terminal import safe
from rankup.base.secrets import Masker, mask
from rankup.runs import Event
from rankup.tools.diagnose.model import Evidence
from rankup.tools.diagnose.signatures import Signature, causes

QUOTE_LIMIT = 600

_PLACE_IN_JOB = re.compile(r"-(launcher|master|worker|\d++)(-.{0,253})?$|(?<!\d)\d++$")


@dataclass(slots=True, eq=False)
class Hit:
    """The first line of one kind from one process. `count` and the `last` fields cover its repeats."""

    signature: Signature
    source: str
    line: int | None
    text: str
    pod: str = ""
    host: str = ""
    rank: int | None = None
    local: int | None = None
    time: float | None = None
    attempt: int | None = None
    groups: dict[str, str] = field(default_factory=dict)
    before: tuple[str, ...] = ()  # the messages that led up to it from the same process
    uncaught: bool = False
    survived: bool = False  # training went on after it
    after_progress: bool = False
    count: int = 1
    last_line: int = 0
    last_time: float | None = None

    @property
    def stream(self) -> str:
        """The pod, or the file where lines do not name one."""
        return self.pod or self.source

    @property
    def job(self) -> str:
        """What its pod's name has in common with the rest of the job's, since a saved log may hold several jobs."""
        return _PLACE_IN_JOB.sub("", (self.pod or self.host).partition(".")[0])

    @property
    def weight(self) -> int:
        """How strongly it speaks for its cause."""
        return self.signature.weight or causes()[self.signature.cause].weight

    def quote(self) -> Evidence:
        """The line as it may be shown."""
        return quote(self.source, self.line, self.text)


def stated(cause: str, source: str, text: str, *, weight: int = 0, summary: str = "") -> Hit:
    """A cause that Kubernetes or the agent states outright, to be weighed against those in the logs."""
    signature = Signature(source, cause=cause, weight=weight, summary=summary, certain=True)
    return Hit(signature, source, None, text)


def deleted(source: str, text: str, weight: int) -> Hit:
    """A pod that went away. An eviction leaves no trace once its pod is gone, so the two cannot be told apart."""
    return stated("preemption", source, text, weight=weight, summary="A pod was deleted or evicted during the run.")


def quote(source: str, line: int | None, text: str) -> Evidence:
    """Evidence that is safe to show: masked, free of control characters, and of a readable length."""
    text = " ".join(mask(safe(text[: QUOTE_LIMIT * 8])).split())
    return Evidence(source, line, text if len(text) <= QUOTE_LIMIT else text[:QUOTE_LIMIT] + "...")


@dataclass(frozen=True)
class Told:
    """An event from a node's agent, and where it stood."""

    event: Event
    source: str
    line: int | None
    pod: str
    attempt: int


@dataclass
class Findings:
    """All that is known of one run."""

    hits: list[Hit] = field(default_factory=list)
    events: list[Told] = field(default_factory=list)
    lengths: dict[str, int] = field(default_factory=dict)  # each source's number of lines

    def hide(self, masker: Masker) -> None:
        """Take the run's own secrets out of every line that may be quoted."""
        for hit in self.hits:
            hit.text, hit.before = masker.known_only(hit.text), tuple(map(masker.known_only, hit.before))

    def named(self, *names: str) -> list[Hit]:
        """The hits of these symptoms, facts or causes."""
        return [hit for hit in self.hits if hit.signature.name in names]


def earliest(hits: Iterable[Hit]) -> list[Hit]:
    """By time where lines have one, then by place, so that the order of the pods in a file does not matter."""
    return sorted(hits, key=lambda hit: (hit.time is None, hit.time or 0, hit.stream, hit.line or 0))
