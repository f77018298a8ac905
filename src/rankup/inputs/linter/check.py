"""From one file's text to its findings."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import re
from collections.abc import Iterator
from dataclasses import dataclass

import yaml

from rankup.base.errors import InputError
from rankup.base.formats import yamlio
from rankup.inputs import workload
from rankup.inputs.detect import Format, detect
from rankup.inputs.linter import registry
from rankup.inputs.linter.masking import masker_for
from rankup.inputs.linter.model import SEVERITIES, Finding, Fix
from rankup.inputs.linter.registry import Hit
from rankup.inputs.linter.rules.files import unknown_apis
from rankup.inputs.linter.spans import Spans
from rankup.inputs.linter.subject import Subject
from rankup.inputs.linter.switches import Comments
from rankup.inputs.workload import Manifest, Source, Value, Word

_KIND = re.compile(
    r"""kind["']?\s*:\s*["']?(MPIJob|PyTorchJob|JobSet|TrainJob|(Cluster)?TrainingRuntime|Job|StatefulSet|Pod)\b""",
    re.IGNORECASE,
)
_HELM = re.compile(r"(?<!\$)\{\{-?[^{}\n]*?(\.Values|\.Release|\.Chart|\binclude \"|\btoYaml\b)")
_TEMPLATE = re.compile(r"(?m)^[^#\n]*?(?:(?<!\$)\{\{|\{%)|^ *\$\{?\w+\}? *$")
_BARE_TEMPLATE = re.compile(r"(?m)^ *(?:- +)?(?:[\w./-]+: +)?\{\{")


@dataclass(frozen=True)
class Options:
    """`named` is whether the user named the file, as opposed to its folder."""

    select: frozenset[str] = frozenset()
    ignore: frozenset[str] = frozenset()
    named: bool = True
    unsafe_fixes: bool = False

    def wants(self, rule: str) -> bool:
        return rule not in self.ignore and (not self.select or rule in self.select)


@dataclass(frozen=True)
class _Reading:
    """What the rules found in a file, and the file's tree if it is a manifest."""

    hits: list[Hit]
    manifest: Manifest | None = None


def check(text: str, name: str = "<stdin>", options: Options = Options()) -> list[Finding] | None:
    """The findings of every severity, in the order of the file; None if it holds nothing to check."""
    with _collector_paused():
        return _findings(Source(name, text), options)


def _findings(source: Source, options: Options) -> list[Finding] | None:
    reading = _read(source, options)
    if reading is None:
        return None
    text, hits = source.text, reading.hits
    comments = Comments(source)
    if not hits and not comments.unknown:
        return []
    mask = functools.cache(masker_for(text, reading.manifest))
    quoted_line = functools.cache(lambda line: mask(source.line(line)))
    protected = Spans(_aliased(text) if any(hit.fix for hit in hits) else [])
    found: dict[tuple[int, int, str, str], Finding] = {}
    for hit in (*hits, *comments.unknown):
        rule = registry.rules()[hit.rule or ""]
        line, column = source.position(_offset(hit.at))
        if options.wants(rule.name) and not comments.hides(rule.name, line):
            fix = None
            if hit.fix and not _touches(hit.fix, protected):
                fix = dataclasses.replace(hit.fix, title=mask(hit.fix.title))
            finding = Finding(
                file=source.name,
                line=line,
                column=column,
                rule=rule.name,
                severity=hit.severity or rule.severity,
                message=mask(hit.message),
                hint=mask(hit.hint),
                source=quoted_line(line),
                fix=fix,
                fix_lines=_lines(source, fix),
                fixable=fix is not None and (fix.safe or options.unsafe_fixes),
            )
            found.setdefault((line, column, rule.name, finding.message), finding)
    return sorted(found.values(), key=lambda each: (each.line, SEVERITIES.index(each.severity), each.column))


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A file's tree lives until its rules have run, so looking for garbage in it meanwhile is wasted time."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


def _offset(at: Value | Word | int) -> int:
    if isinstance(at, int):
        return at
    return at.start if isinstance(at, Word) else at.head


def _lines(source: Source, fix: Fix | None) -> tuple[int, ...]:
    lines: set[int] = set()
    for edit in fix.edits if fix else ():
        last = source.position(max(edit.end - 1, 0))[0]
        lines.update(range(min(source.position(edit.start)[0], last), last + 1))
    return tuple(sorted(lines))


def _read(source: Source, options: Options) -> _Reading | None:
    found = detect(source.text, source.name, named=options.named)
    if found is Format.MADENGINE:
        from rankup.inputs.linter import jobs

        return _Reading(list(jobs.check_madengine(source)))
    if found is Format.JOB_FILE:
        return _Reading(_read_job_file(source))
    return _read_manifest(source, options.named)  # for an unknown format too: it may lack only its apiVersion


def _read_job_file(source: Source) -> list[Hit]:
    from rankup.inputs.linter import jobs

    try:
        root = Value(source, yamlio.compose(source.text, source.name)[0])
    except InputError as error:
        return [_unreadable(source, error)]
    return list(jobs.check_job_file(source, root))


def _read_manifest(source: Source, named: bool) -> _Reading | None:
    text = source.text
    names_a_workload = _KIND.search(text) is not None
    if not (names_a_workload or named):
        return None
    try:
        manifest = workload.parse(text, source.name)
    except InputError as error:
        return _Reading([_unreadable(source, error)])
    if names_a_workload and "{{" in text and (sign := _unrendered(manifest)) is not None:
        return _Reading([_template(text, sign)], manifest)
    misnamed = list(unknown_apis(manifest))
    if manifest.workloads or misnamed:
        return _Reading([*misnamed, *_run_rules(manifest)], manifest)
    return None


def _unrendered(manifest: Manifest) -> int | None:
    """A template can be valid YAML by accident: `a: {{ b }}` is a mapping whose key is a mapping."""
    text = manifest.source.text
    braces = {found.end() - 2 for found in _BARE_TEMPLATE.finditer(text)}
    if braces and (read_as_mappings := braces.intersection(_mapping_starts(manifest))):
        return min(read_as_mappings)
    roots = (role.root for each in manifest.workloads for role in each.roles)
    return next((sign.start() for root in roots if (sign := _HELM.search(text, root.start, root.end))), None)


def _mapping_starts(manifest: Manifest) -> Iterator[int]:
    pending = list(manifest.documents)
    while pending:
        value = pending.pop()
        if value.kind == "mapping":
            yield value.start
        pending += [*value, *value.fields().values()]


def _template(text: str, offset: int) -> Hit:
    if _HELM.search(text):
        message = "this Helm template is not rendered"
        hint = "run `helm template CHART | rankup lint -`"
    elif text[offset:].lstrip().startswith("$"):
        message = "this template is not YAML until it is filled in"
        hint = "run `envsubst < FILE | rankup lint -`"
    else:
        message = "this template is not rendered"
        hint = "render it and pipe it in; for a Helm chart, `helm template CHART | rankup lint -`"
    return Hit(offset, f"{message}, so nothing in it was checked", hint, rule="unrendered-template")


def _unreadable(source: Source, error: InputError) -> Hit:
    if sign := _HELM.search(source.text) or _TEMPLATE.search(source.text):
        return _template(source.text, sign.end() - len(sign[0].lstrip()))
    problem = error.problems[0]
    start, end = source.line_span(problem.line or 1)
    return Hit(
        min(start + (problem.column or 1) - 1, max(start, end - 1)), problem.message, problem.hint, rule="invalid-yaml"
    )


def _run_rules(manifest: Manifest) -> Iterator[Hit]:
    checks = [(rule.name, rule.check) for rule in registry.rules().values() if rule.check]
    for each in manifest.workloads:
        subject = Subject(each, manifest)
        for name, rule_check in checks:
            for hit in rule_check(subject):
                hit.rule = hit.rule or name
                yield hit


def _aliased(text: str) -> list[tuple[int, int]]:
    """The stretches that an alias repeats, and the aliases: an edit there would change two places at once."""
    if "&" not in text or not re.search(r"[\s\[{,:]\*[\w-]", text):
        return []
    anchors: dict[str | None, tuple[int, int]] = {}
    opened, spans = [], []
    try:
        for event in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            start, end = (mark.index if mark else 0 for mark in (event.start_mark, event.end_mark))
            if isinstance(event, yaml.AliasEvent):
                spans += [(start, end), anchors.get(event.anchor, (start, end))]
            elif isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = (start, end)
            elif isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, start))
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, began = opened.pop()
                anchors[anchor] = (began, end)
    except yaml.YAMLError:
        return [(0, len(text))]
    return spans


def _touches(fix: Fix, spans: Spans) -> bool:
    return any(spans.overlap(edit.start, max(edit.start, edit.end - 1)) for edit in fix.edits)
