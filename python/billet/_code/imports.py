"""Sees each of the program's own modules as it is imported, since its file and its globals may change afterwards."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType

from .names import NEVER_SENT, SCRIPT_NAMES, globals_of, is_own_path

# The text that each file had when it was last imported.
texts: dict[str, bytes] = {}
# These context managers wrap the import of each own module. The first one is the outermost.
observers: list[Callable[[ModuleType], AbstractContextManager[None]]] = []


def is_own(spec: object) -> bool:
    if not isinstance(spec, ModuleSpec) or spec.name.partition(".")[0] in (*NEVER_SENT, *SCRIPT_NAMES):
        return False
    return spec.has_location and spec.origin is not None and is_own_path(spec.origin)


def own_modules() -> dict[str, ModuleType]:
    """Returns the program's own modules, under every name that they have in `sys.modules`."""
    modules = sys.modules.copy().items()
    return {name: it for name, it in modules if name not in SCRIPT_NAMES and is_own(globals_of(it).get("__spec__"))}


def record_text(path: str) -> None:
    # A module in a zip file has no file of its own.
    with suppress(OSError), open(path, "rb") as file:
        texts[os.path.abspath(path)] = file.read()


class _ObservedLoader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._loader, self._spec = spec.loader, spec

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        record_text(self._spec.origin or "")
        with ExitStack() as stack:
            for observer in observers:
                stack.enter_context(observer(module))
            self._loader.exec_module(module)  # type: ignore[union-attr]


class Finder:
    """Delegates to the later finders in `sys.meta_path`, and wraps the loader of each own module."""

    # Counts imports and reloads. Checking this count is cheaper than checking every module.
    count = 0

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        self.count += 1
        for other in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if not hasattr(other, "find_spec"):
                return None
            if spec := other.find_spec(name, path, target):
                if is_own(spec) and str(spec.origin).endswith(".py") and hasattr(spec.loader, "exec_module"):
                    spec.loader = _ObservedLoader(spec)  # type: ignore[assignment]
                return spec
        return None


finder = Finder()
sys.meta_path.insert(0, finder)
