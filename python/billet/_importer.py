"""Has a worker import the caller's own modules from the sources that came with the job."""

import os
import pickle
import sys
import zlib
from collections.abc import Mapping
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from typing import NamedTuple

# The file's path at the caller, whether it opens a package, and its text.
Source = tuple[str, bool, bytes]


class Code(NamedTuple):
    """The caller's directory, search path and sources. A worker only ever has those of one digest."""

    digest: str
    archive: bytes


installed: Code | None = None


class _Loader(SourceFileLoader):
    """Keeps the caller's path, so that tracebacks show it, and data files are found where the node has them too."""

    def __init__(self, name: str, path: str, text: bytes) -> None:
        super().__init__(name, path)
        self._text = text

    def get_data(self, path: str) -> bytes:
        return self._text if path == self.path else super().get_data(path)

    def path_stats(self, path: str) -> Mapping[str, object]:
        raise OSError("cached bytecode could be that of another version of the file")


class _Finder:
    def __init__(self, sources: dict[str, Source]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._sources:
            return None
        file, is_package, text = self._sources[name]
        locations = [os.path.dirname(file)] if is_package else None
        return spec_from_file_location(
            name, file, loader=_Loader(name, file, text), submodule_search_locations=locations
        )


def install(code: Code) -> None:
    global installed
    if installed:
        return
    directory, roots, sources = pickle.loads(zlib.decompress(code.archive))
    # On a node that does not have the caller's directory, tasks stay in the agent's.
    with suppress(OSError):
        os.chdir(directory)
        os.environ["PWD"] = directory
    sys.path += [root for root in roots if root not in sys.path]
    sys.meta_path.insert(0, _Finder(sources))
    installed = code
