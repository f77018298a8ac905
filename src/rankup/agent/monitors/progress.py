"""Says whether this node's ranks make progress, and what they do when they make none. The lead draws conclusions."""

from __future__ import annotations

import re
import time
from collections import deque
from dataclasses import replace
from typing import Iterator

from rankup.agent import processes
from rankup.agent.gang import events
from rankup.agent.monitors import Monitor, samples
from rankup.agent.monitors.pace import SLOT_SECONDS, PaceMeter
from rankup.agent.monitors.samples import Sample
from rankup.agent.protocol.vitals import Pace, Sign, Vitals
from rankup.agent.ranks import Share

BEGUN_MOVES = 4  # wrapping a model takes a few collectives, and training has not begun with them
STEADY_MOVES = 20

_SILENT_SECONDS = 4  # a probe that has written nothing for so long cannot get the GIL, or is stopped
_BUSY = 0.05  # of a core
_CPU_SECONDS = 5  # between readings of the ranks' CPU time, which are taken only while they make no progress


class ProgressMonitor(Monitor):
    name = "progress"

    def __init__(self, share: Share, folder: str, metrics: tuple[str, ...]) -> None:
        self._share, self._folder = share, folder
        self._patterns = [re.compile(pattern) for pattern in metrics]
        self._printed: deque[bytes] = deque(maxlen=16)
        self._metric_at: float | None = None
        self._before: dict[int, Sample] = {}
        self._meters: dict[int, PaceMeter] = {}
        self._began: dict[Sign, float] = {}
        self._worked_at = self._paced_at = time.monotonic()
        self._cpu: tuple[float, dict[int, float]] = (0, {})  # when it was read, and the seconds of each group
        self._busy: set[int] = set()  # process groups

    def observe(self, rank: int, text: bytes) -> tuple[object, ...]:
        if self._patterns:
            self._printed.append(text[-4096:])
        return ()

    def check(self) -> Iterator[object]:
        now, found = time.monotonic(), samples.read(self._folder)
        counted = [sample for sample in found.values() if sample.has_counts]
        vitals = self._by_counts(counted, now) if counted else self._by_output(now)
        if self._has_worked(found, now):
            self._worked_at = now
        vitals = replace(vitals, idle=round(min(vitals.still, now - self._worked_at), 1), paces=self._paces(found, now))
        if vitals.still > _SILENT_SECONDS:
            vitals = self._with_standstill(vitals, found, now)
        self._before = found
        yield events.Checked(vitals)

    def _by_counts(self, counted: list[Sample], now: float) -> Vitals:
        moves = max(sample.moves for sample in counted)
        moved_at = max(sample.moved_at for sample in counted)
        if moves >= BEGUN_MOVES:
            self._began.setdefault(Sign.COLLECTIVES, moved_at)
        return replace(self._vitals(Sign.COLLECTIVES, moved_at, now), is_steady=moves >= STEADY_MOVES)

    def _by_output(self, now: float) -> Vitals:
        while self._printed:
            lines = re.split(r"[\r\n]", self._printed.popleft().decode(errors="replace"))
            if any(pattern.search(line) for pattern in self._patterns for line in lines):
                self._metric_at = now
        if self._metric_at is None:
            return self._vitals(Sign.OUTPUT, now - self._share.seconds_quiet(), now)
        began = self._began.setdefault(Sign.METRICS, now)
        return replace(self._vitals(Sign.METRICS, self._metric_at, now), is_steady=self._metric_at > began)

    def _vitals(self, sign: Sign, moved_at: float, now: float) -> Vitals:
        began = self._began.get(sign)
        return Vitals(sign, still=round(now - moved_at, 1), training=None if began is None else round(now - began, 1))

    def _has_worked(self, found: dict[int, Sample], now: float) -> bool:
        """Whether some rank has gone from one function to another, or is at work that is known to take long."""
        for rank, sample in found.items():
            before = self._before.get(rank, sample)
            if sample.place != before.place or (sample.is_long_work and not sample.is_waiting):
                return True
        return False

    def _paces(self, found: dict[int, Sample], now: float) -> tuple[Pace, ...]:
        """Sent once for each slot, which spares the lead of a large gang."""
        for rank, sample in found.items():
            if rank in self._meters:
                self._meters[rank].add(sample)
            elif sample.moves >= BEGUN_MOVES:
                self._meters[rank] = PaceMeter(rank, sample)
        if now - self._paced_at < SLOT_SECONDS:
            return ()
        self._paced_at = now
        return tuple(pace for meter in self._meters.values() if (pace := meter.pace()))

    def _with_standstill(self, vitals: Vitals, found: dict[int, Sample], now: float) -> Vitals:
        silent = {rank for rank, sample in found.items() if now - sample.time > _SILENT_SECONDS}
        waiting = {rank for rank, sample in found.items() if sample.is_waiting} - silent
        groups = {sample.group for rank, sample in found.items() if rank not in waiting}
        return replace(
            vitals,
            waiting=len(waiting),
            absent=tuple(sorted(found.keys() - waiting - silent)),
            silent=tuple(sorted(silent)),
            is_spinning=bool(self._busy_groups(now) & (groups if found else set(self._share.groups()))),
        )

    def _busy_groups(self, now: float) -> set[int]:
        """Those that have lately used the CPU, or wait for a disk. A rank's data loaders count with it."""
        read_at, before = self._cpu
        if now - read_at >= _CPU_SECONDS:
            used: dict[int, float] = {}
            self._busy = set()
            for process in processes.listing():
                used[process.group] = used.get(process.group, 0) + process.cpu_seconds
                if process.is_on_disk:
                    self._busy.add(process.group)
            self._busy |= {group for group in used if used[group] - before.get(group, 0) > _BUSY * (now - read_at)}
            self._cpu = (now, used)
        return self._busy
