"""Every regular expression in the source takes time in proportion to its text."""

import ast
import importlib
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import pytest

import rankup
from rankup.base import secrets
from rankup.tools.diagnose.scan import MESSAGE_LIMIT, classify
from support.backtracking import slow_text

SOURCE = Path(rankup.__file__).parent
MODULES = {str(path.relative_to(SOURCE)) for path in SOURCE.rglob("*.py") if "import re\n" in path.read_text()}
METHODS = ("match", "fullmatch", "search", "findall", "finditer", "sub", "subn", "split")


def method_calls(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in METHODS:
            yield node


def patterns_of(file):
    """Each pattern that the module uses, with the line, the method that uses it and its flags."""
    module = importlib.import_module("rankup." + file.removesuffix(".py").replace("/", ".").removesuffix(".__init__"))

    def value(node):
        # A local variable within a pattern stands for a plain word.
        names = defaultdict(lambda: "word", vars(module))
        return eval(ast.unparse(node), {}, names)

    # For a compiled pattern that is only handed on to other code, assume the costliest use.
    handed_on = {each for each in vars(module).values() if isinstance(each, re.Pattern)}
    for call in method_calls(ast.parse((SOURCE / file).read_text())):
        owner = call.func.value
        with suppress(AttributeError, LookupError, TypeError):  # it is made from data that only a call has
            if ast.unparse(owner) == "re":
                others = [*call.args[1:], *(keyword.value for keyword in call.keywords)]
                flags = [value(each) for each in others if re.fullmatch(r"re\.[A-Z]+[ |\w.]*", ast.unparse(each))]
                yield call.lineno, re.compile(value(call.args[0]), *flags), call.func.attr
                continue
            for name in ast.walk(owner):
                if isinstance(name, ast.Name) and isinstance(pattern := value(name), re.Pattern):
                    handed_on.discard(pattern)
                    yield call.lineno, pattern, call.func.attr
    for pattern in handed_on:
        yield 1, pattern, "finditer"


@pytest.mark.parametrize("file", sorted(MODULES))
def test_a_modules_patterns_are_linear(file):
    slow = {}
    for line, pattern, method in patterns_of(file):
        written = pattern.pattern if isinstance(pattern.pattern, str) else pattern.pattern.decode("latin-1")
        if text := slow_text(written, method, pattern.flags):
            slow[f"{file}:{line} {written}"] = text
    assert slow == {}


def test_the_maskers_table_is_linear():
    patterns = [*secrets._IN_ANY_TEXT, secrets._AFTER_A_COLON]
    assert {pattern: text for pattern in patterns if (text := slow_text(pattern, "sub"))} == {}


def test_signatures_see_a_bounded_part_of_a_message():
    error = "torch.OutOfMemoryError: CUDA out of memory"
    assert classify(error + " " * MESSAGE_LIMIT) == classify(error) != []
    assert classify(" " * MESSAGE_LIMIT + error) == []


@pytest.mark.parametrize(
    ("slow", "linear", "method"),
    [
        (r"(?m)^\s*torchrun", r"(?m)^[ \t]*torchrun", "search"),
        (r"\s+$", r"(?<!\s)\s++$", "search"),
        (r"\w+=", r"\b\w++=", "search"),
        (r"error.*failed", r"error.{0,200}failed", "search"),
        (r"\d*\.?\d+", r"\d+(?:\.\d+)?", "fullmatch"),
        (r"(?:a+)+b", r"(?:a++)+b", "match"),
    ],
)
def test_the_check_tells_a_slow_pattern_from_its_cure(slow, linear, method):
    assert slow_text(slow, method)
    assert slow_text(linear, method) is None
