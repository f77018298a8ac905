"""`rankup lint`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

from rankup.base.formats.terminal import safe
from rankup.cli import common

if TYPE_CHECKING:
    from rankup.inputs.linter.model import Report

_COLORS = {"error": "red", "warning": "yellow", "info": "cyan"}


@click.command("lint")
@click.argument("paths", nargs=-1, metavar="PATH...")
@click.option("--fix", is_flag=True, help="Repair the files in place; standard input goes to standard output.")
@click.option("--diff", is_flag=True, help="Print the repairs as a diff, and change nothing.")
@click.option("--unsafe-fixes", is_flag=True, help="Include repairs that could change behaviour.")
@click.option(
    "--severity",
    type=click.Choice(["error", "warning", "info"], case_sensitive=False),
    default="warning",
    help="The mildest findings to show; by default, warning.",
)
@click.option("--select", multiple=True, metavar="RULE,...", help="Run only these rules.")
@click.option("--ignore", multiple=True, metavar="RULE,...", help="Switch these rules off.")
@click.option("--config", metavar="FILE", help="Use this, not the nearest rankup.toml or pyproject.toml.")
@click.option(
    "--lenient", is_flag=True, help="Pass over named files that are not ours or are excluded, as in a folder."
)
@click.option("--explain", metavar="RULE", help="Describe a rule.")
@click.option("--rules", "list_rules", is_flag=True, help="List the rules.")
@common.format_option("sarif", "github")
def command(paths: tuple[str, ...], explain: str | None, list_rules: bool, output_format: str, **options: Any) -> int:
    """Find what will fail or silently lose speed in training manifests, job files and madengine configs.

    A PATH is a file, a folder, or - for standard input. No cluster is needed. It exits with 1 if there is an
    error, and with 2 if a named file cannot be read.

    \b
    Examples:
      rankup lint manifests/
      helm template ./chart | rankup lint -
      rankup lint mpijob.yaml --diff --unsafe-fixes
      rankup lint --explain missing-shm
    """
    from rankup.api.lint import report

    if explain or list_rules:
        _describe(explain, output_format)
        return 0
    if not paths:
        raise click.UsageError("name a file or a folder, or - for standard input")
    if options["diff"] and output_format != "text":
        raise click.UsageError("--diff prints a diff, so it takes no --format")
    found = report(paths, **options)
    _show(found, output_format, options["diff"])
    if found.problems:
        return 2
    return 1 if found.count("error") else 0


def _describe(name: str | None, output_format: str) -> None:
    from rankup.inputs.linter import output, registry

    rules = [registry.find(name)] if name else list(registry.rules().values())
    if output_format == "json":
        rows = [{"rule": rule.name, "severity": rule.severity, "text": rule.text} for rule in rules]
        common.print_json(rows[0] if name else rows)
    elif name:
        click.echo(output.explain(rules[0]))
    else:
        common.print_table(("RULE", "SEVERITY", "FINDS"), [(rule.name, rule.severity, rule.summary) for rule in rules])


def _show(found: Report, output_format: str, diff: bool) -> None:
    import json

    from rankup.inputs.linter import output

    aside = found.stdin is not None  # standard output carries the repaired file
    color = common.use_color(sys.stderr if aside else sys.stdout)
    if diff:
        text = "".join(found.diffs)
        click.echo(safe(text) if sys.stdout.isatty() else text, nl=False, color=True)
    elif output_format in ("json", "sarif"):
        document = output.as_json(found) if output_format == "json" else output.as_sarif(found)
        click.echo(json.dumps(document, indent=2), err=aside)
    elif output_format == "github":
        click.echo("".join(f"{line}\n" for line in output.as_github(found)), nl=False, err=aside)
    elif found.findings:
        blocks = (
            output.text(each, lambda text, severity: click.style(text, fg=_COLORS[severity])) for each in found.findings
        )
        click.echo("\n\n".join(blocks) + "\n", err=aside, color=color)
    if found.stdin is not None:
        sys.stdout.buffer.write(found.stdin)
    sys.stdout.flush()
    common.show_problems(found.problems)
    for name in found.passed_over:
        common.note(f"{name}: note: it holds no training workload, job file or madengine config")
    if output_format in ("text", "github") and (found.checked or not found.problems):
        common.note(output.summary(found, diff))
