"""Gather the stacks of a whole run. This goes round the gang's decisions, so looking can never change them."""

from __future__ import annotations

import time
from typing import Callable, Collection

from rankup.agent import stacks
from rankup.agent.gang.machine import OWN_PEER
from rankup.agent.loop import Loop, spawn
from rankup.agent.protocol.local import StackGroup, Stacks

PATIENCE = 8  # seconds since the last answer, after which the silent nodes are left out

Asker = Callable[[Stacks], None]


class Survey:
    """Askers who come while a survey is under way share its answer. Call `expire` every second or so."""

    def __init__(self, loop: Loop, folder: str, ask_peers: Callable[[], Collection[int]]) -> None:
        """`ask_peers` sends out the request, and returns the peers whose answers to wait for."""
        self._loop, self._folder, self._ask_peers = loop, folder, ask_peers
        self._askers: list[Asker] = []
        self._awaited: set[int] = set()
        self._groups: list[StackGroup] = []
        self._deadline = 0.0

    def request(self, asker: Asker) -> None:
        self._askers.append(asker)
        if not self._awaited:
            self._awaited = {OWN_PEER, *self._ask_peers()}
            self._deadline = time.monotonic() + PATIENCE
            self.take_own(lambda own: self.add(OWN_PEER, own))

    def take_own(self, asker: Asker) -> None:
        """This node's part alone."""
        spawn(lambda: self._loop.post(asker, stacks.of_this_node(self._folder)))

    def add(self, peer: int, part: Stacks) -> None:
        if peer in self._awaited:
            self._awaited.remove(peer)
            self._groups += part.groups
            self._deadline = time.monotonic() + PATIENCE
            if not self._awaited:
                self._answer()

    def expire(self) -> None:
        if self._awaited and time.monotonic() > self._deadline:
            self._answer()

    def _answer(self) -> None:
        spawn(self._merge, self._groups, self._askers)
        self._askers, self._awaited, self._groups = [], set(), []

    def _merge(self, groups: list[StackGroup], askers: list[Asker]) -> None:
        answer = stacks.grouped(groups, stacks.RUN_LIMIT)
        for asker in askers:
            self._loop.post(asker, answer)
