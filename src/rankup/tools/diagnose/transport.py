"""Learn from NCCL's and RCCL's own log lines which path the traffic between nodes takes.

NCCL falls back to sockets, to host copies or to fewer adapters with nothing but an INFO line, so
those lines are the only proof of the fast path. The reader takes one line at a time and keeps a
few facts per host, so it can sit in a live log stream. Silence is never evidence: what the log does
not say is None, and `shortfalls` reports only what a line proves.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

_LONGEST_LINE = 4096
_HOST = re.compile(r"(?<![\w.-])([\w.-]++):\d+:\d+ \[-?\d+\] ")
_USING = re.compile(r"NCCL INFO Using network ((?:AWS )?[\w.+-]+)")
_CHANNEL = re.compile(r"\[(?:send|receive)\] via NET/([^/]+)/\d+(\S*)")
_PROVIDER = re.compile(r"Selected [Pp]rovider is ([\w;-]+)(?:.*\(found (\d+) nics\))?")
_ADAPTERS = re.compile(r"NET/[\w-]+ ?: Using \[\d")
_ADAPTER = re.compile(r"(?<![\w.+-])([\w.+-]++):(\d+)/(IB|RoCE)")
_REFUSED = re.compile(r"Error: network .+ not found|Failed to initialize any NET plugin")

# Plugin name (lower case, by prefix) to transport. "ib" and "libfabric" are refined by other lines.
_PLUGINS = (
    ("socket", "socket"),
    ("aws libfabric", "libfabric"),
    ("libfabric", "libfabric"),
    ("ofi", "libfabric"),
    ("gpudirecttcpx", "tcpx"),
    ("fastrak", "tcpxo"),
    ("gib", "gib"),
    ("ib", "ib"),
    ("rccl-anp", "roce"),
)
# Verbs carries InfiniBand and RoCE alike at full speed, so either one meets a request for the other.
_VERBS = frozenset({"ib", "infiniband", "roce"})
_ACCEPTED = {
    "efa": frozenset({"efa", "libfabric"}),
    "tcpx": frozenset({"tcpx"}),
    "tcpxo": frozenset({"tcpxo"}),
    "gib": frozenset({"gib"}),
    "infiniband": _VERBS | {"ucx"},
    "roce": _VERBS | {"ucx"},
}
_SLOW = frozenset({"socket", "libfabric-tcp"})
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


@dataclass
class _Host:
    plugins: dict[str, str] = field(default_factory=dict)  # plugin name -> first line that names it
    provider: str | None = None
    provider_line: str = ""
    link: str | None = None
    nics: int | None = None
    nics_line: str = ""
    direct: int = 0
    staged: int = 0
    staged_line: str = ""
    refusal: str = ""

    def transports(self) -> dict[str, str]:
        """Each transport in use, with the line that proves it."""
        found = {}
        for plugin, line in self.plugins.items():
            lowered = plugin.lower()
            name = next((name for prefix, name in _PLUGINS if lowered.startswith(prefix)), lowered)
            if name == "ib" and self.link:
                name = self.link
            elif name == "libfabric" and self.provider == "efa":
                name = "efa"
            elif name == "libfabric" and self.provider:
                over_tcp = self.provider in ("tcp", "sockets", "net")
                name, line = f"libfabric-{'tcp' if over_tcp else self.provider}", self.provider_line
            found[name] = line
        return found


class TransportReader:
    """Feed it every line of a run, in any order, and ask at any time."""

    def __init__(self, lines: Iterable[str] = ()) -> None:
        self._hosts: dict[str, _Host] = {}
        for line in lines:
            self.feed(line)

    def feed(self, text: str, host: str | None = None) -> bool:
        """Read one line, and return whether it said anything about the transport.

        `host` names the node that printed it; without it the name in NCCL's own prefix is used.
        """
        if "NCCL " not in text or not ("NET" in text or "network " in text):
            return False
        text = text[:_LONGEST_LINE].rstrip()
        if match := _CHANNEL.search(text):
            facts = self._facts(text, host)
            facts.plugins.setdefault(match[1], text)
            if "/GDRDMA" in match[2]:
                facts.direct += 1
            else:
                facts.staged += 1
                facts.staged_line = facts.staged_line or text
        elif match := _USING.search(text):
            self._facts(text, host).plugins.setdefault(match[1], text)
        elif match := _PROVIDER.search(text):
            facts = self._facts(text, host)
            facts.provider, facts.provider_line = re.split("[;-]", match[1])[0], text
            if match[2]:
                self._count_nics(facts, int(match[2]), text)
        elif _ADAPTERS.search(text) and (adapters := _ADAPTER.findall(text)):
            facts = self._facts(text, host)
            facts.link = "infiniband" if any(link == "IB" for _, _, link in adapters) else "roce"
            # NCCL writes two ports that it has fused as "mlx5_0+mlx5_1".
            ports = {(name, port) for names, port, _ in adapters for name in names.split("+")}
            self._count_nics(facts, len(ports), text)
        elif _REFUSED.search(text):
            self._facts(text, host).refusal = text
        else:
            return False
        return True

    def _facts(self, text: str, host: str | None) -> _Host:
        if host is None:
            end = text.find("NCCL ")
            match = _HOST.search(text, max(0, end - 300), end)
            host = match[1] if match else ""
        return self._hosts.setdefault(host, _Host())

    @staticmethod
    def _count_nics(facts: _Host, count: int, text: str) -> None:
        if facts.nics is None or count < facts.nics:
            facts.nics, facts.nics_line = count, text

    @property
    def transport(self) -> str | None:
        """`socket`, `efa`, `infiniband`, `roce`, `tcpx`, `tcpxo`, `gib`...; the slowest where hosts differ.

        `ib` and `libfabric` mean that the log names the plugin but not what is under it.
        """
        names = {name for facts in self._hosts.values() for name in facts.transports()}
        return min(names, key=lambda n: (n not in _SLOW, n in ("ib", "libfabric"), n), default=None)

    @property
    def gpudirect(self) -> bool | None:
        """Whether every connection between nodes reaches GPU memory directly; None before the first."""
        if any(facts.staged for facts in self._hosts.values()):
            return False
        return True if any(facts.direct for facts in self._hosts.values()) else None

    @property
    def nics(self) -> int | None:
        """The fewest adapters that any host found."""
        return min((facts.nics for facts in self._hosts.values() if facts.nics is not None), default=None)

    @property
    def label(self) -> str | None:
        """The transport, with `+gdr` when GPUDirect is proven: `efa+gdr`."""
        return f"{self.transport}+gdr" if self.transport and self.gpudirect else self.transport

    def describe(self) -> str | None:
        """A phrase for people: `efa, GPUDirect on, 32 NICs per node`."""
        if self.transport is None:
            return None
        parts = [self.transport]
        if self.gpudirect is not None and self.transport not in _SLOW:
            parts.append(f"GPUDirect {'on' if self.gpudirect else 'off'}")
        if self.nics is not None and self.transport not in _SLOW:
            parts.append(f"{self.nics} NIC{'s' * (self.nics != 1)} per node")
        return ", ".join(parts)

    def shortfalls(self, fabric: str, *, gpudirect: bool = False, nics: int | None = None) -> list[Shortfall]:
        """What the lines so far prove against a job of several nodes that asked for `fabric`.

        `gpudirect` and `nics` are what the machine has. A wrong transport is reported alone, since
        the other two follow from it. Nothing falls short of `tcp`.
        """
        if fabric not in _ACCEPTED:
            return []
        if wrong := self._wrong_transport(fabric):
            return [wrong]
        found = (self._host_copies() if gpudirect else None, self._missing_nics(nics) if nics else None)
        return [shortfall for shortfall in found if shortfall]

    def _wrong_transport(self, fabric: str) -> Shortfall | None:
        fix = _PLUGIN_FIXES.get(fabric, _VERBS_FIX)
        wrong = [
            (host, name, line)
            for host, facts in self._hosts.items()
            for name, line in facts.transports().items()
            if name not in _ACCEPTED[fabric]
        ]
        if wrong:
            hosts, (_, name, line) = _named(host for host, _, _ in wrong), wrong[0]
            return Shortfall("transport", f"NCCL uses {name}{_on(hosts)}, not {fabric}", fix, line, hosts)
        if refused := {host: facts.refusal for host, facts in self._hosts.items() if facts.refusal}:
            hosts = _named(refused)
            message = f"NCCL could not start {fabric}{_on(hosts)}"
            return Shortfall("transport", message, fix, next(iter(refused.values())), hosts)
        return None

    def _host_copies(self) -> Shortfall | None:
        staged = {host: facts for host, facts in self._hosts.items() if facts.staged}
        if not staged:
            return None
        count = sum(facts.staged for facts in staged.values())
        total = count + sum(facts.direct for facts in self._hosts.values())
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
        short = {h: facts for h, facts in self._hosts.items() if facts.nics is not None and facts.nics < nics}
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
