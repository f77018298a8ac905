"""The handle on a saved run."""

from __future__ import annotations

import heapq
import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from rankup.agent.journal import Journal
from rankup.backends.saved import layout
from rankup.backends.saved.layout import Instance, Segment, Writer
from rankup.base.errors import InputError
from rankup.runs import LogLine, NodeStatus, Run, Status, account, parse_line
from rankup.runs.backend import Backend
from rankup.runs.facts import Facts
from rankup.runs.lines import gap_line
from rankup.runs.run import Log, node_name

if TYPE_CHECKING:
    from rankup.spec.model import Job

_ALIVE_SECONDS = 150  # a live attempt is noted in the history every minute
_LONGEST_LINE = 32 << 20
_STAMP = re.compile(r"[0-9]{4}-[01][0-9]-[0-3][0-9]T[0-9:.]{8,18}Z")


class SavedBackend(Backend):
    """A reference is a folder's path."""

    def start(self, job: Job, run_id: str) -> Run:
        raise InputError("a folder can only hold a run's history", "start the run on a cluster, or with --local")

    def find(self, reference: str, *, unique: bool = False) -> Run:
        return SavedRun(Path(reference))

    def statuses(self) -> list[Status]:
        return []


class SavedRun(Run):
    """The newest instance in a folder. Each call reads the folder again, since agents may still be writing to it."""

    why_no_files = "a saved history holds logs, and the files stay on their volume"

    def __init__(self, folder: Path) -> None:
        found = layout.instances(folder)
        if not found:
            raise InputError("it holds no readable history", "`rankup save RUN -o FOLDER` writes one", file=str(folder))
        self.folder, self.place = folder, f"saved in {folder}"
        self.id, self.record, self.started = found[-1].run_id, found[-1].record, found[-1].started
        self._path, self._earlier = found[-1].path, [instance.path for instance in found[:-1]]

    def __repr__(self) -> str:
        return f"<Run {self.id} {self.place}>"

    def journal(self) -> Journal | None:
        return Instance(self._path).journal

    def status(self) -> Status:
        instance = Instance(self._path)
        journal, noted = instance.journal, instance.noted
        if noted and (noted.done or not (journal and journal.verdict)):
            status = _as_noted(noted)
        else:
            status = _from_journal(instance)
        if journal and journal.attempts:
            status = account.told(status, journal)
        gaps = [*status.gaps, *_missing_lines(instance, status)]
        if self._earlier:
            gaps.append(f"earlier runs or gangs with this id are not shown; the latest is in {self._earlier[-1]}")
        return replace(status, gaps=tuple(dict.fromkeys(gaps)))

    def wait(self, timeout: float | None = None) -> Status:
        return self.status()

    def logs(self, follow: bool = False, rank: int | None = None) -> Iterator[LogLine]:
        """Merged by time. There is nothing to follow."""
        node = None if rank is None else self.node_of(rank)
        instance = Instance(self._path)
        writers = [writer for writer in instance.writers if node in (None, writer.about.seat.node)]
        is_over = self.status().done
        lines = heapq.merge(*(_lines(writer, is_over) for writer in writers), key=lambda line: line.time)
        if rank is None or not self.record.supervised:
            return lines
        return (line for line in lines if line.rank == rank or line.is_gap)

    def facts(self) -> Facts:
        facts = super().facts()
        facts.has_stacks = False
        return facts

    def evidence(self, facts: Facts) -> Iterator[Log]:
        for writer in Instance(self._path).writers:
            seat = writer.about.seat
            for segment in writer.segments():
                yield Log(str(segment.path), segment.blocks(), seat.pod or node_name(seat.node))

    def stop(self) -> None:
        raise InputError(f"{self.id} is only a history here", "stop the run where it was started")

    def stacks(self) -> dict[int, str]:
        return {}

    def save(self, folder: Path) -> None:
        shutil.copytree(self._path, folder / self._path.name)

    def remove(self, history: bool = False) -> list[str]:
        """The history is all there is, so it always goes."""
        if not self.status().done:
            raise InputError(f"{self.id} is still running", "stop it first, where it was started")
        for path in (*self._earlier, self._path):
            shutil.rmtree(path)
        if self.folder.exists() and not os.listdir(self.folder):
            self.folder.rmdir()
        return []


def _as_noted(noted: Status) -> Status:
    if noted.done:
        return noted
    return replace(noted, gaps=(*noted.gaps, "the run had not ended when it was saved, and this is how it stood then"))


def _from_journal(instance: Instance) -> Status:
    record, journal = instance.record, instance.journal
    kind = record.kind if instance.writers[0].about.seat.pod else "local"
    status = Status(instance.run_id, record.name, "running", kind=kind, created=account.timestamp(instance.started))
    newest = {writer.about.seat.node: writer for writer in instance.writers}
    if journal and journal.verdict:
        status = replace(account.concluded(status, journal), finished=account.timestamp(journal.verdict.time))
    else:
        last = _last_sign_of_life(instance)
        is_closed = all(writer.is_closed for writer in newest.values())
        if is_closed or time.time() - last > _ALIVE_SECONDS:
            message = "its history ends with no verdict: it was removed or suspended, lost all its nodes, or went on"
            status = replace(status, state="stopped", message=message, finished=account.timestamp(last))
        elif not (journal and journal.running):
            status = replace(status, state="pending")
    indexes = sorted({*range(record.nodes), *newest})
    return replace(status, nodes=tuple(_node(index, newest.get(index), status) for index in indexes))


def _node(index: int, writer: Writer | None, status: Status) -> NodeStatus:
    if writer is None:
        return NodeStatus(index, "pending")
    phase = "running"
    if status.done or writer.is_closed:
        phase = "succeeded" if status.state == "succeeded" else "failed"
    about = writer.about
    return NodeStatus(index, phase, about.seat.pod, about.seat.host, started=account.timestamp(about.started))


def _last_sign_of_life(instance: Instance) -> float:
    """From what the files say, because copying changes their own times."""
    times = [writer.about.started for writer in instance.writers]
    if instance.journal and (last := instance.journal.last):
        times.append(last.ended or last.seen or last.started)
    for writer in instance.writers[-1:]:
        for segment in writer.segments()[-1:]:
            times += [datetime.fromisoformat(stamp).timestamp() for stamp in _last_stamps(segment)]
    return max(times)


def _last_stamps(segment: Segment) -> list[str]:
    stamps = [stamp for raw in _raw_lines(segment) if (stamp := _split(raw)[0])]
    return stamps[-1:]


def _missing_lines(instance: Instance, status: Status) -> Iterator[str]:
    if instance.damaged:
        yield f"{len(instance.damaged)} folders are damaged and were not read, such as {instance.damaged[0]}"
    holed = [writer for writer in instance.writers if any(segment.follows_hole for segment in writer.segments())]
    if holed:
        yield f"lines are missing from the log of {_name(holed)}"
    if cut := [writer for writer in instance.writers if status.done and not writer.is_closed]:
        yield f"the last lines may be missing from the log of {_name(cut)}"
    journal = instance.journal
    written = {(writer.about.seat.node, writer.about.seat.pod) for writer in instance.writers}
    seats = [seat for attempt in journal.attempts for seat in attempt.seats] if journal else []
    if absent := [seat for seat in seats if (seat.node, seat.pod) not in written]:
        yield f"there is no log of {len(absent)} of the run's pods, such as {absent[0].pod or absent[0].node}"


def _name(writers: list[Writer]) -> str:
    return writers[0].title if len(writers) == 1 else f"{writers[0].title} and {len(writers) - 1} more"


def _lines(writer: Writer, is_over: bool) -> Iterator[LogLine]:
    node, pod, stamp = writer.about.seat.node, writer.about.seat.pod, ""
    for segment in writer.segments():
        if segment.follows_hole:
            yield gap_line(f"lines are missing here from the log of {writer.title}", node, pod, stamp)
        for raw in _raw_lines(segment):
            own_stamp, text = _split(raw)
            stamp = own_stamp or stamp
            yield parse_line(text, node, pod, stamp)
    if is_over and not writer.is_closed:
        yield gap_line(f"the last lines may be missing from the log of {writer.title}", node, pod, stamp)


def _raw_lines(segment: Segment) -> Iterator[bytes]:
    pending = bytearray()
    for block in segment.blocks():
        pending += block
        if b"\n" in block:
            *lines, rest = bytes(pending).split(b"\n")
            pending = bytearray(rest)
            yield from lines
        elif len(pending) > _LONGEST_LINE:
            yield bytes(pending)
            pending.clear()
    if pending:
        yield bytes(pending)


def _split(raw: bytes) -> tuple[str, str]:
    """A line's time, if it has one, and its text."""
    line = raw.decode(errors="replace")
    stamp, _, text = line.partition(" ")
    return (stamp, text) if _STAMP.fullmatch(stamp) else ("", line)
