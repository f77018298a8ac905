"""JUnit XML, for a CI system's test tab."""

import re
from collections.abc import Mapping, Sequence
from xml.etree import ElementTree

from rankup.tools.fabrictest.judge import Check

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def junit(suites: Sequence[tuple[str, Sequence[Check]]]) -> bytes:
    """One test case for each check; an unknown one counts as skipped."""
    root = ElementTree.Element("testsuites", name="rankup fabric")
    for name, checks in suites:
        statuses = [check.status for check in checks]
        counts = {"tests": len(checks), "failures": statuses.count("fail"), "skipped": statuses.count("unknown")}
        suite = _add(root, "testsuite", {"name": name, **counts})
        for check in checks:
            case = _add(suite, "testcase", {"classname": name, "name": check.name})
            if check.status == "pass":
                _add(case, "system-out", {}, check.message)
            else:
                tag = "failure" if check.status == "fail" else "skipped"
                _add(case, tag, {"message": check.message}, check.fix)
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document + b"\n"


def _add(
    parent: ElementTree.Element, tag: str, attributes: Mapping[str, object], text: str = ""
) -> ElementTree.Element:
    child = ElementTree.SubElement(parent, tag, {k: _NOT_XML.sub("", str(v)) for k, v in attributes.items()})
    child.text = _NOT_XML.sub("", text)
    return child
