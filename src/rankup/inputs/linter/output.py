"""A report as text, JSON, SARIF or GitHub annotations, and a rule as its explanation."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rankup.base.formats.names import plural
from rankup.base.formats.terminal import safe
from rankup.inputs.linter import registry
from rankup.inputs.linter.model import Finding, Report
from rankup.inputs.linter.registry import Rule

_WIDTH = 110
Paint = Callable[[str, str], str]  # text and severity


def _flat(text: str) -> str:
    return safe(text.replace("\n", "\\n").replace("\r", "\\r"))


def _excerpt(finding: Finding) -> str:
    """The source line without its indentation, cut to the part around the finding's column."""
    line, column = finding.source.replace("\t", " ").rstrip(), finding.column - 1
    start = len(line) - len(line.lstrip())
    if column - start > _WIDTH - 30:
        start = column - 30
    shown = line[start : start + _WIDTH]
    if line[:start].strip():
        shown = f"...{shown}"
    if len(line) > start + _WIDTH:
        shown += "..."
    return shown


def text(finding: Finding, paint: Paint) -> str:
    hint = _flat(finding.hint)
    if finding.fix:
        hint += " (--fix)" if finding.fix.safe else " (--fix --unsafe-fixes)"
    place = f"{_flat(finding.file)}:{finding.line}:{finding.column}"
    lines = [
        f"{place}: {paint(finding.severity, finding.severity)}: {_flat(finding.message)} [{finding.rule}]",
        f"  {finding.line} | {_flat(_excerpt(finding))}",
    ]
    return "\n".join([*lines, f"  hint: {hint}"] if hint else lines)


def summary(report: Report, would: bool = False) -> str:
    counts = [plural(report.count(severity), severity) for severity in ("error", "warning")]
    if report.count("info"):
        counts.append(f"{report.count('info')} info")
    parts = [f"{', '.join(counts) if report.findings else 'No findings'} in {plural(len(report.checked), 'file')}."]
    if report.fixed:
        parts.append(f"{'Would fix' if would else 'Fixed'} {len(report.fixed)}.")
    safe_count = sum(each.fix.safe for each in report.findings if each.fix)
    unsafe_count = sum(each.fix is not None for each in report.findings) - safe_count
    if safe_count and not would:
        parts.append(f"--fix repairs {safe_count}.")
    if unsafe_count and not would:
        amount = f"{unsafe_count} more" if safe_count else unsafe_count
        parts.append(f"--fix --unsafe-fixes repairs {amount}.")
    if report.hidden:
        parts.append(f"--severity info shows {plural(report.hidden, 'piece')} of advice.")
    return " ".join(parts)


def as_json(report: Report) -> dict[str, Any]:
    return {
        "findings": [finding.to_json() for finding in report.findings],
        "fixed": [finding.to_json() for finding in report.fixed],
        "problems": [
            {"file": each.file, "line": each.line, "message": each.message, "hint": each.hint}
            for each in report.problems
        ],
        "files": len(report.checked),
    }


def _uri(name: str) -> str:
    path = Path(name)
    if path.is_absolute() and path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))


def _sentence(message: str, hint: str) -> str:
    return f"{message}. Hint: {hint}" if hint else message


def as_sarif(report: Report) -> dict[str, Any]:
    """SARIF 2.1.0, as GitHub code scanning takes it."""
    from importlib.metadata import version

    levels = {"error": "error", "warning": "warning", "info": "note"}
    names = list(dict.fromkeys(finding.rule for finding in report.findings))
    rules = [
        {
            "id": rule.name,
            "shortDescription": {"text": rule.summary},
            "help": {"text": rule.text, "markdown": markdown(rule)},
            "defaultConfiguration": {"level": levels[rule.severity]},
        }
        for rule in map(registry.find, names)
    ]
    results = [
        {
            "ruleId": each.rule,
            "ruleIndex": names.index(each.rule),
            "level": levels[each.severity],
            "message": {"text": _sentence(each.message, each.hint)},
            "locations": [
                {
                    "physicalLocation": {
                        "artifactLocation": {"uri": _uri(each.file)},
                        "region": {"startLine": each.line, "startColumn": each.column},
                    }
                }
            ],
        }
        for each in report.findings
    ]
    notes = [{"level": "error", "message": {"text": str(problem)}} for problem in report.problems]
    run = {
        "tool": {"driver": {"name": "rankup", "version": version("rankup"), "rules": rules}},
        "invocations": [{"executionSuccessful": not notes, "toolExecutionNotifications": notes}],
        "columnKind": "unicodeCodePoints",
        "results": results,
    }
    return {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}


def as_github(report: Report) -> Iterator[str]:
    """Workflow commands. The escapes keep a file's text from ending one command and starting another."""

    def escape(text: str, more: str = "") -> str:
        return safe(re.sub(f"[%\r\n{more}]", lambda found: f"%{ord(found[0]):02X}", text))

    for each in report.findings:
        level = "notice" if each.severity == "info" else each.severity
        place = f"file={escape(each.file, ':,')},line={each.line},col={each.column},title={each.rule}"
        yield f"::{level} {place}::{escape(_sentence(each.message, each.hint))}"
    for problem in report.problems:
        place = f"file={escape(problem.file or '', ':,')},line={problem.line or 1}"
        yield f"::error {place}::{escape(_sentence(problem.message, problem.hint))}"


def explain(rule: Rule) -> str:
    return f"{rule.name} ({rule.severity})\n\n{rule.text}"


def markdown(rule: Rule) -> str:
    """The explanation with its examples in a code block."""
    lines = rule.text.split("\n")
    examples = [line for line in lines if line.startswith(("Bad:", "Good:"))]
    fixes = [line for line in lines if line.startswith("Fix:")]
    prose = "\n".join(line for line in lines if line not in examples + fixes).strip()
    block = "\n".join(["```text", *(line.replace("Bad: ", "Bad:  ", 1) for line in examples), "```"])
    return "\n\n".join([prose, block, *fixes] if examples else [prose, *fixes])
