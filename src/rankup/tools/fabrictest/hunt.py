"""The bad-node search on a real cluster: each pair is one ordinary run."""

from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from rankup.base.formats.names import plural
from rankup.spec.model import Job
from rankup.tools.fabrictest.judge import Check, Report
from rankup.tools.fabrictest.runner import Outcome, R, Runner
from rankup.tools.fabrictest.search import Findings, Pair, Trial, search
from rankup.tools.wording import some

# Each run keeps a thread and a few connections to the API server.
_MOST_AT_ONCE = 128
_LISTED = 4  # names in one message


@dataclass(frozen=True)
class Hunt:
    """What a search found. `floor` is the pass mark in GB/s, where there is one."""

    findings: Findings
    reports: tuple[Report, ...]
    floor: float | None
    unmarked: dict[str, str] = field(default_factory=dict)  # nodes that could not be labelled or cordoned

    @property
    def passed(self) -> bool:
        return self.findings.passed and not self.unmarked

    @property
    def bad_nodes(self) -> list[str]:
        return sorted(self.findings.bad)

    @property
    def exclude_flag(self) -> str | None:
        """What to add to `rankup run`."""
        return f"--exclude-nodes {','.join(self.bad_nodes)}" if self.bad_nodes else None

    def checks(self, every_node: bool = True) -> list[Check]:
        """The findings as checks. Without `every_node`, nodes with the same news share one."""
        found = self.findings
        checks = [Check(node, "fail", why, "repair or replace the node") for node, why in found.bad.items()]
        link_fix = "both nodes pass with others, so check the cables and switches between them"
        checks += [Check(f"link {a} + {b}", "fail", why, link_fix) for (a, b), why in found.bad_links.items()]
        checks += [Check(f"mark {node}", "fail", why, "use kubectl") for node, why in self.unmarked.items()]
        if found.undecided:
            why = Counter(found.undecided.values()).most_common(1)[0][0]
            undecided = some(list(found.undecided), _LISTED)
            message = f"no pair passed among {undecided}, so no node can be singled out: {why}"
            fix = "with more than two nodes, suspect what they share: the image, the settings or the network"
            checks.append(Check("fleet", "fail", message, fix))
        elif not found.good:
            checks.append(Check("fleet", "fail", "no pair could be tested", "run `rankup doctor` with this job"))
        if every_node:
            checks += [Check(node, "pass", "passed with a partner") for node in found.good]
            checks += [Check(node, "unknown", f"not tested: {why}") for node, why in found.skipped.items()]
        else:
            if found.good:
                checks.append(Check("nodes", "pass", f"{len(found.good)} proven in {plural(found.rounds, 'round')}"))
            alike = defaultdict(list)
            for node, why in found.skipped.items():
                alike[why].append(node)
            checks += [Check("untested", "unknown", f"{some(nodes, _LISTED)}: {why}") for why, nodes in alike.items()]
        if self.floor is None and found.good:
            message = "no baseline, so pairs were compared only with each other"
            checks.append(Check("bandwidth", "unknown", message, "pass --min-busbw to catch a fleet that is all slow"))
        return checks + self._unjudged()

    def _unjudged(self) -> list[Check]:
        """One of each check, bandwidth aside, that a passing pair's output could not settle."""
        checks = [check for report in self.reports if report.passed for check in report.checks]
        by_name = {check.name: check for check in checks if check.status == "unknown" and check.name != "bandwidth"}
        return list(by_name.values())

    def to_json(self) -> dict[str, Any]:
        found = self.findings
        transports = Counter(report.transport for report in self.reports if report.transport)
        return {
            "verdict": "pass" if self.passed else "fail",
            "bad_nodes": self.bad_nodes,
            "rounds": found.rounds,
            "peak_busbw": max(filter(None, (judged.trial.busbw for judged in found.trials)), default=None),
            "transport": transports.most_common(1)[0][0] if transports else None,
            "min_busbw": self.floor,
            "bad_links": [list(pair) for pair in found.bad_links],
            "good_nodes": sorted(found.good),
            "undecided_nodes": sorted(found.undecided),
            "skipped_nodes": found.skipped,
            "exclude_flag": self.exclude_flag,
            "checks": [vars(check) for check in self.checks(every_node=False)],
            "pairs": [
                {"round": j.round, "nodes": list(j.trial.pair), "busbw": j.trial.busbw, "failure": j.failure}
                for j in found.trials
            ],
        }


def hunt(
    runner: Runner[R], job: Job, groups: list[list[str]], floor: float | None, tolerance: float, all_pairs: bool
) -> Hunt:
    """Search `groups` with the test of `job`, which has two nodes."""
    reports: list[Report] = []

    def measure(pairs: list[Pair], number: int | None) -> list[Trial]:
        shown = some([" + ".join(pair) for pair in pairs], _LISTED)
        runner.progress(f"round {number}: {shown}" if number else f"checking again: {shown}")
        with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
            try:
                outcomes = list(pool.map(lambda pair: runner.test(job, pair), pairs))
            except BaseException:
                runner.cancelled.set()  # so that every thread takes its run away before the pool closes
                raise
        reports.extend(outcome.report for outcome in outcomes)
        return [_trial(pair, outcome) for pair, outcome in zip(pairs, outcomes, strict=True)]

    findings = search(groups, measure, floor=floor, tolerance=tolerance, all_pairs=all_pairs)
    return Hunt(findings, tuple(reports), floor)


def _trial(pair: Pair, outcome: Outcome) -> Trial:
    report, nodes = outcome.report, [node for node in outcome.nodes if node.index >= 0]
    problems = [check for check in report.failures if check.name != "bandwidth"]
    if not problems:
        return Trial(pair, report.busbw)
    waiting = any(node.phase == "pending" for node in nodes)
    return Trial(
        pair,
        report.busbw,
        problem="; ".join(check.message for check in problems),
        corrupt=bool(report.table.wrong),
        absent=tuple(node.host for node in nodes if node.phase in ("scheduled", "pulling")),
        busy=tuple(host for host in pair if waiting and host not in {node.host for node in nodes}),
    )
