"""Pickles the globals that tasks need. Each has a version, which stays the same until the program changes it.

Each global has a pickle of its own, so that a change to one leaves a worker's state in the others alone. An object that
is part of two globals belongs to the one that was pickled first, and the other's pickle refers to it there.
"""

import os
import pickle
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import import_module
from itertools import count
from logging import getLogger
from typing import Any

from .._native import Watch
from . import lazy_state, namespace, settings
from .functions import ANY_CLASS, ANY_GLOBAL
from .global_pickling import GlobalPickler, SharingPickler, has_identity
from .names import (
    SCRIPT,
    SCRIPT_NAMES,
    Absent,
    Key,
    holder_of,
    is_lazy_import,
    is_own_module,
    is_special,
    script_globals,
)
from .namespace import Binding, Globals
from .parts import Call
from .pickling import find_global
from .watching import attributes_of, is_reference, watch_on

# The limits on a global that is more than plain data and that no task is known to need. The smaller is for one that
# tasks can probably do without, such as a model that a module has cached.
_LIKELY_BYTES = 128 << 20
_UNLIKELY_BYTES = 1 << 20


@dataclass
class _Capture:
    """A global as it was last pickled."""

    value: object
    # A sequence number, which is lower for a global that was pickled earlier.
    age: int
    watch: Watch = field(default_factory=Watch)
    # `None` if it cannot travel.
    binding: Binding | None = None
    # The global's pickle without references into other globals. A new pickle is compared with it to detect a change.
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
    """Drops all recorded globals. Call it only when no worker is left that has any of their versions."""
    with lock:
        _captures.clear()
        _owners.clear()


class Snapshot:
    """The globals as they are now: the given ones, all that those use, and the changes to own modules."""

    def __init__(self, keys: Iterable[Key]) -> None:
        # This watch is current for as long as a new snapshot would be the same.
        self.watch = Watch()
        self._script = script_globals()
        self._bindings: dict[Key, Binding] = {}
        self._submodules: set[str] = set()
        self._due: list[Key] = list(keys)
        # The globals that the given ones are known to use.
        self.needed: set[Key] = set()
        # The script's globals that a look-up by a computed name might reach. No warning is given if one cannot be sent.
        self._guessed: set[Key] = set()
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
        self._add_due(are_needed=False)
        self._add_guessed()
        self._hold_back_lazy_state()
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
                self.needed.add(key)
            if len(key) == 1:
                self._submodules.add(key[0])
            elif key in (ANY_GLOBAL, ANY_CLASS):
                self._done.add(key)
            elif key[0] == SCRIPT or key in self._changes:
                self._add(key)

    def _add_guessed(self) -> None:
        if self._done.isdisjoint((ANY_GLOBAL, ANY_CLASS)):
            return
        if ANY_GLOBAL in self._done:
            self.watch.add_dict(self._script)
        else:
            # Only the length is watched: a new class changes it, and a loop variable that changes each submit does not.
            self.watch.add_length(self._script)
        for name, value in list(self._script.items()):
            is_own_class = isinstance(value, type) and value.__module__ in SCRIPT_NAMES
            if not is_special(name) and (ANY_GLOBAL in self._done or is_own_class):
                self._guessed.add((SCRIPT, name))
                self._add((SCRIPT, name))
        self._add_due(are_needed=False)

    def _hold_back_lazy_state(self) -> None:
        """Drops globals that were initialised with one that cannot travel, such as a model's "is loaded" flag."""
        for left_behind in self._changes.keys() - self._bindings.keys():
            for key in lazy_state.group_of(left_behind):
                self._bindings.pop(key, None)

    @staticmethod
    def _own_value(key: Key) -> object:
        return attributes_of(holder_of(key)).get(key[-1], Absent)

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
            # A name that the script has never defined is skipped. Most are built-in functions.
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
        is_needed = key in self.needed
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
            if not self._is_dispensable(key):
                getLogger("billet").warning("billet: tasks do not get your value of %s: %s", ".".join(key), error)
            watch.is_complete = True
            return self._store(key, _Capture(value, next(_ages), watch, whole=b"-"), old)

    def _is_dispensable(self, key: Key) -> bool:
        return key in self._guessed if key[0] == SCRIPT else bool(lazy_state.group_of(key))

    def _version(self, key: Key) -> int | None:
        if not _captures[key].whole:
            return None
        self._add(key)
        binding = _captures[key].binding
        return binding.version if binding else None

    @staticmethod
    def _refer_to(origin: Key, value: object) -> _Capture:
        """Pickles a reference to `origin`, so that after `from config import SETTINGS` both names give one object."""
        pickled = pickle.dumps(Call(find_global, origin))
        capture = _Capture(value, next(_ages), binding=Binding(0, pickled, False, False), whole=pickled)
        capture.watch.add_key(attributes_of(import_module(origin[0])), origin[1])
        return capture

    def _capture(self, key: Key, value: object, watch: Watch, old: _Capture | None, has_same_owners: bool) -> _Capture:
        origin = settings.origin_of(value) if key[0] == SCRIPT and not is_reference(value) else None
        if origin and watch.is_complete:
            return self._store(key, self._refer_to(origin, value), old)
        is_optional = key not in self.needed and not watch.is_complete
        limit = None
        if is_optional:
            limit = _UNLIKELY_BYTES if self._is_dispensable(key) else _LIKELY_BYTES
        pickler = GlobalPickler(key, value, limit)
        whole = pickled = pickler.dumps()
        for _, name in pickler.named:
            watch.add_key(self._script, name)
        if old and has_same_owners and old.whole == whole:
            old.watch = watch
            return old
        # The globals that this one names are pickled first, so that it refers to their objects and not the reverse.
        for named in sorted(pickler.named):
            if key in self.needed:
                self.needed.add(named)
            self._add(named)
        age = old.age if old else next(_ages)
        keys, objects = frozenset(pickler.keys), pickler.objects()
        shared = self._shared(key, age, objects)
        if shared:
            sharing = SharingPickler(key, value, limit)
            sharing.shared = shared
            pickled, objects = sharing.dumps(), sharing.objects()
        modules = tuple(filter(is_own_module, sorted(pickler.modules)))
        binding = Binding(0, pickled, key[0] != SCRIPT and self._changes[key][1], is_optional, modules)
        owners = {owner: version for owner, version, _ in shared.values()}
        return self._store(key, _Capture(value, age, watch, binding, whole, keys, owners, objects), old)

    def _shared(self, key: Key, age: int, objects: dict[int, tuple[int, object]]) -> dict[int, tuple[Key, int, int]]:
        """Maps the id of each object that belongs to an older global to that global's key, version and memo index."""
        common = [id for id in objects.keys() & _owners.keys() if _owners[id] != key and has_identity(objects[id][1])]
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
