import io
import tarfile

import pytest

from rankup import InputError
from rankup.base.formats.archive import unpack


def tar(*members):
    """Each member is (name, bytes), or (name, type, link)."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, content, *link in members:
            info = tarfile.TarInfo(name)
            info.mode = 0o4755
            info.type, info.linkname, info.size = (content, link[0], 0) if link else (tarfile.REGTYPE, "", len(content))
            archive.addfile(info, io.BytesIO(content))
    return io.BytesIO(stream.getvalue())


def test_nothing_lands_outside_the_folder(tmp_path):
    outside, folder = tmp_path / "outside", tmp_path / "out"
    outside.mkdir()
    folder.mkdir()
    (outside / "private").write_text("mine")
    (folder / "door").symlink_to(outside)
    stream = tar(
        ("../outside/up", b"x"),
        (f"{outside}/absolute", b"x"),
        ("door/through", b"x"),
        ("link", tarfile.SYMTYPE, str(outside)),
        ("hard", tarfile.LNKTYPE, "../outside/private"),
        ("pipe", tarfile.FIFOTYPE, ""),
        (".", b"x"),
        ("link/inside", b"good"),
        ("twin", tarfile.LNKTYPE, "./link/inside"),
    )
    done = unpack(stream, folder, overwrite=True)
    assert [path.name for path in outside.iterdir()] == ["private"]
    assert (done.files, len(done.warnings)) == ({"link/inside": 4, "twin": 4}, 7)
    assert (folder / "twin").read_bytes() == b"good"
    assert (folder / "twin").stat().st_mode & 0o4100 == 0o100


def test_a_local_file_that_differs_is_kept_unless_told(tmp_path):
    (tmp_path / "same").write_text("1")
    (tmp_path / "edited").write_text("mine")
    done = unpack(tar(("same", b"1"), ("edited", b"2")), tmp_path)
    assert (done.files, done.kept, (tmp_path / "edited").read_text()) == ({"same": 1}, ["edited"], "mine")
    unpack(tar(("edited", b"2")), tmp_path, overwrite=True)
    assert (tmp_path / "edited").read_text() == "2"


def test_a_broken_stream_leaves_no_half_file(tmp_path):
    done = unpack(io.BytesIO(tar(("small", b"1"), ("big", bytes(200_000))).read(100_000)), tmp_path)
    assert (done.whole, [path.name for path in tmp_path.iterdir()]) == (False, ["small"])


def test_an_unwritable_place_is_a_clear_error(tmp_path):
    (tmp_path / "a").touch()
    with pytest.raises(InputError, match="cannot write it"):
        unpack(tar(("a/b", b"1")), tmp_path)
