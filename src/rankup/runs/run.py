"""The handle on a run that every backend provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator

from rankup.base.errors import Problem
from rankup.runs.lines import LogLine
from rankup.runs.status import Record, Status


class Run(ABC):
    """A started run. Its methods may be called from several threads."""

    id: str
    record: Record
    warnings: tuple[Problem, ...] = ()  # raised while it was planned and submitted

    @abstractmethod
    def status(self) -> Status:
        """How the run stands now."""

    @abstractmethod
    def wait(self, timeout: float | None = None) -> Status:
        """Wait until the run ends. After `timeout` seconds, return its status as it stands: check `done`."""

    @abstractmethod
    def logs(self, follow: bool = False, rank: int | None = None) -> Iterator[LogLine]:
        """The run's output from its start, or one rank's. With `follow`, until the run ends."""

    def output(self) -> Iterator[str | LogLine]:
        """As `logs(follow=True)`, but faster to print: ranks' ordinary lines may come in blocks of text.

        A block holds whole lines under their prefixes, with no control characters and none of NCCL's lines.
        """
        return self.logs(follow=True)

    @abstractmethod
    def stop(self) -> None:
        """Send the ranks SIGTERM and free their GPUs. The logs stay."""

    @abstractmethod
    def stacks(self) -> dict[int, str]:
        """Each running rank's Python stacks as `faulthandler` writes them; empty where they cannot be taken."""
