"""A run on a cluster. Any number of handles, on any machines, see the same run."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rankup.backends.kube import Client, Forbidden
from rankup.backends.kubernetes import control, observe, state
from rankup.backends.kubernetes.logs import LogFollower, read_logs
from rankup.backends.kubernetes.state import Snapshot
from rankup.base.errors import ClusterError, InputError, Problem
from rankup.plan.model import SCRATCH_DIR
from rankup.runs import LogLine, Record, Run, Status
from rankup.runs.cluster import Pod

T = TypeVar("T")

# How long the other nodes get to end by themselves, and finish their logs, once the outcome is known.
# A large gang's statuses trickle in, so the time is counted from the last one.
_SETTLE_SECONDS = 8
_STACKS_SECONDS = 60
_ATTEMPT_SECONDS = 20
_READ_ATTEMPT = f'. {SCRATCH_DIR}/attempt && echo "$RANKUP_ATTEMPT"'


class KubernetesRun(Run):
    """A run in one namespace of one cluster."""

    def __init__(self, client: Client, run_id: str, record: Record, warnings: Sequence[Problem] = ()) -> None:
        self.client = client
        self.namespace = client.namespace
        self.id = run_id
        self.record = record
        self.warnings = tuple(warnings)
        self._tracker = observe.Tracker(client, run_id, record)
        self._looking = threading.Lock()  # so that no thread opens the watch again once the end has closed it
        self._outcome: Status | None = None
        self._settles = math.inf
        self._fewest_unsettled = math.inf
        self._end: tuple[Snapshot, Status] | None = None

    def __repr__(self) -> str:
        return f"<Run {self.id} in {self.namespace}>"

    def snapshot(self) -> Snapshot:
        """The run's objects as they are now."""
        return observe.snapshot(self.client, self.id, self.record)

    def status(self) -> Status:
        return current_status(self.client, self.snapshot())

    def wait(self, timeout: float | None = None) -> Status:
        """Also does what nothing in the cluster would: it fails a run whose image cannot be pulled, and ends
        the pods that outlive a failure, so that neither holds GPUs.
        """
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while self._end is None:
            found, status = self._look()
            reason = next(filter(None, (pod.missing_image for pod in found.gang)), None)
            if reason and not status.done:
                self._finish(found, dataclasses.replace(status, state="failed", message=reason))
            elif self._is_over(status):
                self._finish(found, status)
            elif (left := deadline - time.monotonic()) > 0:
                self._tracker.pause(min(left, 1))
            else:
                return status
        return self._end[1]

    def logs(self, follow: bool = False, rank: int | None = None) -> Iterator[LogLine]:
        found = self.snapshot() if rank is not None or not follow else None
        node = self.node_of(rank, found) if found and rank is not None else None
        if follow or not found:
            lines = self._follow(node, LogFollower.read)
        else:
            lines = read_logs(self.client, _on(node, found))
        if rank is None:
            return lines
        # Without the supervisor nothing marks a line's rank, so its node's lines are the nearest answer.
        return (line for line in lines if _is_for(line, rank) or not self.record.supervised)

    def output(self) -> Iterator[str | LogLine]:
        return self._follow(None, LogFollower.read_text)

    def stop(self) -> None:
        found = self._tracker.current(fresh=True)
        status = state.status(found)
        if not status.done:
            control.mark_ended(self.client, found, dataclasses.replace(status, state="stopped", message=""))
        if status.state != "succeeded" or any(pod.is_live for pod in found.gang):
            control.release(self.client, self._tracker)

    def remove(self) -> None:
        """Delete all that the run made, its logs included."""
        with contextlib.closing(self._tracker):
            control.remove_and_wait(self.client, self._tracker)

    def stacks(self) -> dict[int, str]:
        running = [pod for _, pod in sorted(state.current_pods(self.snapshot()).items()) if pod.is_running]
        for pod in running[:2]:
            with contextlib.suppress(ClusterError, ValueError):
                answer = _ask(self.client, pod, [*control.NODE_SCRIPT, "stacks"], _STACKS_SECONDS)
                return {int(rank): dump for rank, dump in json.loads(answer).items()}
        return {}

    def exec(
        self,
        command: Sequence[str],
        *,
        node: int = 0,
        stdout: Callable[[bytes], object],
        stderr: Callable[[bytes], object],
        stdin: bytes | int | None = None,
        tty: bool = False,
    ) -> int:
        """Run a command beside one node's ranks, and return its exit code. Node -1 is a launcher pod."""
        found = self.snapshot()
        pod = state.current_pods(found).get(node)
        if pod is None and not 0 <= node < found.size:
            raise InputError(f"{self.id} has no node {node}", f"its nodes are 0 to {found.size - 1}")
        if pod is None or not pod.is_running:
            raise ClusterError(
                f"node {node} of {self.id} is not running", f"`rankup status {self.id}` shows how it stands"
            )
        name, container = pod.name, pod.main_name
        return self.client.exec_stream(
            name, command, container=container, stdout=stdout, stderr=stderr, stdin=stdin, tty=tty
        )

    def node_of(self, rank: int, found: Snapshot | None = None) -> int:
        """The node that holds a rank."""
        ranks = (found or self.snapshot()).size * self.record.procs
        if not 0 <= rank < ranks:
            raise InputError(f"{self.id} has no rank {rank}", f"its ranks are 0 to {ranks - 1}")
        return rank // self.record.procs

    def _look(self) -> tuple[Snapshot, Status]:
        with self._looking:
            return self._end or self._look_afresh()

    def _look_afresh(self) -> tuple[Snapshot, Status]:
        """An end is believed only on fresh objects: pods that `stop` has ended look just like failed ones."""
        found = self._tracker.current()
        status = state.status(found)
        if status.done and not self._outcome:
            found = self._tracker.current(fresh=True)
            status = state.status(found)
        if status.done and (left := _unsettled(status)) < self._fewest_unsettled:
            self._fewest_unsettled, self._settles = left, time.monotonic() + _SETTLE_SECONDS
        # Pods that were deleted take their last words along, so the fullest account seen is kept.
        if status.done and (status.fault or not (self._outcome and self._outcome.fault)):
            self._outcome = status
        if self._outcome:
            status = dataclasses.replace(self._outcome, nodes=status.nodes)
        return found, status

    def _is_over(self, status: Status) -> bool:
        return status.done and (not _unsettled(status) or time.monotonic() > self._settles)

    def _finish(self, found: Snapshot, status: Status) -> None:
        nodes_left = any(node.phase not in ("failed", "succeeded") for node in status.nodes)
        if status.state == "failed" and nodes_left and not found.ended:
            with contextlib.suppress(Forbidden):  # a user who may only look
                control.mark_ended(self.client, found, status)
                control.release(self.client, self._tracker)
        with self._looking:
            self._end, self._settles = (found, status), 0
            self._tracker.close()

    def _follow(self, node: int | None, read: Callable[[LogFollower, float], list[T]]) -> Iterator[T]:
        with LogFollower(self.client) as follower:
            next_look = 0.0
            while not follower.done:
                if time.monotonic() >= next_look:
                    found, status = self._look()
                    follower.track(_on(node, found))
                    next_look = time.monotonic() + 0.1 + len(found.pods) / 2000
                    if self._is_over(status):
                        follower.finish()
                        next_look = math.inf
                yield from read(follower, 0.1)


def current_status(client: Client, found: Snapshot) -> Status:
    """The status, with the attempt of a running gang: a restart in place leaves no trace on any object."""
    status = state.status(found)
    if status.done or not (found.record.retries and found.record.supervised):
        return status
    for _, pod in sorted(state.current_pods(found).items()):
        if pod.is_running:
            with contextlib.suppress(ClusterError, ValueError):
                attempt = int(_ask(client, pod, ["sh", "-c", _READ_ATTEMPT], _ATTEMPT_SECONDS))
                return dataclasses.replace(status, attempt=max(attempt, status.attempt))
            break
    return status


def _unsettled(status: Status) -> int:
    """A pod's status lags: after a quick failure, one that still seems to start may hold the cause."""
    return sum(node.phase in ("scheduled", "pulling", "running") for node in status.nodes)


def _ask(client: Client, pod: Pod, command: Sequence[str], timeout: float) -> bytes:
    return client.exec(pod.name, command, container=pod.main_name, timeout=timeout).stdout


def _on(node: int | None, found: Snapshot) -> list[Pod]:
    return [pod for pod in found.gang if node is None or pod.index == node]


def _is_for(line: LogLine, rank: int) -> bool:
    return line.rank == rank or (line.event is not None and line.event["event"] == "gap")
