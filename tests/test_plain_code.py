"""Two ways of packing a decision into an expression that a newcomer has to read twice. Write an `if` instead."""

import ast
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src" / "rankup"


def is_switched(value, factor):
    """A name may be a count or a flag. Only padding is repeated by a count, so words times a name is a switch."""
    has_words = any(
        isinstance(part, ast.Constant) and isinstance(part.value, str) and any(map(str.isalpha, part.value))
        for part in ast.walk(value)
    )
    is_written_out = isinstance(value, ast.Constant | ast.JoinedStr | ast.List | ast.Tuple)
    return is_condition(factor) or (is_written_out and has_words and not isinstance(factor, ast.Constant))


def is_condition(node):
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) in ("bool", "any", "all", "isinstance")
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.op, ast.Not)
    if isinstance(node, ast.BoolOp):
        return any(map(is_condition, node.values))
    return isinstance(node, ast.Compare)


def packed(code):
    """Each packed expression's line, and what is wrong with it."""
    found = []
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.IfExp(body=ast.IfExp()) | ast.IfExp(test=ast.IfExp()) | ast.IfExp(orelse=ast.IfExp()):
                found.append((node.lineno, "chained conditional expressions"))
            case ast.BinOp(left, ast.Mult(), right) if is_switched(left, right) or is_switched(right, left):
                found.append((node.lineno, "multiplied by a condition"))
    return found


def test_the_source_is_plain():
    files = {str(path.relative_to(SOURCE)): packed(path.read_text()) for path in SOURCE.rglob("*.py")}
    assert {name: found for name, found in files.items() if found} == {}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ('"file" + "s" * (count != 1)', [(1, "multiplied by a condition")]),
        ('bool(host) * f" on {host}"', [(1, "multiplied by a condition")]),
        ('["--quick"] * options.quick', [(1, "multiplied by a condition")]),
        ("0 if good else 1 if mended else 2", [(1, "chained conditional expressions")]),
        ('"-" * (width or 80) if ruled else ""', []),
    ],
)
def test_what_counts_as_packed(code, expected):
    assert packed(code) == expected
