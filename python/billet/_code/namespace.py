"""A worker's module-level state. It takes a global from the caller only when the caller's version of it has changed."""

import io
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from . import functions
from .names import SCRIPT, SCRIPT_NAMES, Absent, Key, holder_of
from .pickling import find_global
from .watching import attributes_of, is_record, is_unchanging, slots_of


class Binding(NamedTuple):
    """One global as the caller has it."""

    version: int
    pickled: bytes
    # Whether the caller changed the imported object's contents. The worker does too, since other globals may hold it.
    in_place: bool
    # Whether to skip this global if it cannot be loaded, because no task is known to need it.
    is_optional: bool
    # The own modules that the pickle names.
    modules: tuple[str, ...] = ()


class Globals(NamedTuple):
    # The bindings are in the order in which to load them.
    bindings: dict[Key, Binding]
    submodules: tuple[str, ...]
    # For each own module that the caller has imported, the globals of other modules that it had changed by then.
    changed_before: Mapping[str, frozenset[Key]]


# An object, and a shallow copy of its contents.
_State = tuple[object, Any]

wanted = Globals({}, (), {})
_versions: dict[Key, int] = {}
# The objects in each global, by their memo index in its pickle. Other globals' pickles refer to them by that index.
_objects: dict[Key, Callable[[], Mapping[int, object]]] = {}
_dependents: dict[Key, set[Key]] = {}
# What this worker's own import gave each global of an own module that the caller has changed.
_originals: dict[Key, _State] = {}
# `_visible` has the changes that each import in progress may see. `_saved` is restored when the outermost import ends.
_visible: list[frozenset[Key]] = []
_saved: dict[Key, _State] = {}
_importing: list[str] = []


class _Slots:
    """Gives an object's slots the methods of a `__dict__`."""

    def __init__(self, instance: object) -> None:
        self._instance = instance

    def copy(self) -> dict[str, object]:
        names = slots_of(type(self._instance))
        return {name: getattr(self._instance, name) for name in names if hasattr(self._instance, name)}

    def clear(self) -> None:
        for name in self.copy():
            object.__delattr__(self._instance, name)

    def update(self, values: Mapping[str, object]) -> None:
        for name, value in values.items():
            object.__setattr__(self._instance, name, value)


def _container(value: object) -> Any:
    """Returns the container that holds the value's contents, or `None` if they cannot be replaced in place."""
    if isinstance(value, dict | list | set):
        return value
    if isinstance(value, type | FunctionType):
        return None
    if hasattr(value, "__dict__"):
        return value.__dict__
    return _Slots(value) if is_record(type(value)) and slots_of(type(value)) else None


def _read(key: Key) -> _State:
    holder = holder_of(key)
    value = attributes_of(holder).get(key[-1], Absent) if hasattr(holder, "__dict__") else Absent
    container = _container(value)
    return value, None if container is None else container.copy()


def _write(key: Key, value: object, contents: Any = None) -> None:
    holder, name = holder_of(key), key[-1]
    if contents is not None:
        container = _container(value)
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(contents)
    if value is Absent:
        with suppress(AttributeError, KeyError, TypeError):
            delattr(holder, name) if isinstance(holder, type) else vars(holder).pop(name)
    elif isinstance(holder, type):
        setattr(holder, name, value)
    elif hasattr(holder, "__dict__"):
        vars(holder)[name] = value


def publish(name: str, make: Callable[..., object], *parts: Any) -> object:
    """Binds a function or class in the script's globals before loading its attributes, which may refer to it."""
    script = vars(sys.modules[SCRIPT])
    present = script.get(name)
    # Other globals may hold the function, and should see its new attributes.
    is_same = make is functions.make and type(present) is FunctionType and present.__code__ == parts[0] and not parts[2]
    script[name] = present if is_same else make(*parts)
    return script[name]


class _Unpickler(pickle.Unpickler):
    def __init__(self, key: Key, pickled: bytes) -> None:
        super().__init__(io.BytesIO(pickled))
        self._key = key

    def find_class(self, module: str, name: str) -> Any:
        if module in SCRIPT_NAMES:
            _take((SCRIPT, name.partition(".")[0]))
        found = super().find_class(module, name)
        return _take_and_find if found is find_global else found

    def persistent_load(self, reference: tuple[Key, int, int]) -> object:
        owner, _, number = reference
        import_module(owner[0])
        _take(owner)
        _dependents.setdefault(owner, set()).add(self._key)
        return _objects[owner]()[number]


def _take_and_find(module: str, name: str) -> object:
    if module == SCRIPT:
        _take((SCRIPT, name))
    return find_global(module, name)


def _load(key: Key, binding: Binding) -> None:
    unpickler = _Unpickler(key, binding.pickled)
    _objects[key] = unpickler.memo.copy
    value = loaded = unpickler.load()
    contents = None
    if key[0] != SCRIPT:
        original = _originals.setdefault(key, _read(key))[0]
        if (
            binding.in_place
            and type(original) is type(loaded)
            and original is not loaded
            and _container(loaded) is not None
        ):
            value, contents = original, _container(loaded).copy()
    _write(key, value, contents)
    if _visible and key[0] != SCRIPT:
        _saved[key] = _read(key)
    numbered = unpickler.memo.copy().items()
    objects = {
        number: value if it is loaded else it
        for number, it in numbered
        if type(it) is object or not is_unchanging(type(it))
    }
    _objects[key] = lambda: objects


def _take(key: Key) -> None:
    binding = wanted.bindings.get(key)
    if binding is None or _versions.get(key) == binding.version:
        return
    try:
        # Imports come first: each loads its module's changed globals, which must not find this global half loaded.
        for module in binding.modules:
            import_module(module)
        if _versions.get(key) == binding.version:
            return
        # The dependent globals must be loaded again, since they hold parts of the value being replaced.
        for dependent in _dependents.pop(key, ()):
            _versions.pop(dependent, None)
        _versions[key] = binding.version
        _load(key, binding)
    except BaseException as error:
        if not binding.is_optional or not isinstance(error, Exception):
            _versions.pop(key, None)
            raise
        _versions[key] = binding.version
        print(f"billet: {'.'.join(key)} keeps its value on this worker: {error!r}", file=sys.stderr)


def _can_take(key: Key) -> bool:
    """An own module gets its changes only once something has imported it."""
    is_imported = key[0] in sys.modules and key[0] not in _importing
    return is_imported and all(key in visible for visible in _visible)


def _catch_up() -> bool:
    has_changed = False
    while stale := [key for key, it in wanted.bindings.items() if _versions.get(key) != it.version and _can_take(key)]:
        has_changed = True
        for key in stale:
            _take(key)
    return has_changed


def use(new: Globals) -> bool:
    """Makes the worker's globals those of a job. Returns whether that changed any."""
    global wanted
    wanted = new
    for key in _originals.keys() - new.bindings.keys():
        _write(key, *_originals.pop(key))
        _versions.pop(key, None)
    for name in new.submodules:
        import_module(name)
    return _catch_up()


@contextmanager
def observe_import(module: ModuleType) -> Iterator[None]:
    """Has a module's import see the other modules as it did in the caller, and then applies the module's changes.

    So `from config import LR` gives the same value as in the caller, and a plugin that registered itself in the caller
    is not registered twice.
    """
    visible = wanted.changed_before.get(module.__name__)
    hidden: dict[Key, _State] = {}
    if visible is not None:
        if not _visible:
            _saved.update({key: _read(key) for key in _originals})
        hidden = {key: _read(key) for key in _originals if key not in visible and _can_take(key)}
        for key in hidden:
            _write(key, *_originals[key])
        _visible.append(visible)
    _importing.append(module.__name__)
    try:
        yield
    finally:
        _importing.remove(module.__name__)
        if visible is not None:
            _visible.pop()
            for key, state in (hidden if _visible else _saved).items():
                _write(key, *state)
            if not _visible:
                _saved.clear()
    for key in [key for key in wanted.bindings if key[0] != SCRIPT and _can_take(key)]:
        _take(key)
