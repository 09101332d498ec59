"""Has a worker import the caller's own modules from the sources that came with its jobs."""

import os
import pickle
import sys
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple

from . import imports
from .names import SCRIPT


class Source(NamedTuple):
    path: str
    is_package: bool
    text: bytes
    # A namespace package has none.
    has_file: bool = True


class Archive(NamedTuple):
    """The caller's own modules and their data files. All paths are those on the caller's machine."""

    host: str
    search_path: list[str]
    sources: dict[str, Source]
    # Other names that modules have in `sys.modules`.
    aliases: dict[str, str]
    # Packages' data files, and zip files on the search path.
    files: dict[str, bytes]
    # The script's file, if a child of `multiprocessing` can import it without running the program again.
    script: str | None
    # Under `python -m`, the package that the script's relative imports start from.
    script_package: str | None


class Code(NamedTuple):
    # A random id for one state of the caller's sources. A worker serves only one, and later revisions only add modules.
    generation: str
    revision: int
    archive: bytes


installed: Code | None = None
# The latest revision that has come of each generation.
_revisions: dict[str, int] = {}


def _copy_of(path: str) -> str:
    return os.environ["BILLET_SCRATCH"] + path


def _write_copy(path: str, data: bytes) -> None:
    copy = Path(_copy_of(path))
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(data)


def _has_file(path: str, data: bytes) -> bool:
    with suppress(OSError):
        return Path(path).read_bytes() == data
    return False


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: Source) -> None:
        super().__init__(name, path)
        self._source = source

    def get_data(self, path: str) -> bytes:
        return self._source.text if path == self.path else super().get_data(path)

    def get_code(self, fullname: str) -> CodeType:
        """Compiles the source, since cached bytecode could be of another version. Tracebacks show the caller's path."""
        return compile(self._source.text, self._source.path, "exec", dont_inherit=True)


class _AliasLoader:
    def __init__(self, target: str) -> None:
        self._target = target

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self._target)


class _Finder:
    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}
        self.aliases: dict[str, str] = {}
        # The top-level packages that this node does not have, and reads from a copy.
        self.copied: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self.aliases:
            return ModuleSpec(name, _AliasLoader(self.aliases[name]))  # type: ignore[arg-type]
        if name not in self.sources:
            return None
        source = self.sources[name]
        file = _copy_of(source.path) if name.partition(".")[0] in self.copied else source.path
        locations = [os.path.dirname(file)] if source.is_package else None
        loader = _Loader(name, file, source)
        return spec_from_file_location(name, file, loader=loader, submodule_search_locations=locations)


_finder = _Finder()


def _files_of(package: str, archive: Archive) -> Mapping[str, bytes]:
    folder = os.path.dirname(archive.sources[package].path) + os.sep
    sources = {
        it.path: it.text for name, it in archive.sources.items() if name.partition(".")[0] == package and it.has_file
    }
    return sources | {path: data for path, data in archive.files.items() if path.startswith(folder)}


def _lacks(package: str, files: Mapping[str, bytes], archive: Archive) -> bool:
    """Whether this node lacks the package. Another machine may have a different checkout, so its files are compared."""
    if archive.host != os.uname().nodename:
        return not all(_has_file(path, data) for path, data in files.items())
    init_file = archive.sources[package]
    return not os.path.exists(init_file.path if init_file.has_file else os.path.dirname(init_file.path))


def served_modules() -> list[str]:
    return list(_finder.sources)


def install(code: Code) -> None:
    global installed
    # An actor can be called by other programs. Their modules are added to its own, and replace none.
    is_foreign = installed is not None and installed.generation != code.generation
    if _revisions.get(code.generation, 0) >= code.revision:
        return
    archive: Archive = pickle.loads(zlib.decompress(code.archive))
    search_path = list(archive.search_path)
    for package in [name for name, source in archive.sources.items() if source.is_package and "." not in name]:
        files = _files_of(package, archive)
        if package in _finder.copied or (package not in _finder.sources and _lacks(package, files, archive)):
            _finder.copied.add(package)
            for path, data in files.items():
                _write_copy(path, data)
            # This lets the processes that a task starts import the copy.
            search_path.append(_copy_of(str(Path(archive.sources[package].path).parents[1])))
    for position, path in enumerate(archive.search_path):
        if path in archive.files and not _has_file(path, archive.files[path]):
            _write_copy(path, archive.files[path])
            search_path[position] = _copy_of(path)
    sys.path += [path for path in dict.fromkeys(search_path) if path not in sys.path]
    _revisions[code.generation] = code.revision
    _finder.sources = archive.sources | _finder.sources if is_foreign else _finder.sources | archive.sources
    _finder.aliases |= archive.aliases
    if is_foreign:
        return
    if not installed:
        sys.meta_path.insert(sys.meta_path.index(imports.finder) + 1, _finder)
    if archive.script and os.path.isfile(archive.script):
        sys.modules[SCRIPT].__file__ = archive.script
    sys.modules[SCRIPT].__package__ = archive.script_package
    installed = code
