"""A process that is started for the next attempt, does its heavy imports, and waits before its program begins.

It has the next attempt's very command line and variables, so there is nothing to patch when it wakes. Whatever goes
wrong here, it ends: it must never run its program beside the attempt that is training. `rankup.agent.standby` is the
agent's side.
"""

import marshal
import os
import sys

from . import frames

_GPU_DEVICES = ("/dev/nvidia-uvm", "/dev/kfd")  # open once a process has started CUDA's or ROCm's driver


class Unsafe(Exception):
    """Why this program must start cold."""


def offer_launcher(site: str) -> None:
    """Show the agent that this launcher loads the hook, so that a second one would wait here."""
    frames.replace_file(os.path.join(site, "launcher"), "")
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != site]
    os.environ["PYTHONPATH"] = os.pathsep.join(others)


class ImportWatch:
    """In a rank that trains: notes which heavy libraries it imports, and what variables it had changed by then."""

    def __init__(self, site: str) -> None:
        self._path = os.path.join(site, f"imports.{os.environ.get('RANK') or os.environ['NODE_RANK']}")
        self._wanted = os.environ["RANKUP_PRELOAD"].split(",")
        self._unseen = {name.partition(".")[0] for name in self._wanted} - sys.modules.keys()
        self._at_start = dict(os.environ)
        self._changed: dict[str, str | None] = _inherited.copy()
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Python asks this about every import. It finds nothing."""
        if name in self._unseen:
            self._unseen.remove(name)
            now = dict(os.environ)
            names = now.keys() | self._at_start.keys()
            self._changed.update({name: now.get(name) for name in names if now.get(name) != self._at_start.get(name)})

    def describe(self) -> None:
        below = tuple(f"{name}." for name in self._wanted)
        modules = [name for name in list(sys.modules) if name in self._wanted or name.startswith(below)]
        frames.replace_file(self._path, marshal.dumps((modules, self._changed)).hex())


_inherited: "dict[str, str | None]" = {}  # what the rank before this one had changed before its imports


def stand_by(site: str, is_launcher: bool) -> None:
    """Returns only when this process's attempt has begun."""
    try:
        import fcntl

        attempt = os.environ["RANKUP_ATTEMPT"]
        if is_launcher:
            __import__("torch.distributed.run")
        else:
            _preload(site)
        frames.replace_file(os.path.join(site, f"parked.{os.getpid()}"), "")
        with open(os.path.join(site, f"gate.{attempt}")) as gate:
            fcntl.flock(gate, fcntl.LOCK_SH)  # the agent holds it
            if gate.read() == "go":
                return
    except BaseException as error:
        why = str(error) if isinstance(error, Unsafe) else f"its imports raised {type(error).__name__}"
        try:
            frames.replace_file(os.path.join(site, "unsafe"), why)
        finally:
            os._exit(1)
    os._exit(1)


def _preload(site: str) -> None:
    with open(os.path.join(site, f"imports.{os.environ.get('RANK') or os.environ['NODE_RANK']}")) as stream:
        modules, changed = marshal.loads(bytes.fromhex(stream.read()))
    if not modules:
        raise Unsafe("the program imports none of the libraries that a standby would load")
    loaded_before = set(sys.modules)
    _import_without_gpu(modules)
    _inherited.update(changed)
    for name, value in changed.items():
        if os.environ.get(name) != value:
            raise Unsafe(
                f"the program sets {name} above its imports, which a standby has already done; set it in `env`"
            )
    own = _own_modules()
    if shadowed := next((name for name in sys.modules.keys() - loaded_before if name in own), None):
        raise Unsafe(f"the program has a module `{shadowed}` of its own, and a standby has loaded another")


def _import_without_gpu(modules: "list[str]") -> None:
    """The GPUs belong to the attempt that trains."""

    def refuse() -> None:
        raise Unsafe("a library starts CUDA as it is imported")

    had_setting = "PYTORCH_NVML_BASED_CUDA_CHECK" in os.environ
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # lets `cuda.is_available()` leave the driver alone
    native = __import__("torch")._C if "torch" in modules else None
    start_cuda = getattr(native, "_cuda_init", None)
    if native and start_cuda:
        native._cuda_init = refuse
    for name in modules:
        try:  # noqa: SIM105
            __import__(name)
        except ImportError:  # libraries also list modules that they make as they run
            pass
    if native and start_cuda:
        native._cuda_init = start_cuda
    if not had_setting:
        del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
    if any(os.path.realpath(f"/proc/self/fd/{name}") in _GPU_DEVICES for name in os.listdir("/proc/self/fd")):
        raise Unsafe("a library starts the GPU's driver as it is imported")


def _own_modules() -> "set[str]":
    """Those in the folder that Python is about to put first on its path."""
    is_script = sys.argv[0] not in ("-m", "-c", "")
    folder = os.path.dirname(os.path.realpath(sys.argv[0])) if is_script else os.getcwd()
    names = os.listdir(folder)
    packages = {name for name in names if os.path.exists(os.path.join(folder, name, "__init__.py"))}
    return packages | {name[: -len(".py")] for name in names if name.endswith(".py")}
