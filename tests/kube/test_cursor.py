"""Resuming a log, against a model of the kubelet that cuts its answers anywhere."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankup.backends.kube import cursor
from rankup.backends.kube.cursor import Cursor, nanoseconds


def line(milliseconds, text, zone="Z"):
    seconds, rest = divmod(milliseconds, 1000)
    return f"2026-01-01T08:{seconds // 60:02}:{seconds % 60:02}.{rest:03}000000{zone} ".encode() + text + b"\n"


def serve(lines, since):
    start = nanoseconds(since.encode()) if since else 0
    return b"".join(item for item in lines if nanoseconds(item.split(b" ")[0]) >= start)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    steps=st.lists(st.tuples(st.sampled_from([0, 0, 1, 400, 1500]), st.sampled_from([b"", b"a", b"\r\xff b"]))),
    cuts=st.lists(st.integers(0, 600), max_size=8),
    size=st.integers(1, 200),
    zone=st.sampled_from(["Z", "+08:00"]),
)
def test_no_cut_loses_or_doubles_a_line(steps, cuts, size, zone):
    lines, now = [], 0
    for step, text in steps:
        lines.append(line(now := now + step, text, zone))
    place, got = Cursor(), b""
    for cut in [*cuts, None]:
        answer = serve(lines, place.resume())[:cut]
        got += b"".join(place.feed(answer[at : at + size]) for at in range(0, len(answer), size))
        assert not place.missed
    assert got == b"".join(lines)


@pytest.mark.parametrize("cut", [1, 2, 3])
def test_stamps_that_step_back(cut):
    lines = [line(1001, b"out"), line(1003, b"out"), line(999, b"err"), line(1004, b"out")]
    place = Cursor()
    got = place.feed(b"".join(lines[:cut]))
    got += place.feed(serve(lines, place.resume()))
    assert (got, place.missed) == (b"".join(lines), False)


def test_a_lost_place_is_noticed():
    place = Cursor()
    place.feed(line(5, b"old"))
    place.resume()
    assert place.feed(line(6, b"new")) == line(6, b"new")
    assert place.missed


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_an_endless_line_comes_in_pieces_that_can_be_resumed(monkeypatch, size):
    monkeypatch.setattr(cursor, "MAX_LINE", 31 + 100)
    whole, place = line(1, b"x" * 250), Cursor()
    got = place.feed(whole[:150])
    place.resume()
    got += b"".join(place.feed(whole[at : at + size]) for at in range(0, len(whole), size))
    assert got == line(1, b"x" * 100) * 2 + line(1, b"x" * 50)


def test_the_kubelets_error_is_not_a_line():
    place = Cursor()
    assert place.feed(b"unable to retrieve container logs") + place.flush() == b""
    assert place.complaint() == "unable to retrieve container logs"
