"""The work of reading a file grows in step with the file, whichever of its parts is the long one.

Work is counted in lines of Python that run, which is the same on every machine. `test_patterns` covers `re`.
"""

import gc
import json
import re
import sys

import pytest

import rankup
from rankup.tools.diagnose.analysis import diagnose_logs
from support.manifests import JOB, MADENGINE, MPIJOB, edited

LOT = 100

IN_A_SCRIPT = {
    "blank lines": "  \n",
    "exports": "export A@=$A0\n",
    "one finding again and again": "export NCCL_DEBUG=TRACE\n",
    "a chain": "echo @ && ",
    "wrappers": "nice ",
    "here-documents": "cat <<E@\nx\nE@\n",
    "launchers": "A=@\ntorchrun --nnodes=$A t.py\n",
    "secrets": "export HF_TOKEN=abcdefgh@\n",
    "ignore comments": "# rankup: ignore[missing-shm]\n",
}
IN_ENV = {
    "plain values": "- {name: A@, value: x}\n",
    "numbers": "- {name: A@, value: 1}\n",
    "one name": "- {name: A, value: x}\n",
    "values that nothing expands": "- {name: A@, value: $HOME$(Z@)}\n",
    "misspelt names": "- {name: NCCL_DEBGU, value: INFO}\n",
    "references": "- {name: A@, valueFrom: {configMapKeyRef: {name: a@, key: a}}}\n",
}
IN_A_JOB_FILES_ENV = {
    "plain values": "  A@: x\n",
    "one name": "  A: x\n",
    "the caller's variables": "  A@: ${{ env.NEVER_SET_@:-1 }}\n",
}
IN_A_LOG = {
    "one long line": "CUDA out of memory ",
    "prefixes": "[rank0]: ",
    "every rank's error": "[pod/a-@/main] [rank@]: torch.OutOfMemoryError: CUDA out of memory.\n",
    "failed launches": "[pod/a-@/main] ssh: connect to host h-@ port 22: Connection refused\n"
    "[pod/a-@/main] sh: 1: python: not found\n"
    "[pod/a-@/main] ORTE was unable to reliably start one or more daemons.\n",
    "starts": '[pod/a-@/main] [rankup] {"event": "started", "message": "", "attempt": 0, "ranks": [@, @]}\n',
}


def lines_run(action):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    earlier = sys.gettrace()
    gc.collect()  # or what earlier tests left may be finalised, and counted, in the middle
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(earlier)
    return count


def assert_linear(read, piece):
    """`read` is given `piece` many times over, with a new number for each `@`."""

    def work(times):
        text = "".join(piece.replace("@", str(number)) for number in range(1000, 1000 + times))
        return lines_run(lambda: read(text))

    re.purge()  # a cache that earlier tests filled would drop a pattern, to be compiled again in the middle
    work(2)  # imports and caches
    one, two, three = work(LOT), work(2 * LOT), work(3 * LOT)
    # Had each piece run one line for each other piece, a third lot would cost LOT * LOT more than the second.
    assert (three - two) - (two - one) < LOT * LOT / 2


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "a.yaml").write_text(text)
        return tmp_path / "a.yaml"

    return save


def with_script(text, style):
    script = f"true\n{text}torchrun --nnodes=2 train.py"
    written = json.dumps(script) if style == '"' else f"{style}\n  " + script.replace("\n", "\n\n  ")
    return edited(JOB, JOB[JOB.index("- |") : JOB.index("\n        resources")], f"- {written}")


@pytest.mark.parametrize("name", IN_A_SCRIPT)
def test_rendering_a_long_command(name):
    def render(text):
        rankup.render(rankup.Job(image="x", command=f"true\n{text}python t.py", launcher="none"))

    assert_linear(render, IN_A_SCRIPT[name])


@pytest.mark.parametrize("read", [rankup.lint, rankup.import_job])
@pytest.mark.parametrize("name", IN_A_SCRIPT)
def test_a_manifest_with_a_long_script(name, read, saved):
    assert_linear(lambda text: read(saved(with_script(text, "|"))), IN_A_SCRIPT[name])


@pytest.mark.parametrize("style", ["|", ">", '"'])
def test_each_finding_in_a_long_script_is_placed_exactly(style, saved):
    path = saved(with_script("echo 'a \"b\"'; export NCCL_DEBUG=TRACE\n" * LOT, style))
    lines = path.read_text().split("\n")
    places = [(each.line, each.column) for each in rankup.lint(path, select=["costly-debugging"])]
    assert len(set(places)) == LOT
    assert all(lines[line - 1].startswith("NCCL_DEBUG=TRACE", column - 1) for line, column in places)
    assert_linear(lambda text: rankup.lint(saved(with_script(text, style))), "export NCCL_DEBUG=TRACE\n")


@pytest.mark.parametrize("read", [rankup.lint, rankup.import_job])
@pytest.mark.parametrize("name", IN_ENV)
def test_a_manifest_with_many_variables(name, read, saved):
    first = "- name: NCCL_DEBUG"
    assert_linear(lambda text: read(saved(edited(MPIJOB, first, text + first))), IN_ENV[name])


@pytest.mark.parametrize("name", IN_A_JOB_FILES_ENV)
def test_a_job_file_with_many_variables(name, saved):
    assert_linear(lambda text: rankup.lint(saved(f"image: x\ncommand: y\nenv:\n{text}")), IN_A_JOB_FILES_ENV[name])


def test_a_madengine_config_with_many_variables(saved):
    first = '"NCCL_DEBUG"'
    assert_linear(lambda text: rankup.lint(saved(edited(MADENGINE, first, text + first))), '"A@": "1",\n')


@pytest.mark.parametrize("name", IN_A_LOG)
def test_a_long_log(name):
    assert_linear(lambda text: diagnose_logs([("log", [text.encode()])]), IN_A_LOG[name])
