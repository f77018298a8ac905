"""Logs as people save them read like clean ones, and the command reports on them."""

import bz2
import gzip
import io
import json
import lzma
import subprocess
import sys
import tarfile
import zipfile

import pytest

import rankup
from rankup.base.errors import InputError

LOG = (
    "[rank0]: é step 1\n" * 20
    + "[rank3]: Traceback (most recent call last):\n"
    + "[rank3]: ModuleNotFoundError: No module named 'apex'\n"
)


def tarred(data):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        member = tarfile.TarInfo("a.log")
        member.size = len(data)
        tar.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def zipped(data):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.log", data)
    return packed.getvalue()


FORMS = {
    **{
        name: LOG.encode(name)
        for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "latin-1")
    },
    "CRLF": LOG.replace("\n", "\r\n").encode(),
    "CR": LOG.replace("\n", "\r").encode(),
    "no last newline": LOG.rstrip().encode(),
    "gz of UTF-16": gzip.compress(LOG.encode("utf-16")),
    **{pack.__module__: pack(LOG.encode()) for pack in (gzip.compress, bz2.compress, lzma.compress)},
    "tar": tarred(LOG.encode()),
    "zip": zipped(LOG.encode()),
}


def run(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "rankup", "why", *arguments], capture_output=True, **options)


@pytest.mark.parametrize("data", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_answer(tmp_path, data):
    (tmp_path / "saved").write_bytes(data)
    found = rankup.why(tmp_path / "saved")
    assert (found.cause, found.first_rank, found.evidence[0].line) == ("missing-module", 3, 22)


def test_a_folder_is_read_past_what_is_not_a_log(tmp_path):
    (tmp_path / "pods").mkdir()
    (tmp_path / "pods" / "a.log.gz").write_bytes(gzip.compress(LOG.encode())[:-6])
    (tmp_path / "model.pt").write_bytes(bytes(range(256)) * 8)
    found = rankup.why(str(tmp_path))
    assert found.cause == "missing-module"
    assert ["not text" in found.notes[0], "cut short" in found.notes[1]] == [True, True]


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "empty"), (bytes(range(256)) * 8, "is not text"), (b"\x1f\x8b\x08nonsense" * 9, "damaged")],
)
def test_nothing_readable_is_an_error_and_not_a_clean_bill(tmp_path, data, message):
    (tmp_path / "a.log").write_bytes(data)
    with pytest.raises(InputError, match=message):
        rankup.why(tmp_path / "a.log")


def test_json_from_a_compressed_pipe():
    answer = run("-", "--format", "json", input=gzip.compress(LOG.encode()))
    found = json.loads(answer.stdout)
    assert (answer.returncode, found["cause"], found["first_rank"], found["node"]) == (0, "missing-module", 3, None)
    assert found["evidence"] == [{"source": "stdin", "line": 22, "text": LOG.splitlines()[-1][9:]}]


def test_text_cannot_retitle_the_terminal():
    answer = run("-", input=LOG.replace("apex", "\x1b]0;owned\x07\x1b[2J").encode())
    assert answer.stdout.startswith(b"missing-module: ")
    assert b"\x1b" not in answer.stdout


def test_a_missing_file_is_named(tmp_path):
    answer = run("absent.log", cwd=tmp_path)
    assert answer.returncode == 2
    assert answer.stderr.startswith(b"absent.log: error: there is no such file")
