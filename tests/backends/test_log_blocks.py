"""Plain output skips parsing on its way to the screen. It must look the same as if it had been parsed."""

import pytest

from rankup.backends.kubernetes.logs import _Source
from rankup.base.formats.terminal import safe
from rankup.runs.cluster import Pod

CASES = {
    "plain": (b"[rank12]: step 1\tloss 2", True),
    "other scripts": ("[rank0]: é語".encode(), True),
    "invalid UTF-8": (b"[rank0]: \xff\xfe", True),
    "empty": (b"[rank0]: ", True),
    "no space after the prefix": (b"[rank0]:x", False),
    "a title": (b"[rank0]: \x1b]0;mine\x07x", False),
    "an eight-bit control": ("[rank0]: \x9b2J".encode(), False),
    "a progress bar": (b"[rank0]: 1%\r2%", False),
    "NCCL": (b"[rank0]: h:1:1 [0] NCCL INFO Using network Socket", False),
    "set-up": (b"installing", False),
    "an event": (b'[rankup] {"event": "started", "message": "up"}', False),
}


@pytest.mark.parametrize(("line", "whole"), CASES.values(), ids=CASES)
def test_only_what_parsing_would_leave_alone_comes_as_text(line, whole):
    block = b"".join(b"2026-01-01T00:00:00.1Z " + each + b"\n" for each in (b"[rank1]: a", line, b"[rank1]: b"))
    source = _Source(Pod({"metadata": {"name": "p"}, "spec": {"containers": [{"name": "main"}]}}), from_start=False)
    parsed = list(source.lines(block))
    expected = ["".join(f"{safe(str(each))}\n" for each in parsed)] if whole else parsed
    assert list(source.text_or_lines(block)) == expected
