"""Packs the caller's own modules: those that are not installed, and so may be missing or different on the nodes.

They are the ones that have been imported, and any beside them that their sources name, since a function may import
those only when it runs. A package goes whole, with its small data files.
"""

import os
import pickle
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from .._native import current_directory
from . import importer, imports
from .importer import Archive, Code, Source
from .names import NEVER_SENT, SCRIPT_NAMES, globals_of, is_own_path, script_globals

_SOURCE_BYTES = 64 << 20
# Data files travel with every job, so these limit each file's size, the total size, and the files per package.
_DATA_FILE_BYTES = 1 << 20
_DATA_BYTES = 8 << 20
_DATA_FILES = 1000
# Only the start of a pickle is scanned for module names. The rest of a large pickle is data.
_SCANNED_BYTES = 1 << 18
_WORD = re.compile(rb"[\w\x80-\xff]+")
_ASCII_WORD = re.compile(rb"\w+")
_MAIN_GUARD = re.compile(rb"__name__\s*==\s*.__main__")


class _Replaced(Exception):
    """A module that workers may have imported has been reloaded or replaced."""


def _own_paths(spec: object) -> list[str]:
    """The module's file, or the package's directories."""
    if not isinstance(spec, ModuleSpec) or spec.name.partition(".")[0] in (*NEVER_SENT, *SCRIPT_NAMES):
        return []
    paths = spec.submodule_search_locations or ([spec.origin] if spec.origin and spec.has_location else [])
    # Some packages list their directories as `Path` objects.
    paths = [os.path.abspath(path) for path in map(os.fspath, paths) if is_own_path(path)]
    return [path for path in paths if path in imports.texts or os.path.exists(path)]


def _text(path: str) -> bytes:
    return imports.texts[path] if path in imports.texts else Path(path).read_bytes()


def _is_zip(path: str) -> bool:
    # Every worker imports this module, and few programs have a zip file on their path.
    from zipfile import is_zipfile

    return is_zipfile(path)


def _entries(directory: str) -> Iterator[tuple[str, str]]:
    """Yields the name and path of everything that could be imported from the directory."""
    for entry in os.listdir(directory) if os.access(directory, os.R_OK | os.X_OK) else ():
        name, dot, _ = entry.partition(".")
        path = os.path.join(directory, entry)
        if name.isidentifier() and (entry == f"{name}.py" or entry.endswith(".so") if dot else os.path.isdir(path)):
            yield name, path


def _data_files(package: str) -> Iterator[str]:
    """Yields the package's data files, except hidden ones, which can hold secrets."""
    for directory, folders, files in os.walk(package):
        others = [name for name in folders if not Path(directory, name, "__init__.py").exists()]
        folders[:] = sorted(name for name in others if not name.startswith(".") and name != "__pycache__")
        names = (name for name in sorted(files) if not name.startswith(".") and not name.endswith((".pyc", ".so")))
        yield from (os.path.join(directory, name) for name in names if directory != package or not name.endswith(".py"))


class _Collection:
    def __init__(self) -> None:
        self._generation, self._revision = os.urandom(16).hex(), 0
        package = script_globals().get("__package__")
        self._archive = Archive(
            os.uname().nodename, [], {}, {}, {}, None, package if isinstance(package, str) else None
        )
        self._code: Code | None = None
        self._source_bytes = self._data_bytes = 0
        self._imported: dict[str, object] = {}
        self._seen: object = None
        self._seen_paths: set[tuple[str, str]] = set()
        self._words: set[bytes] = set()
        # Modules to add once a source or a pickle mentions the last part of their name, which is the key.
        # A top-level module has no path here, since the import system finds it.
        self._offered: dict[bytes, list[tuple[str, str | None]]] = {}
        self._due: list[tuple[str, str | None]] = []
        script = script_globals().get("__file__")
        if isinstance(script, str) and os.path.isfile(script):
            text = Path(script).read_bytes()
            self._mention(_WORD.findall(text))
            if _MAIN_GUARD.search(text):
                self._archive = self._archive._replace(script=os.path.abspath(script))

    def extend(self, pickles: list[bytes]) -> Code:
        if self._seen != (seen := version()):
            self._add_search_path()
            self._add_imported()
            self._seen = seen
        for pickled in pickles if self._offered else ():
            self._mention([word for word in _ASCII_WORD.findall(pickled[:_SCANNED_BYTES]) if word in self._offered])
        while self._due:
            name, path = self._due.pop()
            for found in [path] if path else _own_paths(None if name in sys.modules else find_spec(name)):
                self._add(name, found)
        if self._code is None:
            self._revision += 1
            self._code = Code(self._generation, self._revision, zlib.compress(pickle.dumps(self._archive), 1))
        return self._code

    def names(self) -> list[str]:
        return list(self._archive.sources)

    def _add_search_path(self) -> None:
        for root in (os.path.abspath(path) for path in sys.path if isinstance(path, str)):
            if root in self._archive.search_path or not is_own_path(root + os.sep):
                continue
            if os.path.isdir(root):
                for name, _ in _entries(root):
                    self._offer(name, None)
            elif os.path.isfile(root) and _is_zip(root):
                self._archive.files[root] = self._count(root, Path(root).read_bytes())
            else:
                continue
            self._archive.search_path.append(root)
            self._code = None

    def _add_imported(self) -> None:
        for name, module in sys.modules.copy().items():
            spec = globals_of(module).get("__spec__")
            if name in self._imported:
                # Reloading a module gives it a new spec.
                if self._imported[name] is not spec and name in self._archive.sources:
                    raise _Replaced
                continue
            self._imported[name] = spec
            if name in SCRIPT_NAMES or not isinstance(spec, ModuleSpec) or not (paths := _own_paths(spec)):
                continue
            if name != spec.name and sys.modules.get(spec.name) is module:
                self._archive.aliases[name] = spec.name
                self._code = None
                continue
            sent, origin = self._archive.sources.get(name), os.path.abspath(spec.origin or "")
            if sent and origin in imports.texts and (sent.path, sent.text) != (origin, imports.texts[origin]):
                raise _Replaced
            self._due += [(name, path) for path in paths]

    def _offer(self, name: str, path: str | None) -> None:
        word = name.rpartition(".")[2].encode()
        (self._due if word in self._words else self._offered.setdefault(word, [])).append((name, path))

    def _mention(self, words: list[bytes]) -> None:
        for word in set(words) - self._words:
            self._words.add(word)
            self._due += self._offered.pop(word, ())

    def _add(self, name: str, path: str) -> None:
        if (name, path) in self._seen_paths:
            return
        self._seen_paths.add((name, path))
        if os.path.isdir(path):
            self._add_package(name, path)
        elif path.endswith(".py"):
            self._add_source(name, Source(path, False, _text(path)))

    def _add_package(self, name: str, directory: str) -> None:
        init_file = os.path.join(directory, "__init__.py")
        is_regular = os.path.isfile(init_file)
        self._add_source(name, Source(init_file, True, _text(init_file) if is_regular else b"", is_regular))
        for child, path in _entries(directory):
            # Any directory can be a namespace package, so only what is named is taken from one.
            if is_regular and child != "__init__" and (os.path.isfile(path) or Path(path, "__init__.py").is_file()):
                self._due.append((f"{name}.{child}", path))
            elif not child.startswith("__"):
                self._offer(f"{name}.{child}", path)
        for path in islice(_data_files(directory), _DATA_FILES if is_regular else 0):
            with suppress(OSError):
                size = os.path.getsize(path)
                if os.path.isfile(path) and size <= min(_DATA_FILE_BYTES, _DATA_BYTES - self._data_bytes):
                    self._archive.files[path] = Path(path).read_bytes()
                    self._data_bytes += size

    def _add_source(self, name: str, source: Source) -> None:
        self._mention(_WORD.findall(self._count(source.path, source.text)))
        # A module takes precedence over a directory of the same name that has no `__init__.py`.
        if source.has_file or name not in self._archive.sources:
            self._archive.sources[name] = source
            self._code = None

    def _count(self, path: str, data: bytes) -> bytes:
        self._source_bytes += len(data)
        if self._source_bytes > _SOURCE_BYTES:
            raise ValueError(
                f"the modules to send are over {_SOURCE_BYTES >> 20} MiB with {path}; install them instead"
            )
        return data


_collection: _Collection | None = None


def code_for(pickles: list[bytes]) -> Code:
    """The modules that must go with pickled functions. A task passes on those that it was given."""
    global _collection
    if importer.installed:
        return importer.installed
    # A collection that has failed half-way is not used again.
    collection, _collection = _collection or _Collection(), None
    try:
        code = collection.extend(pickles)
    except _Replaced:
        collection = _Collection()
        code = collection.extend(pickles)
    _collection = collection
    return code


def top_level_names() -> list[str]:
    """The top-level modules and packages that `code_for` has packed."""
    names = importer.served_modules() if importer.installed or not _collection else _collection.names()
    return [name for name in names if "." not in name]


def version() -> object:
    """Returns a value that stays equal while `code_for` would give the same result for the same pickles."""
    return imports.finder.count, len(sys.modules), tuple(sys.path), current_directory()
