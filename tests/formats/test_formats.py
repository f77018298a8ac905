import codecs
import json
import os
import resource
import subprocess
import sys
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankup.base.errors import InputError
from rankup.base.formats import duration, files, names, quantity, terminal, yamlio

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)

SAVED = {
    "plain": lambda text: text.encode(),
    "BOM and CRLF": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 BE with no mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_file_reads_like_a_clean_one_and_is_written_back_as_saved(save):
    text = "name: café\nnodes: 2\n"
    found = files.decode(save(text), "f")
    assert found.text == text
    assert found.encode(text) == save(text)


def test_a_legacy_code_page_is_named_with_its_line():
    with pytest.raises(InputError, match="f:2: error: this is not UTF-8"):
        files.decode("a: 1\nb: café\n".encode("cp1252"), "f")


def test_writing_keeps_the_mode_and_the_link(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_text("old")
    real.chmod(0o750)
    link.symlink_to(real)
    files.write(link, b"new")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (True, "new", 0o750)
    assert sorted(os.listdir(tmp_path)) == ["link", "real"]


SCALARS = {"y": True, "off": False, "1e-4": 1e-4, "010": 8, "08": 8.0, "0o10": 8, "1:30": "1:30", "~": None}


@pytest.mark.parametrize(("text", "value"), [*SCALARS.items(), ("2026-01-01", "2026-01-01")])
def test_scalars_read_as_kubectl_reads_them(text, value):
    assert yamlio.load_all(f"a: {text}") == [{"a": value}]
    assert yamlio.load_all(yamlio.dump({"a": text})) == [{"a": text}]


texts = st.text() | st.text("0123456789eE+-._xyYnN: #\n\t")
documents = st.recursive(
    texts | st.integers(-(2**63), 2**63) | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


@seeded
@given(documents)
def test_yaml_round_trip(data):
    assert yamlio.load_all(yamlio.dump({"a": data})) == [{"a": data}]


BOMBS = {
    "aliases": "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
    "an alias to itself": "a: &a [*a]\n",
    "a chain of aliases": "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(900)),
    "brackets": "a: " + "[" * 400_000,
    "dashes": "a:\n" + "- " * 200_000 + "x",
    "size": "a: " + "x" * 2**25,
    "nodes": "command: x\nnodes: 100000000000\n",
}


@pytest.mark.parametrize("text", BOMBS.values(), ids=BOMBS)
def test_past_a_limit_a_file_is_refused_in_little_memory_and_time(text, tmp_path):
    (tmp_path / "job.yaml").write_text(text)

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (2, 2))

    command = [sys.executable, "-m", "rankup", "render", "job.yaml"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, preexec_fn=cap)
    assert (result.returncode, result.stderr[:9]) == (2, "job.yaml:"), result.stderr[-500:]


CAUSES = {
    "a:\n\tb: 1\n": "tabs",
    "Copied from the wiki\nname: x\nnodes: 2\n": "pasted above",
    "a: [${{ env.X }}]\n": "in quotes",
    "a: \x1b[0m\n": "control character",
}


@pytest.mark.parametrize(("text", "cause"), CAUSES.items())
def test_a_syntax_error_names_its_cause(text, cause):
    with pytest.raises(InputError, match=cause) as raised:
        yamlio.compose(text, "f")
    assert raised.value.problems[0].line


@pytest.mark.parametrize(("text", "value"), [("100n", Fraction(1, 10**7)), ("1E3", 1000), ("1E", 10**18), (8, 8)])
def test_quantities(text, value):
    assert quantity.parse(text) == value


@pytest.mark.parametrize("text", ["1K", "1Zi", "4GB", "", "1 Gi", "1e999999", "٣"])
def test_not_quantities(text):
    with pytest.raises(ValueError, match="not a quantity"):
        quantity.parse(text)


@seeded
@given(st.integers(0, 2**20), st.integers(0, 45))
def test_quantities_round_trip(number, bits):
    assert quantity.parse(quantity.of_bytes(number << bits)) == number << bits
    assert quantity.parse(quantity.of_cores(Fraction(number, 1000))) == Fraction(number, 1000)


def test_durations():
    assert [duration.parse(text) for text in ("90s", "1h30m", "1.5H", "2d")] == [90, 5400, 5400, 172800]
    assert [duration.show(seconds) for seconds in (0, 61, 3600, 7505)] == ["0s", "1m1s", "1h", "2h5m"]


@seeded
@given(st.text())
def test_any_text_gives_a_valid_name_and_id(text):
    name = names.to_name(text)
    assert names.is_name(name)
    assert names.is_name(names.new_id(name), names.MAX_ID)


def test_a_log_may_colour_a_terminal_and_no_more():
    line = "\x1b]0;title\x07\x1b[2J\x1b[31mred\x1bc\x9b2J"
    assert terminal.safe(line) == "red"
    assert terminal.safe(line, color=True) == "\x1b[31mred\x1b[0m"
    assert terminal.safe("10%\r50%\r100%\r") == "100%"


@seeded
@given(st.text("\x1b[]0;2Jm\x07\x9b\\\rPa"))
def test_no_control_character_survives(text):
    assert "\\u00" not in json.dumps(terminal.safe(text))
