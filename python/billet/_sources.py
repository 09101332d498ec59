"""Finds the caller's own modules: those that are not installed, and so may be missing or different on the nodes.

They are the ones that have been imported, and any beside them that their sources name, since a function may import those
only when it runs. A package goes whole.
"""

import hashlib
import os
import pickle
import re
import sys
import threading
import zlib
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from . import _importer
from ._importer import Code, Source

_SOURCE_BYTES = 64 << 20
# The start of a pickled function has its names. What follows in a large one is data.
_SCANNED_BYTES = 1 << 18
_WORD = re.compile(rb"[\w\x80-\xff]+")
_ASCII_WORD = re.compile(rb"\w+")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def _is_own(path: str) -> bool:
    return not path.startswith(_STANDARD_LIBRARY) and {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


def _own_paths(spec: ModuleSpec | None) -> list[str]:
    """The module's file, or the package's directories."""
    if not isinstance(spec, ModuleSpec) or spec.name.partition(".")[0] in ("billet", "__main__"):
        return []
    paths = spec.submodule_search_locations or ([spec.origin] if spec.origin and spec.has_location else [])
    return [os.path.abspath(path) for path in paths if _is_own(path) and os.path.exists(path)]


def _entries(directory: str) -> Iterator[tuple[str, str]]:
    """What could be imported from it, as names and paths."""
    for entry in os.listdir(directory) if os.access(directory, os.R_OK | os.X_OK) else ():
        name, dot, _ = entry.partition(".")
        path = os.path.join(directory, entry)
        if name.isidentifier() and (entry == f"{name}.py" or entry.endswith(".so") if dot else os.path.isdir(path)):
            yield name, path


class _Collection:
    def __init__(self) -> None:
        self.directory = os.getcwd()
        self.search_path = list(sys.path)
        self.roots = [path for path in map(os.path.abspath, sys.path) if _is_own(path) and os.path.isdir(path)]
        self.sources: dict[str, Source] = {}
        self.size = 0
        # Compiled modules cannot travel, but a change to one must still start new workers.
        self.build_times: dict[str, int] = {}
        self.imported: dict[str, ModuleSpec] = {}
        self.module_count = 0
        self.code: Code | None = None
        self._seen_modules: set[str] = set()
        self._seen_paths: set[str] = set()
        self._words: set[bytes] = set()
        # What is added once its last name is a word. A top-level module has no path here: the import system decides.
        self._offered: dict[bytes, list[tuple[str, str | None]]] = {}
        self._due: list[tuple[str, str | None]] = []
        for root in self.roots:
            for name, _ in _entries(root):
                self._offer(name, None)
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        if script and os.path.isfile(script):
            self._mention(_WORD.findall(Path(script).read_bytes()))

    def is_outdated(self) -> bool:
        has_moved = self.directory != os.getcwd() or self.search_path != sys.path
        # Reloading a module gives it a new spec.
        return has_moved or any(
            getattr(sys.modules.get(name), "__spec__", None) is not spec for name, spec in self.imported.items()
        )

    def extend(self, function: bytes) -> Code:
        if self.module_count != len(sys.modules):
            self._add_imported()
        if self._offered:
            self._mention([word for word in _ASCII_WORD.findall(function[:_SCANNED_BYTES]) if word in self._offered])
        while self._due:
            name, path = self._due.pop()
            for found in [path] if path else _own_paths(self.imported.get(name) or _find_unimported(name)):
                self._add(name, found)
        if self.code is None:
            contents = (self.directory, self.roots, sorted(self.sources.items()), sorted(self.build_times.items()))
            digest = hashlib.sha256(repr(contents).encode(errors="replace")).hexdigest()[:32]
            self.code = Code(digest, zlib.compress(pickle.dumps((self.directory, self.roots, self.sources)), 1))
        return self.code

    def _add_imported(self) -> None:
        modules = sys.modules.copy()
        self.module_count = len(modules)
        for name in modules.keys() - self._seen_modules:
            # Not getattr, which would have a lazy module import itself.
            is_module = issubclass(type(modules[name]), ModuleType)
            spec = object.__getattribute__(modules[name], "__dict__").get("__spec__") if is_module else None
            if spec and (paths := _own_paths(spec)):
                self.imported[name] = spec
                self._due += [(name, path) for path in paths if name == spec.name]
        self._seen_modules.update(modules)

    def _offer(self, name: str, path: str | None) -> None:
        word = name.rpartition(".")[2].encode()
        (self._due if word in self._words else self._offered.setdefault(word, [])).append((name, path))

    def _mention(self, words: list[bytes]) -> None:
        for word in set(words) - self._words:
            self._words.add(word)
            self._due += self._offered.pop(word, ())

    def _add(self, name: str, path: str) -> None:
        if path in self._seen_paths:
            return
        self._seen_paths.add(path)
        self.code = None
        if os.path.isdir(path):
            self._add_package(name, path)
        elif path.endswith(".py"):
            self._add_source(name, path, Path(path).read_bytes(), is_package=False)
        else:
            self.build_times[path] = os.stat(path).st_mtime_ns

    def _add_package(self, name: str, directory: str) -> None:
        opening = Path(directory, "__init__.py")
        is_regular = opening.is_file()
        self._add_source(name, str(opening), opening.read_bytes() if is_regular else b"", is_package=True)
        for child, path in _entries(directory):
            # Any directory can be a namespace package, so only what is named is taken from one.
            if is_regular and child != "__init__" and (os.path.isfile(path) or Path(path, "__init__.py").is_file()):
                self._due.append((f"{name}.{child}", path))
            elif not child.startswith("__"):
                self._offer(f"{name}.{child}", path)

    def _add_source(self, name: str, path: str, text: bytes, *, is_package: bool) -> None:
        self.size += len(text)
        if self.size > _SOURCE_BYTES:
            raise ValueError(
                f"the modules to send are over {_SOURCE_BYTES >> 20} MiB with {path}; install them instead"
            )
        # A directory without an `__init__.py` gives way to a module of its name.
        if text or name not in self.sources:
            self.sources[name] = (path, is_package, text)
        self._mention(_WORD.findall(text))


def _find_unimported(name: str) -> ModuleSpec | None:
    return None if name in sys.modules else find_spec(name)


_lock = threading.Lock()
_collection: _Collection | None = None


def code_for(function: bytes) -> Code:
    """The modules that must go with a pickled function. A task passes on those that it was given."""
    global _collection
    if _importer.installed:
        return _importer.installed
    with _lock:
        collection, _collection = _collection, None
        collection = _Collection() if collection is None or collection.is_outdated() else collection
        code = collection.extend(function)
        _collection = collection
        return code


class _ImportCounter:
    """Finds nothing, but is asked at every import and reload. That is cheaper to watch than all of the modules."""

    count = 0

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        self.count += 1


_imports = _ImportCounter()
sys.meta_path.insert(0, _imports)


def version() -> object:
    """While this stays equal, so does the answer of `code_for`."""
    return _imports.count, len(sys.modules), os.getcwd()
