"""JSON as people save and paste it."""

import json

import pytest

from rankup import InputError
from rankup.inputs import madengine
from rankup.inputs.detect import Format, detect

CLEAN = json.dumps({"k8s": {"gpu_count": 2, "surprise": [1, 2]}, "distributed": {"nnodes": 3}}, indent=2)
LINES = CLEAN.split("\n")

PASTES = {
    "title and a column of line numbers": "x.json at main · GitHub\n\n" + "1\n2\n3\n" + CLEAN,
    "numbers in front of each line": "\n".join(f"{n:6}\t{line}" for n, line in enumerate(LINES, 1)),
    "numbers between the lines": "\n".join(f"{n}\n{line}" for n, line in enumerate(LINES, 1)),
    "code fence": f"Try this:\n```json\n{CLEAN}\n```\n",
    "footer": f"{CLEAN}\nFooter\n© 2026 GitHub, Inc.\n",
    "no-break spaces": CLEAN.replace("  ", "\xa0\xa0"),
    "markdown link above": f"[source](https://example.com)\n{CLEAN}",
    "tabs": CLEAN.replace("  ", "\t"),
}


def read(text):
    return madengine.read("c.json", text=text, command=["train.py"])


@pytest.mark.parametrize("text", PASTES.values(), ids=PASTES)
def test_a_paste_reads_like_the_clean_file_and_keeps_its_line_numbers(text):
    assert detect(text, "c.json") is Format.MADENGINE
    converted = read(text)
    assert converted.fields == read(CLEAN).fields
    note = next(note for note in converted.notes if "surprise" in note.message)
    assert "surprise" in text.split("\n")[note.line - 1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_windows_files(tmp_path, encoding):
    (tmp_path / "c.json").write_bytes(CLEAN.replace("\n", "\r\n").encode(encoding))
    assert madengine.read(tmp_path / "c.json", command=["train.py"]).fields == read(CLEAN).fields


BROKEN = {
    "trailing comma": ('{"k8s": {\n"cpu": 2,\n}}', 2, "remove the comma"),
    "missing comma": ('{"k8s": {}\n"debug": true}', 2, "add a comma"),
    "comment": ('{\n// two\n"k8s": {}}', 2, "no comments"),
    "curly quotes": ("{\n“k8s”: {}}", 2, "plain double quotes"),
    "python literal": ('{"k8s": {},\n"debug": True}', 2, "true, false and null"),
    "cut short": ('{"k8s": {\n"cpu": 2', 2, "ends too soon"),
    "closed too early": ('{"k8s": {}},\n"distributed": {"nnodes": 4}}', 1, "pair up"),
    "first line missing": ('"k8s": {"tolerations": [\n{"key": "a"}]}}', None, "start the JSON"),
    "half a character": ('{"k8s": {"cpu": "\\ud800"}}', 1, "character itself"),
    "too deep": ('{"k8s":' + "[" * 10_000, 1, "brackets"),
}


@pytest.mark.parametrize(("text", "line", "hint"), BROKEN.values(), ids=BROKEN)
def test_broken_json_is_named_with_its_line_and_remedy(text, line, hint):
    assert detect(text, "c.json") is Format.MADENGINE
    with pytest.raises(InputError) as caught:
        read(text)
    (problem,) = caught.value.problems
    assert (problem.file, problem.line) == ("c.json", line)
    assert hint in problem.hint


def test_a_repeated_key_is_reported_where_it_is_lost():
    converted = read('{"k8s": {\n"cpu": 2,\n"cpu": 4}}')
    assert converted.fields["cpu"]["request"] == "4"
    assert [note.line for note in converted.notes if "given again on line 3" in note.message] == [2]


OTHERS = {
    "job file holding JSON": 'command: |\n  cat <<X\n  {"distributed": true}\n  X\n',
    "job file as JSON": '{"command": "x", "env": {"k8s": "1"}}',
    "manifest as JSON": '{"apiVersion": "v1", "metadata": {"labels": {"k8s": "x"}}}',
    "package.json": '{"name": "x", "scripts": {"test": "y"}}',
    "nothing": "",
}


@pytest.mark.parametrize("text", OTHERS.values(), ids=OTHERS)
def test_other_files_are_not_taken_for_a_config(text):
    assert detect(text, "c.json") is not Format.MADENGINE
