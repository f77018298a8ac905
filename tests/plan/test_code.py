import base64
import io
import os
import random
import shutil
import subprocess
import tarfile

import pytest
import yaml

import rankup
from rankup.base.errors import InputError
from rankup.plan import code


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def members(folder):
    with tarfile.open(fileobj=io.BytesIO(code.pack(folder))) as tar:
        return {member.name: member for member in tar if not member.isdir()}


def noise(size):
    return random.Random(size).randbytes(size)


def test_same_files_give_the_same_bytes(tmp_path):
    first = write(tmp_path / "a", {"x.py": "1", "pkg/y.py": "2"})
    second = write(tmp_path / "b", {"pkg/y.py": "2", "x.py": "1"})
    os.utime(second / "x.py", (5, 5))
    (second / "x.py").chmod(0o600)
    assert code.pack(first) == code.pack(second)


SHIPPED = {
    "env: {HF_TOKEN: hf_abcdefghijkl}": ["x.py"],
    "notify: https://hooks.example.com/T0/B0/abcdef": ["x.py"],
    "env: {HF_TOKEN: '${{ env.HF_TOKEN }}'}": ["job.yaml", "x.py"],
}


@pytest.mark.parametrize(("line", "names"), SHIPPED.items())
def test_the_job_file_is_shipped_unless_a_secret_is_written_in_it(tmp_path, monkeypatch, line, names):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefghijkl")
    write(tmp_path, {"x.py": "", "job.yaml": f"name: a\nimage: x\ncommand: x.py\ncode: .\n{line}\n"})
    objects = yaml.safe_load_all(rankup.render(rankup.load(tmp_path / "job.yaml")))
    (archive,) = [each["binaryData"][code.ARCHIVE] for each in objects if code.ARCHIVE in each.get("binaryData", {})]
    with tarfile.open(fileobj=io.BytesIO(base64.b64decode(archive))) as tar:
        assert tar.getnames() == names


def test_scripts_stay_executable(tmp_path):
    write(tmp_path, {"run.sh": "", "é ü.py": ""})
    (tmp_path / "run.sh").chmod(0o700)
    assert {name: m.mode for name, m in members(tmp_path).items()} == {"run.sh": 0o755, "é ü.py": 0o644}


def test_credentials_and_environments_stay_behind(tmp_path):
    left_out = [".git/config", ".env", "sub/.env", ".env.local", "e/pyvenv.cfg", "e/bin/x", "c/conda-meta/h"]
    write(tmp_path, dict.fromkeys([*left_out, "env/gym.py", ".env.example"], "") | {".gitignore": "!.env"})
    assert set(members(tmp_path)) == {"env/gym.py", ".env.example", ".gitignore"}


TREE = ["a.py", "a.log", "keep.log", "#x", "data/x", "data/keep", "data/d/keep", "sub/a.log", "sub/data/x.py"]
IGNORES = {
    "suffix with an exception": {".gitignore": "*.log\n!keep.log"},
    "nested file overrides": {".gitignore": "*.log", "sub/.gitignore": "!a.log\n/data"},
    "anchored": {".gitignore": "/data\n/a.log"},
    "no exception inside an ignored folder": {".gitignore": "data/\n!data/keep"},
    "exception among a folder's entries": {".gitignore": "data/*\n!data/keep"},
    "exception under a double star": {".gitignore": "data/**\n!data/keep"},
    "allow list": {".gitignore": "*\n!*/\n!*.py"},
    "folder allowed again": {".gitignore": "*.log\ndata\n!sub/\n!/data/"},
    "nested folder allowed again": {".gitignore": "data/", "sub/.gitignore": "!data/"},
    "escapes and malformed lines": {".gitignore": "\\#x\n!\nbad\\\na.log  \n"},
}


@pytest.mark.skipif(not shutil.which("git"), reason="git is the reference")
@pytest.mark.parametrize("ignores", IGNORES.values(), ids=IGNORES)
def test_ignores_what_git_ignores(tmp_path, ignores):
    write(tmp_path, dict.fromkeys(TREE, "") | ignores)
    without_repository = set(members(tmp_path))
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    listing = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
    assert without_repository == set(subprocess.check_output(listing, cwd=tmp_path, text=True).split())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ignore_file_saved_on_windows(tmp_path, encoding):
    write(tmp_path, {".gitignore": "key\r\n*.log\r\n".encode(encoding), "key": "", "a.log": "", "a.py": ""})
    assert set(members(tmp_path)) == {".gitignore", "a.py"}


def test_enclosing_repository_counts_unless_it_ignores_the_folder_itself(tmp_path):
    files = ["job/a.py", "job/a.pt", "job/mine", "scratch/a.py"]
    write(tmp_path, dict.fromkeys(files, "") | {".gitignore": "*.pt\nscratch/", ".git/info/exclude": "mine"})
    assert set(members(tmp_path / "job")) == {"a.py"}
    assert set(members(tmp_path / "scratch")) == {"a.py"}


def test_links_are_kept_as_links(tmp_path):
    folder = write(tmp_path / "job", {"a.py": ""})
    (folder / "inside").symlink_to(folder / "a.py")
    (folder / "mount").symlink_to("/fsx/data")
    targets = {name: member.linkname for name, member in members(folder).items() if member.issym()}
    assert targets == {"inside": "a.py", "mount": "/fsx/data"}
    (folder / "common").symlink_to("../common")
    with pytest.raises(InputError, match="outside the `code:` folder"):
        code.pack(folder)


def test_too_large_lists_the_largest_files_first(tmp_path):
    write(tmp_path, {"a.py": "x", "data/big.bin": noise(9 * 2**20), "mid.bin": noise(2048)})
    with pytest.raises(InputError, match=r"(?s)8 MiB.*9 MiB  data/big.bin.*2 KiB  mid.bin"):
        code.pack(tmp_path)


def test_parts_fit_config_maps_and_join_up(tmp_path):
    archive = code.pack(write(tmp_path, {"big.bin": noise(8_000_000)}))
    parts = code.split(archive)
    assert max(map(len, parts.values())) < 2**20
    assert b"".join(parts[name] for name in sorted(parts)) == archive


def test_nothing_to_ship_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a folder"):
        code.pack(tmp_path / "typo")
    with pytest.raises(InputError, match="no file to ship"):
        code.pack(write(tmp_path, {".gitignore": "*", "a.py": ""}))
