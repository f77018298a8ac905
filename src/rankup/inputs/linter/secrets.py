"""Keep tokens and passwords out of quoted source lines and diffs, which end up in CI logs."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rankup.spec.variables import looks_secret

_ENDINGS = ("token", "secret", "password", "passwd", "key")
_VALUE = r"""(?P<value>"[^"\n]+"|'[^'\n]+'|[^\s"',}\]]+)"""
# After a name: `=value`, `: value`, a flag's value, or the `value:` of an env entry. That may also come first.
_AFTER = re.compile(rf"""["']?(?:,?\s+["']?value["']?:\s*|[=:][ \t]*|[ \t]+|\s+-\s+){_VALUE}""")
_BEFORE = re.compile(rf"""\bvalue["']?:\s*{_VALUE},?\s+["']?name["']?:\s*["']?\Z""")
_NAME = re.compile(r"[\w-]*\Z")
_SHAPE = re.compile(r"(?<![\w-])(?:hf_|ghp_|github_pat_|sk-|AKIA|xox[bp]-)[\w-]{16,}")
_URL = re.compile(r"://[^/@\s:]*:([^/@\s$]{3,})@")


def is_secret(name: str, value: str) -> bool:
    return len(value) >= 6 and not value.startswith("/") and looks_secret(name, value)


def values_in(text: str) -> list[str]:
    """The literal secrets in a file, longest first. Most files have no likely name, so names are sought first."""
    found = set(_URL.findall(text))
    lower = text.encode("ascii", "replace").decode().lower()  # keeps every offset
    for ending in _ENDINGS:
        for sign in re.finditer(rf"{ending}(?![\w-])", lower):
            found.update(_values_of(text, sign.end()))
    return sorted(found, key=len, reverse=True)


def _values_of(text: str, end: int) -> Iterator[str]:
    """The values given to the name that ends here."""
    whole = _NAME.search(text, max(0, end - 80), end)
    name = whole[0] if whole else ""
    named = name.isupper() or name.startswith("--") or text.startswith(("=", ":"), end)
    if not named or name == "secret" or not looks_secret(name.replace("-", "_")):
        return
    start = end - len(name)
    for match in (_AFTER.match(text, end), _BEFORE.search(text, max(0, start - 4096), start)):
        value = match["value"].strip("\"'") if match else ""
        if is_secret(name.replace("-", "_"), value) and not value.startswith(("$", "{")) and not value.endswith(":"):
            yield value


def mask(text: str, values: list[str]) -> str:
    for value in values:
        text = text.replace(value, "***")
    return _SHAPE.sub("***", text)
