"""Pickles the globals that tasks need. Each has a version, which stays the same until the program changes it.

Each global has a pickle of its own, so that a change to one leaves a worker's state in the others alone. An object that
is part of two globals belongs to the one that was pickled first, and the other's pickle refers to it there.
"""

import io
import os
import pickle
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import import_module
from itertools import count
from logging import getLogger
from types import CellType, FunctionType
from typing import Any

from .._native import Watch
from . import namespace, settings
from .functions import ANY_GLOBAL
from .names import SCRIPT, Absent, Key, is_lazy_import, is_special, script_globals
from .namespace import Binding, Globals
from .pickling import Call, Pickler, find_global
from .watching import attributes_of, is_reference, is_unchanging, watch_on

# Of a global that is more than plain data and that no task is known to need, such as a model that a module has cached.
_OPTIONAL_BYTES = 1 << 20
# A worker gets new ones, since their state means nothing in another process.
_PER_PROCESS: dict[type, Any] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
    threading.local: threading.local,
}


class _TooLarge(Exception):
    pass


class _LimitedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _OPTIONAL_BYTES:
            raise _TooLarge(f"it is more than plain data, and over {_OPTIONAL_BYTES >> 20} MiB")
        return super().write(data)


class _GlobalPickler(Pickler):
    def __init__(self, key: Key, value: object, *, is_limited: bool) -> None:
        self._file = _LimitedFile() if is_limited else io.BytesIO()
        super().__init__(self._file)
        self.defining, self._value = key, value

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _PER_PROCESS:
            return _PER_PROCESS[type(value)], ()
        reduction = super().reducer_override(value)
        if value is self._value and self.defining[0] == SCRIPT and type(reduction) is tuple and callable(value):
            return namespace.publish, (self.defining[1], reduction[0], *reduction[1]), *reduction[2:]
        return reduction

    def dumps(self) -> bytes:
        self.dump(self._value)
        return self._file.getvalue()

    def objects(self) -> dict[int, tuple[int, object]]:
        """Those that another global could share, with their numbers, by their ids."""
        return {id: entry for id, entry in self.memo.copy().items() if _may_have_state(entry[1])}


class _SharingPickler(_GlobalPickler):
    shared: dict[int, tuple[Key, int, int]]

    def persistent_id(self, value: object) -> object:
        return self.shared.get(id(value))


def _may_have_state(value: object) -> bool:
    kind = type(value)
    if kind in (dict, list, set, CellType):
        return True
    if kind is object or kind in (tuple, frozenset, pickle.PickleBuffer) or is_unchanging(kind):
        return False
    return not isinstance(value, type) and not is_reference(value)


def _has_identity(value: object) -> bool:
    """False for what is looked up by name or compared by value, so that copies are as good as the same object."""
    if type(value) in (dict, list, set, CellType, FunctionType) or type(value) in _PER_PROCESS:
        return True
    if hasattr(value, "__dict__") or type(value).__hash__ is None:
        return True
    return type(value).__hash__ is object.__hash__ and not isinstance(value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), str)


@dataclass
class _Capture:
    """A global as it was last pickled."""

    value: object
    # Less for a global that was pickled earlier.
    age: int
    watch: Watch = field(default_factory=Watch)
    # `None` if it cannot travel.
    binding: Binding | None = None
    # Its pickle without references into other globals, to compare with.
    whole: bytes = b""
    keys: frozenset[Key] = frozenset()
    owners: dict[Key, int] = field(default_factory=dict)
    objects: dict[int, tuple[int, object]] = field(default_factory=dict)


lock = threading.RLock()
_captures: dict[Key, _Capture] = {}
# The global that each object belongs to, by the object's id.
_owners: dict[int, Key] = {}
_ages = count()


def _release(key: Key) -> None:
    """Lets go of the value. The entry stays, so that a worker can be told if the global has been deleted."""
    for id in _captures[key].objects:
        if _owners.get(id) == key:
            del _owners[id]
    _captures[key] = _Capture(None, next(_ages))


def forget() -> None:
    """For when no worker is left that has any of the versions."""
    with lock:
        _captures.clear()
        _owners.clear()


class Snapshot:
    """The globals as they are now: the given ones, all that those use, and the changes to own modules."""

    def __init__(self, keys: Iterable[Key]) -> None:
        # Current for as long as a new snapshot would be the same.
        self.watch = Watch()
        self._script = script_globals()
        self._bindings: dict[Key, Binding] = {}
        self._submodules: set[str] = set()
        self._due: list[Key] = list(keys)
        self._needed: set[Key] = set()
        self._open: set[Key] = set()
        self._done: set[Key] = set()
        with lock:
            self._take()

    def _take(self) -> None:
        # A task passes on what its own caller has set, also in modules that it has not used itself.
        inherited = [key for key in namespace.wanted.bindings if key[0] != SCRIPT]
        for key in inherited:
            import_module(key[0])
        current = settings.current()
        self._changes = {key: (self._own_value(key), False) for key in inherited} | current.changes
        self.watch.include(current.watch)
        for key, capture in list(_captures.items()):
            if capture.whole and self._value(key) is not capture.value:
                _release(key)
        self._add_due()
        for key in self._changes:
            self._add(key)
        if ANY_GLOBAL in self._needed:
            self.watch.add_dict(self._script)
            for name in [name for name in self._script if not is_special(name)]:
                self._add((SCRIPT, name))
        self._add_due(are_needed=False)
        # The script's globals are loaded in the order in which the script made them, so each finds what it builds on.
        order = [key for key in self._bindings if key[0] != SCRIPT or key[1] not in self._script]
        if len(order) < len(self._bindings):
            order += [key for name in list(self._script) if (key := (SCRIPT, name)) in self._bindings]
        bindings = {key: self._bindings[key] for key in order}
        self.globals = Globals(bindings, tuple(sorted(self._submodules)), current.changed_before)

    def _add_due(self, *, are_needed: bool = True) -> None:
        while self._due:
            key = self._due.pop()
            if are_needed:
                self._needed.add(key)
            if len(key) == 1:
                self._submodules.add(key[0])
            elif key != ANY_GLOBAL and (key[0] == SCRIPT or key in self._changes):
                self._add(key)

    @staticmethod
    def _own_value(key: Key) -> object:
        holder = import_module(key[0]) if len(key) == 2 else find_global(*key[:2])
        return attributes_of(holder).get(key[-1], Absent)

    def _value(self, key: Key) -> object:
        if key[0] != SCRIPT:
            return self._changes.get(key, (Absent, False))[0]
        value: Any = self._script.get(key[1], Absent)
        if is_lazy_import(value):
            value = self._script[key[1]] = value.resolve()
        return value

    def _add(self, key: Key) -> None:
        if key in self._done or key in self._open:
            return
        value = self._value(key)
        if key[0] == SCRIPT:
            self.watch.add_key(self._script, key[1])
            # Most of these are built-in functions.
            if value is Absent and key not in _captures:
                self._done.add(key)
                return
        self._open.add(key)
        capture = self._refresh(key, value)
        self._open.remove(key)
        self._done.add(key)
        self.watch.include(capture.watch)
        if capture.binding:
            self._bindings[key] = capture.binding
            self._due += capture.keys

    def _refresh(self, key: Key, value: object) -> _Capture:
        old = _captures.get(key)
        is_needed = key in self._needed
        if old and old.whole and old.value is value and (old.binding or not is_needed):
            has_same_owners = all(self._version(owner) == version for owner, version in old.owners.items())
            if has_same_owners and old.watch.is_complete and old.watch.is_current():
                return old
        else:
            old, has_same_owners = None, False
        watch = watch_on(value, key)
        try:
            return self._capture(key, value, watch, old, has_same_owners)
        except Exception as error:
            if origin := settings.origin_of(value) if key[0] == SCRIPT else None:
                return self._store(key, self._refer_to(origin, value), old)
            if is_needed:
                raise pickle.PicklingError(
                    f"the task uses {'.'.join(key)}, which cannot be pickled: {error}"
                ) from error
            if isinstance(error, _TooLarge) and key[0] != SCRIPT:
                getLogger("billet").warning("billet: tasks keep the imported value of %s: %s", ".".join(key), error)
            watch.is_complete = True
            return self._store(key, _Capture(value, next(_ages), watch, whole=b"-"), old)

    def _version(self, key: Key) -> int | None:
        if not _captures[key].whole:
            return None
        self._add(key)
        binding = _captures[key].binding
        return binding.version if binding else None

    @staticmethod
    def _refer_to(origin: Key, value: object) -> _Capture:
        """After `from config import SETTINGS`, both names must give one object on a worker too."""
        pickled = pickle.dumps(Call(find_global, origin))
        capture = _Capture(value, next(_ages), binding=Binding(0, pickled, False, False), whole=pickled)
        capture.watch.add_key(attributes_of(import_module(origin[0])), origin[1])
        return capture

    def _capture(self, key: Key, value: object, watch: Watch, old: _Capture | None, has_same_owners: bool) -> _Capture:
        origin = settings.origin_of(value) if key[0] == SCRIPT and not is_reference(value) else None
        if origin and watch.is_complete:
            return self._store(key, self._refer_to(origin, value), old)
        is_optional = key not in self._needed and not watch.is_complete
        pickler = _GlobalPickler(key, value, is_limited=is_optional)
        whole = pickled = pickler.dumps()
        for _, name in pickler.named:
            watch.add_key(self._script, name)
        if old and has_same_owners and old.whole == whole:
            old.watch = watch
            return old
        # What it names is pickled first, so that sharing and naming lead the same way.
        for named in sorted(pickler.named):
            if key in self._needed:
                self._needed.add(named)
            self._add(named)
        age = old.age if old else next(_ages)
        keys, objects = frozenset(pickler.keys), pickler.objects()
        shared = self._shared(key, age, objects)
        if shared:
            sharing = _SharingPickler(key, value, is_limited=is_optional)
            sharing.shared = shared
            pickled, objects = sharing.dumps(), sharing.objects()
        binding = Binding(0, pickled, key[0] != SCRIPT and self._changes[key][1], is_optional)
        owners = {owner: version for owner, version, _ in shared.values()}
        return self._store(key, _Capture(value, age, watch, binding, whole, keys, owners, objects), old)

    def _shared(self, key: Key, age: int, objects: dict[int, tuple[int, object]]) -> dict[int, tuple[Key, int, int]]:
        """Those of the objects that belong to an older global, with its version and their number there."""
        common = [id for id in objects.keys() & _owners.keys() if _owners[id] != key and _has_identity(objects[id][1])]
        versions = {}
        for owner in {_owners[id] for id in common}:
            if _captures[owner].age < age and owner not in self._open:
                versions[owner] = self._version(owner)
            elif owner not in self._open and owner not in self._done:
                _release(owner)
        shared = {}
        for id in common:
            owner = _owners.get(id, key)
            if version := versions.get(owner):
                shared[id] = (owner, version, _captures[owner].objects[id][0])
        return shared

    @staticmethod
    def _store(key: Key, capture: _Capture, old: _Capture | None) -> _Capture:
        if key in _captures:
            _release(key)
        if capture.binding:
            # A task that submits keeps the versions that its worker has, so that other workers keep their state.
            earlier = old.binding if old else namespace.wanted.bindings.get(key)
            is_same = earlier and earlier.pickled == capture.binding.pickled
            version = earlier.version if earlier and is_same else 1 + int.from_bytes(os.urandom(7), "big")
            capture.binding = capture.binding._replace(version=version)
        _captures[key] = capture
        for id in capture.objects:
            _owners.setdefault(id, key)
        return capture


def _reset_lock() -> None:
    global lock
    lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)
