"""What all tasks of a job share: the function, the code and the globals."""

import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .._native import Watch, current_directory
from . import functions, namespace, parts, snapshot, sources
from .importer import Code
from .names import Key
from .namespace import Globals
from .parts import Call
from .pickling import OnFuture, dumps_fully
from .snapshot import Snapshot
from .watching import watch_on


class Context(NamedTuple):
    code: Code
    directory: str
    argv: tuple[str, ...]
    globals: Globals
    function: bytes
    # The function's large buffers. They have gone into its pickle or into a value before the context travels.
    buffers: tuple[bytes, ...]
    # Whether tasks can share one unpickled function. If not, each task unpickles its own copy.
    is_reusable: bool
    # The pickled context of a function that each worker calls once, before its first task.
    initializer: bytes = b""

    def identity(self) -> tuple[object, ...]:
        """Returns a key that is equal for interchangeable contexts."""
        versions = tuple(binding.version for binding in self.globals.bindings.values())
        return self.code[:2], self.directory, self.argv, versions, self.globals.submodules, self.function, self.buffers

    def size(self) -> int:
        of_globals = sum(len(it.pickled) for it in self.globals.bindings.values())
        return len(self.code.archive) + self.function_size() + of_globals

    def function_size(self) -> int:
        return len(self.function) + sum(map(len, self.buffers))

    def function_parts(self) -> parts.Parts:
        pickled = parts.Parts()
        pickled.write(self.function)
        pickled.buffers += self.buffers
        return pickled

    def with_function(self, function: bytes) -> "Context":
        return self._replace(function=function, buffers=())


def capture(
    function: Callable[..., Any], keys_of_arguments: frozenset[Key], on_future: OnFuture = parts.refuse
) -> tuple[Context, Watch]:
    """Returns the function's context, and a watch on its globals."""
    function_parts, keys = dumps_fully(function, on_future=on_future)
    pickled, buffers = function_parts.stream(), tuple(map(bytes, function_parts.buffers))
    with snapshot.lock:
        taken = Snapshot(keys | keys_of_arguments)
        # A function may import a module that nothing else names.
        code = sources.code_for([pickled, *(it.pickled for it in taken.globals.bindings.values())])
    context = Context(
        code, current_directory(), tuple(sys.argv), taken.globals, pickled, buffers, functions.can_be_reused(function)
    )
    return context, taken.watch


def capture_watched(function: Callable[..., Any], keys_of_arguments: frozenset[Key]) -> tuple[Context, Watch]:
    """Like `capture`, but also watches the function and `sys.argv`. Check `sources.version()` for changed modules."""
    watch = watch_on([function, sys.argv])
    watch.add_attribute(sys, "argv")
    context, of_globals = capture(function, keys_of_arguments)
    watch.include(of_globals)
    return context, watch


class ItemExtras:
    """Adds to an item of a `map` the globals that it needs and that the context lacks."""

    def __init__(self, context: Context, keys: frozenset[Key]) -> None:
        self._bindings = context.globals.bindings
        self._extras: dict[frozenset[Key], Globals | None] = {keys: None}

    def add_to(self, payload: bytes, keys: frozenset[Key], has_inputs: bool) -> bytes:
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
