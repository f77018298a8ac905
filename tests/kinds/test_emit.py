import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from rankup.base.formats import yamlio
from rankup.kinds import emit

TRAPS = ["1e-4", "010", "08", "y", "No", "~", "null", "", "1:30", "2026-01-01", "0x1F", "1_000", ".5", "<<", "="]
TRAPS += ["a: b", "a #b", "- a", "a:", "*a", "it's", '"', "a,b", "\n", " a\nb", "a\n\n", "a \nb\n", "a\r\nb", "---"]
TRAPS += ["\x85", "\u2028", "\ufeff", "\x7f", "\x1b[0m", "é😀", "<no value>\n", "a\n\tb\n", "a\n---\n...\n", "8Gi"]
TEXT = st.sampled_from(TRAPS) | st.text(max_size=8) | st.text("a1 \n\t:#-'\"\\,.{[%@=e", max_size=8)
SCALARS = TEXT | st.none() | st.booleans() | st.integers(-(2**40), 2**40) | st.floats(-1e30, 1e30)
KEYS = TEXT | st.sampled_from(["spec", "env", "labels"])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner, max_size=4), max_leaves=12
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(VALUES, st.none() | TEXT)
def test_any_value_reads_back_the_same(value, comment):
    objects = [{"a": value, "b": [value]}, {"c": {"a": value}}]
    text = emit.documents(objects, None if comment is None else lambda path, value: comment)
    assert yamlio.load_all(text) == objects
    assert list(yaml.safe_load_all(text)) == objects


def test_kubectl_reads_every_trap_as_text(cluster):
    data = {f"k{index}": text for index, text in enumerate(TRAPS)}
    cluster.apply(emit.documents([{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "t"}, "data": data}]))
    assert cluster.get("configmap", "t")["data"] == data


def test_small_things_take_one_line_and_scripts_stay_readable():
    item = {"spec": {"env": [{"name": "A", "value": "1"}], "command": ["sh", "x"], "script": "a\n  b\n"}}
    assert emit.documents([item]) == (
        'spec:\n  env:\n  - {name: A, value: "1"}\n  command: [sh, x]\n  script: |\n    a\n      b\n'
    )
