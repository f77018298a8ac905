"""Keep the import paths of earlier releases working: `rankup.kube` is the very module `rankup.backends.kube`."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

NEW_HOMES = {
    "errors": "base",
    "formats": "base",
    "catalog": "base",
    "importer": "inputs",
    "linter": "inputs",
    "madengine": "inputs",
    "workload": "inputs",
    "kube": "backends",
    "diagnose": "tools",
    "doctor": "tools",
    "fabrictest": "tools",
    "nodegroup": "tools",
    "report": "tools",
    "results": "tools",
}


class MovedModules:
    """An import finder and loader for `sys.meta_path`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        parts = name.split(".")
        if parts[0] != "rankup" or len(parts) < 2 or parts[1] not in NEW_HOMES:
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]  # importlib.abc.Loader is slow to import

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """Python hands the importer whatever `sys.modules` holds under the name after this."""
        _, *parts = module.__name__.split(".")
        sys.modules[module.__name__] = importlib.import_module(".".join(["rankup", NEW_HOMES[parts[0]], *parts]))
