"""Pickles one global, and lists the objects in it. Another global that holds one of them refers to it, with no copy."""

import io
import pickle
import threading
from types import CellType, FunctionType
from typing import Any

from . import namespace, settings
from .names import SCRIPT, Key
from .pickling import Pickler
from .watching import is_reference, is_unchanging

# A worker gets new instances of these types, since their state means nothing in another process.
_PER_PROCESS: dict[type, Any] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
    threading.local: threading.local,
}


class _LimitedFile(io.BytesIO):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._limit:
            raise pickle.PicklingError(f"it is more than plain data, and over {self._limit >> 20} MiB")
        return super().write(data)


class GlobalPickler(Pickler):
    def __init__(self, key: Key, value: object, limit: int | None) -> None:
        self._file = _LimitedFile(limit) if limit else io.BytesIO()
        super().__init__(self._file)
        self.defining, self._value = key, value
        self._imported = {id(part): position for position, part in enumerate(settings.imported_parts(key))}

    def reducer_override(self, value: Any) -> Any:
        # An open file among a module's settings must not keep the others from travelling.
        if id(value) in self._imported and (type(value) in _PER_PROCESS or not self.can_pickle(value)):
            return settings.imported_part, (self.defining, self._imported[id(value)])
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
        """Maps the id of each pickled object that another global could share to its memo index and the object."""
        return {id: entry for id, entry in self.memo.copy().items() if _may_have_state(entry[1])}


class SharingPickler(GlobalPickler):
    """Pickles an object that belongs to another global as a reference: that global's key, version and memo index."""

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


def has_identity(value: object) -> bool:
    """Whether a copy could not replace the object. A copy can if the object is found by name or compared by value."""
    if type(value) in (dict, list, set, CellType, FunctionType) or type(value) in _PER_PROCESS:
        return True
    if hasattr(value, "__dict__") or type(value).__hash__ is None:
        return True
    return type(value).__hash__ is object.__hash__ and not isinstance(value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), str)
