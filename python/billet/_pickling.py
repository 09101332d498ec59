"""Pickling: arguments and results quickly, and functions only when they have changed."""

import io
import pickle
import sys
from collections.abc import Callable, Iterator
from functools import _lru_cache_wrapper, lru_cache, partial, reduce
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from ._native import mentions_main

_UNCHANGING = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_MISSING = object()

# Ways to look at something, each with what it gave when a function was pickled.
Fingerprint = list[tuple[Callable[[], object], object]]


def dumps(value: object) -> bytes:
    """As cloudpickle, whose set-up takes several times longer than pickling a small value that does not need it."""
    if not cloudpickle.list_registry_pickle_by_value():
        try:
            pickled = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
            if not mentions_main(pickled):
                return pickled
        except (pickle.PicklingError, AttributeError, TypeError):
            pass
    return dumps_function(value)


def _reduce_code(code: CodeType) -> tuple[object, tuple[object, ...]]:
    """cloudpickle puts a placeholder where the file's name was, which would leave tracebacks without it."""
    make, parts = cloudpickle.Pickler.dispatch_table[CodeType](code)
    return make, tuple(code.co_filename if type(part) is str and part == "<dynamic-code>" else part for part in parts)


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return lru_cache(**parameters)(function)


def _reduce_cached(cached: "_lru_cache_wrapper[object]") -> object:
    """It would go by name, which a function of `__main__` or a local one does not have on a worker."""
    if _travels_by_name(cached):
        return cached.__reduce__()
    attributes = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
    return _cached, (cached.__wrapped__, cached.cache_parameters()), attributes


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table = cloudpickle.Pickler.dispatch_table.new_child(
        {CodeType: _reduce_code, _lru_cache_wrapper: _reduce_cached}
    )


def dumps_function(function: object) -> bytes:
    pickled = io.BytesIO()
    _Pickler(pickled, pickle.HIGHEST_PROTOCOL).dump(function)
    return pickled.getvalue()


def fingerprint(function: object) -> Fingerprint | None:
    """What to look at to know that the function's pickle still holds. `None` if it has something mutable in it."""
    looks: Fingerprint = []
    unvisited, visited = [function], set()
    while unvisited:
        value = unvisited.pop()
        if id(value) in visited or type(value) in _UNCHANGING or _travels_by_name(value):
            continue
        visited.add(id(value))
        if type(value) is tuple or type(value) is frozenset:
            unvisited.extend(value)
        elif type(value) is FunctionType and not value.__dict__ and not value.__kwdefaults__:
            found = [(look, look()) for look in _looks_at(value)]
            looks += found
            unvisited += [part for _, part in found if part is not _MISSING and part is not value.__code__]
        else:
            return None
    return looks


def _looks_at(function: FunctionType) -> Iterator[Callable[[], object]]:
    yield partial(getattr, function, "__code__")
    yield partial(getattr, function, "__defaults__")
    for name in set(_names_in(function.__code__)):
        yield partial(function.__globals__.get, name, _MISSING)
    for cell in function.__closure__ or ():
        yield partial(_contents, cell)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _travels_by_value(module: str) -> bool:
    registered = cloudpickle.list_registry_pickle_by_value()
    return module == "__main__" or any(f"{module}.".startswith(f"{package}.") for package in registered)


def _travels_by_name(value: object) -> bool:
    if isinstance(value, ModuleType):
        return not _travels_by_value(value.__name__) and sys.modules.get(value.__name__) is value
    home, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not isinstance(home, str) or not isinstance(name, str) or _travels_by_value(home):
        return False
    found: object = reduce(lambda outer, part: getattr(outer, part, None), name.split("."), sys.modules.get(home))
    return found is value
