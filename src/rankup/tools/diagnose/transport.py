"""Judge the path that NCCL's lines show against the one that a job asked for.

Silence is never evidence: what the log does not say is None, and `shortfalls` reports only what a line proves.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from rankup.agent.nccl import FABRICS, SLOW, NcclReader
from rankup.base.formats.names import plural

_PLUGIN_FIXES = {
    "efa": "put libfabric and aws-ofi-nccl in the image and on its library path, and give the pod its EFAs",
    "tcpx": "check the TCPX plugin's installer, the receive daemon and the pod's four extra networks",
    "tcpxo": "check the TCPXO plugin's installer, the receive daemon and the pod's eight extra networks",
    "gib": "check the gIB plugin's installer and the pod's RDMA networks",
}
_VERBS_FIX = "put libibverbs and its provider in the image, give the pod its RDMA devices, unset NCCL_IB_DISABLE"


def is_noise(text: str) -> bool:
    """Whether this is an INFO line, worth hiding when only rankup asked NCCL for them."""
    return "NCCL INFO " in text and "NCCL WARN " not in text


@dataclass(frozen=True)
class Shortfall:
    """One proven way in which the traffic does not take the path that was asked for."""

    check: Literal["transport", "gpudirect", "nics"]
    message: str
    fix: str
    evidence: str
    hosts: tuple[str, ...]


class TransportReader(NcclReader):
    """Feed it every line of a run, in any order, and ask at any time."""

    def __init__(self, lines: Iterable[str] = ()) -> None:
        super().__init__()
        for line in lines:
            self.feed(line)

    @property
    def transport(self) -> str | None:
        """`socket`, `efa`, `infiniband`, `roce`, `tcpx`, `tcpxo`, `gib`...; the slowest where hosts differ.

        `ib` and `libfabric` mean that the log names the plugin but not what is under it.
        """
        names = {name for facts in self.hosts.values() for name in facts.transports()}
        return min(names, key=lambda n: (n not in SLOW, n in ("ib", "libfabric"), n), default=None)

    @property
    def gpudirect(self) -> bool | None:
        """Whether every connection between nodes reaches GPU memory directly; None before the first."""
        if any(facts.staged for facts in self.hosts.values()):
            return False
        return True if any(facts.direct for facts in self.hosts.values()) else None

    @property
    def nics(self) -> int | None:
        """The fewest adapters that any host found."""
        return min((facts.nics for facts in self.hosts.values() if facts.nics is not None), default=None)

    @property
    def label(self) -> str | None:
        """The transport, with `+gdr` when GPUDirect is proven: `efa+gdr`."""
        return f"{self.transport}+gdr" if self.transport and self.gpudirect else self.transport

    def describe(self) -> str | None:
        """A phrase for people: `efa, GPUDirect on, 32 NICs per node`."""
        if self.transport is None:
            return None
        parts = [self.transport]
        if self.gpudirect is not None and self.transport not in SLOW:
            parts.append(f"GPUDirect {'on' if self.gpudirect else 'off'}")
        if self.nics is not None and self.transport not in SLOW:
            parts.append(f"{plural(self.nics, 'NIC')} per node")
        return ", ".join(parts)

    def shortfalls(self, fabric: str, *, gpudirect: bool = False, nics: int | None = None) -> list[Shortfall]:
        """What the lines so far prove against a job of several nodes that asked for `fabric`.

        `gpudirect` and `nics` are what the machine has. A wrong transport is reported alone, since
        the other two follow from it. Nothing falls short of `tcp`.
        """
        if fabric not in FABRICS:
            return []
        if wrong := self._wrong_transport(fabric):
            return [wrong]
        found = (self._host_copies() if gpudirect else None, self._missing_nics(nics) if nics else None)
        return [shortfall for shortfall in found if shortfall]

    def _wrong_transport(self, fabric: str) -> Shortfall | None:
        fix = _PLUGIN_FIXES.get(fabric, _VERBS_FIX)
        wrong = [
            (host, name, line)
            for host, facts in self.hosts.items()
            for name, line in facts.transports().items()
            if name not in FABRICS[fabric]
        ]
        if wrong:
            hosts, (_, name, line) = _named(host for host, _, _ in wrong), wrong[0]
            return Shortfall("transport", f"NCCL uses {name}{_on(hosts)}, not {fabric}", fix, line, hosts)
        if refused := {host: facts.refusal for host, facts in self.hosts.items() if facts.refusal}:
            hosts = _named(refused)
            message = f"NCCL could not start {fabric}{_on(hosts)}"
            return Shortfall("transport", message, fix, next(iter(refused.values())), hosts)
        return None

    def _host_copies(self) -> Shortfall | None:
        staged = {host: facts for host, facts in self.hosts.items() if facts.staged}
        if not staged:
            return None
        count = sum(facts.staged for facts in staged.values())
        total = count + sum(facts.direct for facts in self.hosts.values())
        hosts = _named(staged)
        return Shortfall(
            "gpudirect",
            f"GPUDirect is off: {count} of {total} connections copy through host memory{_on(hosts)}",
            "load nvidia-peermem (or use a driver with DMA-BUF) on the node, request all of its NICs, "
            "and remove settings that turn GPUDirect off, such as NCCL_NET_GDR_LEVEL=LOC",
            next(iter(staged.values())).staged_line,
            hosts,
        )

    def _missing_nics(self, nics: int) -> Shortfall | None:
        short = {h: facts for h, facts in self.hosts.items() if facts.nics is not None and facts.nics < nics}
        if not short:
            return None
        worst = min(short.values(), key=lambda facts: facts.nics or 0)
        hosts = _named(short)
        return Shortfall(
            "nics",
            f"NCCL found {worst.nics} of {nics} NICs{_on(hosts)}",
            "request every NIC, check that NCCL_IB_HCA leaves none out, and look for a port that is down",
            worst.nics_line,
            hosts,
        )


def _named(hosts: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(hosts) - {""}))


def _on(hosts: tuple[str, ...]) -> str:
    more = f" and {len(hosts) - 3} more" if len(hosts) > 3 else ""
    return f" on {', '.join(hosts[:3])}{more}" if hosts else ""
