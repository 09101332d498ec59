"""Pickling: plain values quickly, and the rest by cloudpickle with what it lacks."""

import dataclasses
import io
import pickle
import sys
from collections.abc import Callable
from functools import _lru_cache_wrapper, cached_property, lru_cache, reduce
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from . import _classes
from ._native import mentions_main


def dumps(value: object, is_result: bool = False) -> bytes:
    """As cloudpickle, whose set-up takes several times longer than pickling a small value that does not need it."""
    if not cloudpickle.list_registry_pickle_by_value():
        try:
            pickled = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
            if not mentions_main(pickled):
                return pickled
        except (pickle.PicklingError, AttributeError, TypeError):
            pass
    return dumps_function(value, is_result)


def _reduce_code(code: CodeType) -> tuple[object, tuple[object, ...]]:
    """cloudpickle puts a placeholder where the file's name was, which would leave tracebacks without it."""
    make, parts = cloudpickle.Pickler.dispatch_table[CodeType](code)
    return make, tuple(code.co_filename if type(part) is str and part == "<dynamic-code>" else part for part in parts)


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return lru_cache(**parameters)(function)


def _reduce_cached(cached: "_lru_cache_wrapper[object]") -> object:
    """It would go by name, which a function of `__main__` or a local one does not have on a worker."""
    if travels_by_name(cached):
        return cached.__reduce__()
    attributes = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
    return _cached, (cached.__wrapped__, cached.cache_parameters()), attributes


def _reduce_cached_property(cached: "cached_property[object]") -> object:
    """Without the lock that it has before Python 3.12."""
    return cached_property, (cached.func,), {"attrname": cached.attrname}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table = cloudpickle.Pickler.dispatch_table.new_child(
        {
            CodeType: _reduce_code,
            _lru_cache_wrapper: _reduce_cached,
            cached_property: _reduce_cached_property,
            type(dataclasses.MISSING): lambda _: (getattr, (dataclasses, "MISSING")),
        }
    )
    is_result: bool

    def reducer_override(self, value: Any) -> Any:
        reduction = super().reducer_override(value)
        is_class_by_value = type(reduction) is tuple and len(reduction) == 6 and issubclass(type(value), type)
        return _classes.reduce(value, reduction, is_result=self.is_result) if is_class_by_value else reduction


def dumps_function(function: object, is_result: bool = False) -> bytes:
    pickled = io.BytesIO()
    pickler = _Pickler(pickled, pickle.HIGHEST_PROTOCOL)
    pickler.is_result = is_result
    pickler.dump(function)
    return pickled.getvalue()


def _travels_by_value(module: str) -> bool:
    registered = cloudpickle.list_registry_pickle_by_value()
    return module == "__main__" or any(f"{module}.".startswith(f"{package}.") for package in registered)


def travels_by_name(value: object) -> bool:
    if isinstance(value, ModuleType):
        return not _travels_by_value(value.__name__) and sys.modules.get(value.__name__) is value
    home, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not isinstance(home, str) or not isinstance(name, str) or _travels_by_value(home):
        return False
    found: object = reduce(lambda outer, part: getattr(outer, part, None), name.split("."), sys.modules.get(home))
    return found is value
