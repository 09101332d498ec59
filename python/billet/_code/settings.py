"""Finds what the program has changed in its own modules since they were imported, as with `config.LR = 0.5`.

Only those changes travel. Every other global keeps the value that the worker's own import gives it.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, ModuleType

from .._native import Watch
from . import imports
from .names import Absent, Key, globals_of, is_lazy_import, is_special
from .watching import attributes_of, examine, is_record, is_unchanging

# The new value, and whether that is the imported object itself with other contents.
Change = tuple[object, bool]


def _is_holder(key: Key, value: object) -> bool:
    """Whether the value's attributes are tracked separately, so that `CONFIG.lr = 0.5` leaves `CONFIG.device` alone."""
    if isinstance(value, type):
        return (value.__module__, value.__qualname__) == (key[0], ".".join(key[1:])) and not is_unchanging(value)
    kind = type(value)
    is_container = isinstance(value, dict | list | set | tuple)
    has_attributes = is_record(kind) and not is_container and not is_unchanging(kind) and kind.__dictoffset__ != 0
    return len(key) == 2 and has_attributes


def _is_followed(name: object, value: object) -> bool:
    return isinstance(name, str) and not is_special(name) and not isinstance(value, ModuleType)


class Baseline:
    """One module's globals as its import left them."""

    def __init__(self, name: str, module: ModuleType, changed_before: frozenset[Key] | None) -> None:
        self.name, self.module = name, module
        # What the program had changed when it imported this module. `None` if Billet did not see the import.
        self.changed_before = changed_before
        self.changed_early: set[Key] = set()
        self.originals: dict[Key, tuple[object, Watch]] = {}
        # The objects in each global that are more than plain data, such as an open file.
        self.opaque: dict[Key, list[object]] = {}
        self._holders: dict[Key, object] = {}
        self._follow((name,), module)
        self._latest: tuple[dict[Key, Change], Watch] | None = None

    def _follow(self, path: Key, holder: object) -> None:
        self._holders[path] = holder
        for attribute, value in list(attributes_of(holder).items()):
            key = (*path, attribute)
            if not _is_followed(attribute, value):
                continue
            if _is_holder(key, value):
                self.originals[key] = (value, Watch())
                self._follow(key, value)
            else:
                watch, opaque = examine(value)
                self.originals[key] = (value, watch)
                if opaque:
                    self.opaque[key] = opaque

    def note_early_changes(self, keys: set[Key]) -> None:
        self.changed_early |= keys
        self._latest = None

    def changes(self) -> tuple[dict[Key, Change], Watch]:
        """Returns the changes, and a watch that is current for as long as the set of changed keys stays the same."""
        if not self._latest or not self._latest[1].is_current():
            self._latest = self._compare()
        return self._latest

    def _compare(self) -> tuple[dict[Key, Change], Watch]:
        changes: dict[Key, Change] = {}
        present: dict[Key, object] = {}
        followed: dict[Key, dict[str, object]] = {}
        watch = Watch()
        for path, holder in self._holders.items():
            # A holder that has been replaced travels whole.
            if len(path) == 1 or (present.get(path) is holder and path not in self.changed_early):
                attributes = attributes_of(holder)
                watch.add_dict(attributes)
                present.update({(*path, name): it for name, it in list(attributes.items()) if _is_followed(name, it)})
                followed[path] = attributes
        for key, (original, _) in self.originals.items():
            if key[:-1] in followed and key[-1] not in followed[key[:-1]] and not is_lazy_import(original):
                changes[key] = (Absent, False)
        for key, value in present.items():
            original, contents = self.originals.get(key, (Absent, None))
            if is_lazy_import(original) or is_lazy_import(value):
                continue
            if value is not original:
                changes[key] = (value, False)
            elif key in self.changed_early or (contents is not None and not contents.is_current()):
                changes[key] = (value, True)
            elif contents is not None and not contents.is_empty():
                watch.include(contents)
        # What a watch cannot see, such as a write to one element of a large array, does not count as a change.
        watch.is_complete = True
        return changes, watch


_baselines: dict[str, Baseline] = {}
# The global that first held each object that an import made, by the object's id.
_origins: dict[int, Key] = {}
# The code that was running when Billet was imported, and how far each had got.
_early_code: list[tuple[CodeType, int]] = []
_recorded_at_start: set[str] = set()
_unexamined: list[Baseline] = []


def _running_code() -> Iterator[tuple[CodeType, int]]:
    frame = sys._getframe().f_back
    while frame:
        yield frame.f_code, frame.f_lasti
        frame = frame.f_back


def _record(name: str, module: ModuleType, changed_before: frozenset[Key] | None) -> None:
    baseline = _baselines[name] = Baseline(name, module, changed_before)
    for key, (value, _) in baseline.originals.items():
        if len(key) == 2 and origin_of(value) is None and (type(value) is object or not is_unchanging(type(value))):
            _origins[id(value)] = key
    if changed_before is None:
        _unexamined.append(baseline)


@contextmanager
def _observe(module: ModuleType) -> Iterator[None]:
    changed_before = frozenset(key for baseline in list(_baselines.values()) for key in baseline.changes()[0])
    yield
    _record(module.__name__, module, changed_before)


def _record_unobserved() -> None:
    for name, module in imports.own_modules().items():
        spec = globals_of(module)["__spec__"]
        is_known = name in _baselines and _baselines[name].module is module
        if not is_known and name == spec.name and not getattr(spec, "_initializing", False):  # type: ignore[attr-defined]
            if os.path.abspath(path := spec.origin) not in imports.texts:  # type: ignore[attr-defined]
                imports.record_text(path)
            _record(name, module, None)


def origin_of(value: object) -> Key | None:
    """Returns the own module's global that was set to this object at import, if that global still holds the object."""
    key = _origins.get(id(value))
    if key is None or key[0] not in _baselines or _baselines[key[0]].originals.get(key, (Absent,))[0] is not value:
        return None
    return key if globals_of(sys.modules.get(key[0])).get(key[1]) is value else None


def imported_parts(key: Key) -> list[object]:
    """Returns the objects other than plain data that the import put in a global. A worker's list has the same order."""
    return _baselines[key[0]].opaque.get(key, []) if key[0] in _baselines else []


def imported_part(key: Key, position: int) -> object:
    return imported_parts(key)[position]


class Settings:
    """All of the changes at one moment."""

    def __init__(self) -> None:
        self._import_count = (imports.finder.count, len(sys.modules))
        self.changes: dict[Key, Change] = {}
        self.watch = Watch()
        baselines = [it for name, it in list(_baselines.items()) if sys.modules.get(name) is it.module]
        for baseline in baselines:
            changes, watch = baseline.changes()
            self.changes.update(changes)
            self.watch.include(watch)
        early = frozenset(key for baseline in baselines for key in baseline.changed_early)
        self.changed_before = {it.name: early | (it.changed_before or set()) for it in baselines if self.changes}

    def has_seen_all_imports(self) -> bool:
        return self._import_count == (imports.finder.count, len(sys.modules))


def _examine_early_changes() -> None:
    from . import early_changes

    early = early_changes.Evidence(_early_code)
    for baseline in _unexamined:
        # A module that imports Billet itself is first seen at a submit, so any of the running code may have changed it.
        is_late = baseline.name not in _recorded_at_start
        evidence = early_changes.Evidence([(code, sys.maxsize) for code, _ in _running_code()]) if is_late else early
        values = {key: value for key, (value, _) in baseline.originals.items()}
        baseline.note_early_changes(early_changes.find(baseline.module, values, evidence))
    # `from config import LR` may have run before or after `LR` changed, so globals of that name count as changed too.
    names = {key[1] for baseline in _unexamined for key in baseline.changed_early if len(key) == 2}
    for baseline in _unexamined:
        baseline.note_early_changes({key for name in names if (key := (baseline.name, name)) in baseline.originals})


_latest: Settings | None = None


def current() -> Settings:
    global _latest
    if not _latest or not _latest.has_seen_all_imports():
        _record_unobserved()
        if _unexamined:
            _examine_early_changes()
            _unexamined.clear()
    elif _latest.watch.is_current():
        return _latest
    _latest = Settings()
    return _latest


def start() -> None:
    imports.observers.append(_observe)
    _record_unobserved()
    _recorded_at_start.update(_baselines)
    _early_code.extend(_running_code())
