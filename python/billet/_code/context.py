"""What all tasks of a job share: the function, the code and the globals."""

import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .._native import Watch, current_directory
from . import functions, namespace, snapshot, sources
from .importer import Code
from .names import Key
from .namespace import Globals
from .pickling import Call, dumps, dumps_fully
from .snapshot import Snapshot
from .watching import watch_on


class Context(NamedTuple):
    code: Code
    directory: str
    argv: tuple[str, ...]
    globals: Globals
    function: bytes
    # Whether tasks can share one unpickled function. If not, each task unpickles its own copy.
    is_reusable: bool

    def identity(self) -> tuple[object, ...]:
        """Returns a key that is equal for interchangeable contexts."""
        versions = tuple(binding.version for binding in self.globals.bindings.values())
        return self.code[:2], self.directory, self.argv, versions, self.globals.submodules, self.function

    def size(self) -> int:
        return (
            len(self.code.archive) + len(self.function) + sum(len(it.pickled) for it in self.globals.bindings.values())
        )


def capture(function: Callable[..., Any], keys_of_arguments: frozenset[Key]) -> tuple[Context, Watch]:
    """Returns the function's context, and a watch on its globals."""
    pickled, keys = dumps_fully(function)
    with snapshot.lock:
        taken = Snapshot(keys | keys_of_arguments)
        # A function may import a module that nothing else names.
        code = sources.code_for([pickled, *(it.pickled for it in taken.globals.bindings.values())])
    context = Context(
        code, current_directory(), tuple(sys.argv), taken.globals, pickled, functions.can_be_reused(function)
    )
    return context, taken.watch


def capture_watched(function: Callable[..., Any], keys_of_arguments: frozenset[Key]) -> tuple[Context, Watch]:
    """Like `capture`, but also watches the function and `sys.argv`. Check `sources.version()` for changed modules."""
    watch = watch_on([function, sys.argv])
    watch.add_attribute(sys, "argv")
    context, of_globals = capture(function, keys_of_arguments)
    watch.include(of_globals)
    return context, watch


class ItemPickler:
    """Pickles the items of a `map`. If an item needs globals that the context lacks, its pickle includes them."""

    def __init__(self, context: Context, keys: frozenset[Key]) -> None:
        self._bindings = context.globals.bindings
        self._extras: dict[frozenset[Key], Globals | None] = {keys: None}

    def dumps(self, args: tuple[object, ...]) -> bytes:
        payload, keys = dumps((args, None))
        if not keys:
            return payload
        if keys not in self._extras:
            taken = Snapshot(keys).globals
            lacking = {key: binding for key, binding in taken.bindings.items() if self._bindings.get(key) != binding}
            self._extras[keys] = taken._replace(bindings=lacking) if lacking or taken.submodules else None
        extra = self._extras[keys]
        return pickle.dumps(Call(_load_with, (extra, payload)), pickle.HIGHEST_PROTOCOL) if extra else payload


def _load_with(extra: Globals, payload: bytes) -> object:
    namespace.use(extra._replace(bindings=namespace.wanted.bindings | extra.bindings))
    return pickle.loads(payload)
