"""Choose the first cause among all that the logs show, and the rank that had it.

Causes are ranked by weight, so the answer does not depend on the order of the lines. Time breaks ties.
"""

from __future__ import annotations

import re
from collections import defaultdict

from rankup.tools.diagnose.findings import Findings, Hit, earliest
from rankup.tools.diagnose.model import Diagnosis, Echo, Evidence, name_ranks
from rankup.tools.diagnose.rules import RULES
from rankup.tools.diagnose.signatures import Signature, causes

EVIDENCE_LINES = 4

_EXCEPTION = re.compile(r"[\w.]*(Error|Exception)\b")
_FRAME = re.compile(r'File "(?!.*(-packages/|/lib/python|<frozen|/rankup/))')
_STALE = 4 * 86400  # a kernel line this long before the failure is of an earlier one; month ends add three days
_HEAD_START = 2.0  # seconds by which one error must precede another to count as first, given clock skew


def judge(findings: Findings, failed: bool | None = None, suspect: int | None = None) -> Diagnosis:
    """The diagnosis. `failed` is whether the run is known to have, and `suspect` the first rank known to end."""
    if failed is None:
        failed = any(_proves_failure(hit, findings) for hit in findings.hits)
    proofs = _proofs(findings, failed, suspect)
    if not proofs:
        return _no_cause(findings, failed, suspect)
    first = _first(proofs)
    cause = causes()[first.signature.cause]
    hits = sorted(earliest(hit for hit in proofs if hit.signature.cause == cause.id), key=lambda hit: -hit.weight)
    ranks = _ranks(hits, findings)
    rank = None if cause.shared else _single_out(hits, ranks, suspect)
    if rank is not None:
        hits.sort(key=lambda hit: hit.rank not in (rank, None) or "reporter" in hit.groups)
        hits += [hit for hit in findings.hits if hit.signature.own and hit.rank == rank][:1]
    pod, host, alone = _place(hits, rank, findings)
    at_fault = cause.node == "always" or (cause.node == "alone" and alone)
    return Diagnosis(
        summary=first.signature.summary or cause.summary,
        cause=cause.id,
        first_rank=rank,
        ranks=tuple(sorted(ranks)),
        pod=pod,
        node=host,
        evidence=_evidence(hits),
        fix=cause.fix,
        retry=cause.retry,
        exclude_nodes=(host or pod or "",) if at_fault and (host or pod) else (),
        echoes=_echoes(findings, hits),
    )


def _proves_failure(hit: Hit, findings: Findings) -> bool:
    hooked = hit.uncaught and not findings.events and not hit.survived and _EXCEPTION.match(hit.text)
    return hit.signature.fatal or bool(hooked and hit.signature.name != "peer-lost")


def _proofs(findings: Findings, failed: bool, suspect: int | None) -> list[Hit]:
    """The hits that count as proof of their cause."""
    present = {hit.signature.name for hit in findings.hits} | ({"failed"} if failed else set())
    by_signature: dict[Signature, list[Hit]] = defaultdict(list)
    for hit in findings.hits:
        if hit.signature.cause and (not hit.signature.needs or present.intersection(hit.signature.needs)):
            by_signature[hit.signature].append(hit)
    hits = [
        hit
        for signature, found in by_signature.items()
        for hit in (RULES[signature.rule](found, findings) if signature.rule else found)
    ]
    ends = [hit.time for hit in findings.hits if hit.signature.fatal and hit.time is not None]
    if ends:
        first_end = min(ends)
        hits = [hit for hit in hits if not _is_stale_xid(hit, first_end)]
    if not failed and "finished" in present:
        return [hit for hit in hits if hit.signature.certain or hit.signature.cause == "efa-no-device"]
    outlived = {hit.text for hit in hits if hit.survived}
    ended = {hit.rank for hit in findings.named("exit", "summary")} | {suspect}

    def stands(hit: Hit) -> bool:
        if hit.text not in outlived or (failed and hit.uncaught and not findings.events):
            return True
        return failed and hit.rank is not None and hit.rank in ended and not hit.survived

    standing = [hit for hit in hits if stands(hit)]
    # Libraries do not carry on after their own fatal messages, so what seemed to outlive one was another process.
    return standing + [hit for hit in hits if failed and not stands(hit) and not causes()[hit.signature.cause].caught]


def _is_stale_xid(hit: Hit, failed_at: float) -> bool:
    """Whether the hit is a GPU error from the kernel's log that belongs to an earlier failure."""
    return "Xid" in hit.text and failed_at - (hit.last_time or failed_at) > _STALE


def _first(proofs: list[Hit]) -> Hit:
    """The weightiest proof, unless a program's own error plainly came before it."""
    best = max(earliest(proofs), key=lambda hit: hit.weight)
    if best.time is None or best.weight >= causes()["host-oom"].weight:
        return best
    own = causes()["user-exception"].weight
    earlier = [
        hit
        for hit in proofs
        if hit.weight >= own
        and hit.time is not None
        and _HEAD_START < best.time - hit.time < 60
        and (hit.stream, hit.rank) != (best.stream, best.rank)
        and not hit.survived
        and hit.rank is not None
    ]
    return max(earliest(earlier), key=lambda hit: hit.weight, default=best)


def _ranks(hits: list[Hit], findings: Findings) -> set[int]:
    """The ranks that show the cause. Lines that name none are laid to whoever then failed in the same place."""
    if named := {hit.rank for hit in hits if hit.rank is not None}:
        return named
    if any(hit.groups.keys() & {"reporter", "peer"} for hit in hits) or hits[0].weight < 45:
        return set()
    pods = {hit.pod for hit in hits if hit.pod and "launcher" not in hit.pod}
    if hits[0].signature.cause == "preemption" or len(pods) > 1:
        return set()
    return _failed_alone(findings, pods, hits[0])


def _failed_alone(findings: Findings, pods: set[str], after: Hit | None = None) -> set[int]:
    """The ranks, in `pods` if any are given, whose errors are not a peer's doing."""
    nearby = [hit for hit in findings.hits if hit.rank is not None and (not pods or hit.pod in pods)]
    own = {hit.rank for hit in nearby if hit.signature.own or (hit.signature.cause and hit.uncaught)}
    if own:
        return {rank for rank in own if rank is not None}
    victims = {hit.rank for hit in nearby if hit.signature.name in ("timed-out", "peer-lost", "stopped")}
    ends = [hit for hit in nearby if hit.signature.fact in ("exit", "summary") and hit.rank not in victims]
    exits = [hit for hit in ends if hit.signature.fact == "exit"]
    if after and after.line:
        later = [hit for hit in ends if hit.source == after.source and (hit.line or 0) > after.line]
        exits = later[:1] or exits
    return {hit.rank for hit in exits or ends if hit.rank is not None}


def _single_out(hits: list[Hit], ranks: set[int], suspect: int | None) -> int | None:
    if len(ranks) == 1:
        return min(ranks)
    if suspect in ranks or (not ranks and not any("reporter" in hit.groups for hit in hits)):
        return suspect
    times = {hit.rank: hit.time for hit in reversed(earliest(hits)) if hit.rank is not None and hit.time}
    order = sorted(times, key=times.__getitem__)
    if len(order) == len(ranks) > 1 and times[order[1]] - times[order[0]] > _HEAD_START:
        return order[0]
    return None


def _place(hits: list[Hit], rank: int | None, findings: Findings) -> tuple[str | None, str | None, bool]:
    """The pod and the host at fault, if there is just one, and whether others were spared."""
    placed = [hit for hit in hits if "reporter" not in hit.groups]
    pods = {hit.pod for hit in placed if hit.pod}
    hosts = {hit.host for hit in placed if hit.host}
    alone = len(pods) <= 1 and len(hosts) <= 1
    if rank is not None:
        # A launcher reports on ranks that ran elsewhere.
        own = [hit for hit in (*placed, *findings.hits) if hit.rank == rank and "reporter" not in hit.groups]
        pods = set([hit.pod for hit in own if hit.pod and "launcher" not in hit.pod][:1]) or pods
        hosts = set([hit.host for hit in own if hit.host][:1]) or hosts
    pod = min(pods) if len(pods) == 1 else None
    if pod and not hosts and "launcher" not in pod:
        hosts = {hit.host for hit in findings.hits if hit.pod == pod and hit.host}
    other_pods = {hit.pod for hit in findings.hits if hit.pod} - pods
    other_hosts = {hit.host for hit in findings.hits if hit.host} - hosts
    host = min(hosts) if len(hosts) == 1 else None
    return pod, host, alone and bool(other_pods or other_hosts)


def _evidence(hits: list[Hit]) -> tuple[Evidence, ...]:
    """One line for each different message, after the program's own frame if the first ends a traceback."""
    distinct: dict[str, Hit] = {}
    for hit in hits:
        distinct.setdefault(hit.text if "sequence" in hit.groups else re.sub(r"^\S+ |\d+", "", hit.text), hit)
        if "sequence" not in hit.groups and len(distinct) == EVIDENCE_LINES:
            break
    lines = [hit.quote() for hit in list(distinct.values())[:EVIDENCE_LINES]]
    frames = [line for line in hits[0].before if _FRAME.match(line)]
    if frames and _EXCEPTION.match(hits[0].text):
        frame = Hit(hits[0].signature, hits[0].source, None, frames[-1])
        lines.insert(1, frame.quote())
    return tuple(lines)


def _echoes(findings: Findings, proofs: list[Hit]) -> tuple[Echo, ...]:
    quoted = {(hit.source, hit.line) for hit in proofs}
    first_ranks = {hit.rank for hit in proofs if "reporter" not in hit.groups} - {None}
    groups: dict[str, list[Hit]] = defaultdict(list)
    for hit in earliest(findings.hits):
        if hit.signature.symptom and (hit.source, hit.line) not in quoted and hit.rank not in first_ranks:
            groups[hit.signature.says].append(hit)
    echoes = [
        Echo(
            says,
            sum(hit.count for hit in hits),
            tuple(sorted({hit.rank for hit in hits if hit.rank is not None})),
            hits[0].quote().text,
        )
        for says, hits in groups.items()
    ]
    # A rank that lost its peer also fails in its collective; saying so twice adds nothing.
    told = {rank for echo in echoes if echo.says != "failed in a collective" for rank in echo.ranks}
    echoes = [e for e in echoes if e.says != "failed in a collective" or not told.issuperset(e.ranks)]
    return tuple(sorted(echoes, key=lambda echo: (-len(echo.ranks), -echo.count, echo.says)))


def _ended_alone(findings: Findings) -> int | None:
    """The one rank that a launcher saw end, unless an error of no known rank may show it to be a victim."""
    ends = findings.named("exit", "summary")
    ranks = {hit.rank for hit in ends if hit.rank is not None}
    unplaced = any(hit.signature.symptom and not hit.signature.own and hit.rank is None for hit in findings.hits)
    stopped = any(hit.groups.get("code") in ("-15", "143") or "signal 15" in hit.text for hit in ends)
    several = len({(hit.stream, hit.local) for hit in ends if hit.local is not None}) > 1
    return min(ranks) if len(ranks) == 1 and not (unplaced or stopped or several) else None


def _no_cause(findings: Findings, failed: bool, suspect: int | None) -> Diagnosis:
    """Say so, and show the earliest lines that are out of the ordinary."""
    unusual = [
        hit
        for hit in earliest(findings.hits)
        if (hit.signature.symptom or hit.signature.fact in ("unusual", "exit") or hit.signature.fallback)
        and not hit.survived
    ]
    if not failed:
        if findings.named("finished") or not unusual:
            return Diagnosis("Nothing in these logs shows a failure.")
        summary = "These logs show no failure that rankup knows. The earliest unusual lines follow."
        return Diagnosis(summary, evidence=_evidence(unusual))
    own = {hit.rank for hit in findings.hits if hit.signature.own and hit.rank is not None}
    victims = {hit.rank for hit in findings.hits if hit.signature.symptom and not hit.signature.own}
    if suspect is None:
        suspect = _ended_alone(findings)
    rank = None
    if len(own) == 1:
        rank = min(own)
    elif suspect not in victims:
        rank = suspect
    unusual.sort(key=lambda hit: (rank is not None and hit.rank != rank, not hit.signature.own))
    pod, host, _ = _place([], rank, findings)
    who = f" {name_ranks([rank]).capitalize()} failed first." if rank is not None else ""
    return Diagnosis(
        f"The run failed, but the evidence does not show why.{who}",
        first_rank=rank,
        pod=pod,
        node=host,
        evidence=_evidence(unusual) if unusual else (),
        fix="Add the logs of every pod, `kubectl describe pod` and the nodes' kernel lines. "
        "For a network fault, run again with `env: {NCCL_DEBUG: INFO}`.",
        echoes=_echoes(findings, []),
    )
