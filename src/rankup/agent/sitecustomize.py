"""Imported by each rank's Python as it starts, so that the agent can have its stacks. The agent never imports it.

A thread writes the stacks, holding the GIL. `faulthandler` reads other threads' frames without it, which can crash
the rank (CPython issue 116008), so it serves only for one thread, and only when the GIL is never let go. Its signal,
SIGURG, is ignored by default and can end no process.
"""

import _thread
import atexit
import faulthandler
import gc
import os
import signal
import sys

_FOLDER = os.path.dirname(__file__)
_MOST_FRAMES = _MOST_THREADS = 100


def _describe(title: str, number: int, frame: object) -> str:
    """As `faulthandler` would, but threads are numbered from 0, so that equal stacks read the same on every rank."""
    lines = [f"{title} 0x{number:016x} (most recent call first):\n"]
    while frame is not None and len(lines) <= _MOST_FRAMES:
        code, line, frame = frame.f_code, frame.f_lineno, frame.f_back  # type: ignore[attr-defined]
        lines.append(f'  File "{code.co_filename}", line {line} in {code.co_name}\n')
    return "".join(lines)


def _stacks(main: int) -> str:
    """The main thread comes last."""
    collecting = gc.isenabled()
    gc.disable()  # a collection inside `_current_frames` can deadlock Python 3.11 (CPython issue 106883)
    try:
        frames = sys._current_frames()
    finally:
        if collecting:
            gc.enable()
    del frames[_thread.get_ident()]
    last = _describe("Current thread", 0, frames.pop(main, None))
    others = list(frames.values())[:_MOST_THREADS]
    return "\n".join([*(_describe("Thread", number, frame) for number, frame in enumerate(others, 1)), last])


def _current_request() -> str:
    try:
        return os.readlink(os.path.join(_FOLDER, "request"))
    except OSError:
        return ""


def _serve(main: int, path: str, leave: _thread.LockType, left: _thread.LockType) -> None:
    """It polls, and so holds no descriptor that the program might close or pass on to a child."""
    signal.pthread_sigmask(signal.SIG_BLOCK, range(1, 32))
    answered, pause = _current_request(), 0.2
    try:
        while not leave.acquire(timeout=pause):
            pause = min(0.2, pause * 1.5)
            request = _current_request()
            if request != answered:
                answered, pause = request, 0.005  # one request is often followed by another
                _answer(path, request, main)
    finally:
        left.release()


def _answer(path: str, request: str, main: int) -> None:
    try:
        with open(path + ".part", "w", encoding="ascii", errors="backslashreplace") as stream:
            stream.write(request + "\n" + _stacks(main))
        os.replace(path + ".part", path)
    except Exception:  # the agent falls back on the signal, and the rank's log stays its own
        pass


def _install() -> None:
    """Only a rank's first Python process serves; not its data loaders. A torchrun below it starts new ranks."""
    rank = os.environ.get("RANK") or os.environ.get("NODE_RANK")
    role, pid = "{:d}.{}".format("TORCHELASTIC_RUN_ID" in os.environ, rank), os.getpid()
    served_role, _, server = os.environ.get("RANKUP_STACKS", "").rpartition(".")
    if served_role == role and server != str(pid):
        return
    os.environ["RANKUP_STACKS"] = f"{role}.{pid}"
    dump = os.open(os.path.join(_FOLDER, f"signal.{role}.{pid}"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.register(signal.SIGURG, dump, all_threads=False)
    leave, left = _thread.allocate_lock(), _thread.allocate_lock()
    leave.acquire()
    left.acquire()
    _thread.start_new_thread(_serve, (_thread.get_ident(), os.path.join(_FOLDER, f"answer.{pid}"), leave, left))

    def end_thread() -> None:
        """A thread that wakes while Python shuts down is ended in a way that some C libraries do not survive."""
        if os.getpid() == pid:
            leave.release()
            left.acquire(timeout=1)

    atexit.register(end_thread)


def _import_the_images_own() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError:
        sys.modules["sitecustomize"] = ours


try:  # noqa: SIM105  # importing contextlib would slow every Python that a rank starts
    _install()
except (OSError, RuntimeError):
    pass
_import_the_images_own()
