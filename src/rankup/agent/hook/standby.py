"""A process that is started for the next attempt, does its heavy imports, and waits before its program begins.

It has the next attempt's very command line and variables, so there is nothing to patch when it wakes. Whatever goes
wrong here, it ends: it must never run its program beside the attempt that is training. `rankup.agent.standby` is the
agent's side.
"""

import marshal
import os
import sys

from . import frames

TYPE_CHECKING = False  # importing `typing` would slow every Python that a rank starts
if TYPE_CHECKING:
    from collections.abc import Iterator

    Changes = dict[str, str | None]  # variables that differ from those that the rank started with

_GPU_DEVICES = ("/dev/nvidia-uvm", "/dev/kfd")  # open once a process has started CUDA's or ROCm's driver


class Unsafe(Exception):
    """Why this program must start cold."""


def offer_launcher(site: str) -> None:
    """Show the agent that this launcher loads the hook, so that a second one would wait here."""
    frames.replace_file(os.path.join(site, "launcher"), "")
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != site]
    os.environ["PYTHONPATH"] = os.pathsep.join(others)


class ImportWatch:
    """In a rank that trains: notes which heavy modules it imports, and what variables it had changed by each."""

    def __init__(self, site: str) -> None:
        self._path = os.path.join(site, f"imports.{os.environ.get('RANK') or os.environ['NODE_RANK']}")
        self._wanted = os.environ["RANKUP_PRELOAD"].split(",")
        self._libraries = {name.partition(".")[0] for name in self._wanted}
        self._at_start, self._last_seen = dict(os.environ), _raw_variables().copy()
        self._changed: Changes = {}
        self._imported: dict[str, Changes] = {name: {} for name in list(sys.modules)}
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Python asks this about every import. It finds nothing."""
        if name.partition(".")[0] not in self._libraries:
            return
        if _raw_variables() != self._last_seen:
            self._last_seen = _raw_variables().copy()
            now = {os.fsdecode(key): os.fsdecode(value) for key, value in self._last_seen.items()}
            keys = now.keys() | self._at_start.keys()
            self._changed = {key: now.get(key) for key in keys if now.get(key) != self._at_start.get(key)}
        self._imported.setdefault(name, self._changed)

    def describe(self) -> None:
        below = tuple(f"{name}." for name in self._wanted)
        modules = {
            name: changed
            for name, changed in self._imported.copy().items()
            if name in sys.modules and (name in self._libraries or name in self._wanted or name.startswith(below))
        }
        frames.replace_file(self._path, marshal.dumps((modules, _library_files())).hex())


def _raw_variables() -> "dict[bytes, bytes]":
    """Comparing `os.environ` itself decodes every entry, and PyTorch alone makes a thousand imports."""
    return getattr(os.environ, "_data", {})


def _library_files() -> "dict[str, str]":
    """Where each top-level module came from. Asking a module in the usual way would make a lazy one load."""
    files = {}
    program = sys.modules["__main__"]  # `multiprocessing` lists it under a second name
    for name, module in sys.modules.copy().items():
        if "." not in name and module is not program and issubclass(type(module), type(sys)):
            files[name] = str(object.__getattribute__(module, "__dict__").get("__file__"))
    return files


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
        modules, files_of_rank = marshal.loads(bytes.fromhex(stream.read()))
    if not modules:
        raise Unsafe("the program imports none of the libraries that a standby would load")
    loaded_before = set(sys.modules)
    _import_without_gpu(modules)
    own = _own_modules()
    for name, file in _library_files().items():
        if name not in loaded_before and (name in own or files_of_rank.get(name, file) != file):
            raise Unsafe(f"the program has a module `{name}` of its own, and a standby has loaded another")


def _import_in_order(modules: "dict[str, Changes]") -> "Iterator[str]":
    """Yields each as it is loaded. It stops at one that the program imported after setting a variable."""
    for name, changed in modules.items():
        if name not in sys.modules:
            unset = next((key for key, value in changed.items() if os.environ.get(key) != value), None)
            if unset and "." in name:
                return
            if unset:
                advice = "which a standby has already done; set it in `env`"
                raise Unsafe(f"the program sets {unset} above its imports, {advice}")
            try:
                __import__(name)
            except ImportError:  # libraries also list modules that they make as they run
                continue
        yield name


def _import_without_gpu(modules: "dict[str, Changes]") -> None:
    """The GPUs belong to the attempt that trains."""

    def refuse() -> None:
        raise Unsafe("a library starts CUDA as it is imported")

    had_setting = "PYTORCH_NVML_BASED_CUDA_CHECK" in os.environ
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # lets `cuda.is_available()` leave the driver alone
    if modules.get("torch") == {}:
        modules = {"torch": {}, **modules}  # first, so that no other library can start CUDA through it
    native = start_cuda = None
    for name in _import_in_order(modules):
        if name == "torch":
            native = sys.modules[name]._C
            start_cuda = getattr(native, "_cuda_init", None)
            if start_cuda:
                native._cuda_init = refuse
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
