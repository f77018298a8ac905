"""Reading the other threads' frames from the hook's thread, and leaving the agent a file about them."""

import _thread
import gc
import os
import sys

_MOST_FRAMES = _MOST_THREADS = 100


def _current() -> "dict[int, object]":
    collecting = gc.isenabled()
    gc.disable()  # a collection inside `_current_frames` can deadlock Python 3.11 (CPython issue 106883)
    try:
        return dict(sys._current_frames())
    finally:
        if collecting:
            gc.enable()


def _calls(frame: object) -> "list[tuple[str, int, str]]":
    """File, line and function, innermost first."""
    calls: list[tuple[str, int, str]] = []
    while frame is not None and len(calls) < _MOST_FRAMES:
        code, line, frame = frame.f_code, frame.f_lineno, frame.f_back  # type: ignore[attr-defined]
        calls.append((code.co_filename, line, code.co_name))
    return calls


def calls_of(thread: int) -> "list[tuple[str, int, str]]":
    return _calls(_current().get(thread))


def _describe(title: str, number: int, frame: object) -> str:
    """As `faulthandler` would, but threads are numbered from 0, so that equal stacks read the same on every rank."""
    lines = [f'  File "{file}", line {line} in {function}\n' for file, line, function in _calls(frame)]
    return f"{title} 0x{number:016x} (most recent call first):\n" + "".join(lines)


def dump(main: int) -> str:
    """Every thread but the calling one. The main thread comes last."""
    frames = _current()
    del frames[_thread.get_ident()]
    last = _describe("Current thread", 0, frames.pop(main, None))
    others = list(frames.values())[:_MOST_THREADS]
    return "\n".join([*(_describe("Thread", number, frame) for number, frame in enumerate(others, 1)), last])


def replace_file(path: str, text: str) -> None:
    """The agent never sees half of it."""
    part = f"{path}.{os.getpid()}.part"
    descriptor = os.open(part, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    with open(descriptor, "w", encoding="ascii", errors="backslashreplace") as stream:
        stream.write(text)
    os.replace(part, path)
