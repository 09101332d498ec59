"""Pickles plain values with the faster `pickle`, and everything else with an extended cloudpickle.

Module-level functions and classes are pickled by name, even the script's. A pickle therefore comes with the keys of the
globals that a worker must have before loading the pickle.
"""

import copyreg
import dataclasses
import io
import pickle
import sys
import typing
import weakref
from collections.abc import Callable, Container
from functools import _lru_cache_wrapper, cached_property
from importlib import import_module
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType
from typing import Any

import cloudpickle

from .._native import mentions_main
from . import classes, exceptions, functions, parts, settings, tensors
from .names import SCRIPT, SCRIPT_NAMES, Key, module_of_globals, name_of, script_globals
from .parts import Parts

NO_KEYS: frozenset[Key] = frozenset()
# Reduces a future that the pickler has met.
OnFuture = Callable[[Any], Any]


def find_global(module: str, name: str) -> object:
    return getattr(import_module(module), name)


def call(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    return function(*args, **kwargs)


def _reduce_code(code: CodeType) -> tuple[object, tuple[object, ...]]:
    """Keeps the code's file name for tracebacks. cloudpickle would replace the name with a placeholder."""
    parts = cloudpickle.Pickler.dispatch_table[CodeType](code)[1]
    named = [code.co_filename if type(part) is str and part == "<dynamic-code>" else part for part in parts]
    return functions.make_code, tuple(named)


def _reduce_cached_property(cached: "cached_property[object]") -> object:
    """Leaves out the lock that a `cached_property` has before Python 3.12."""
    return cached_property, (cached.func,), {"attrname": cached.attrname}


def _reduce_weak_mapping(mapping: Any) -> object:
    return type(mapping), (dict(mapping),)


def _new_sentinel(kind: Any, name: str, module: str, text: str) -> object:
    sentinel = kind(name, repr=text)
    sentinel.__module__ = module
    return sentinel


def _new_instance(kind: type) -> object:
    return object.__new__(kind)


def _reduce_instance(value: object) -> tuple[Any, ...]:
    return _new_instance, (type(value),), vars(value)


def _new_type_alias(name: str, value: object, parameters: tuple[object, ...]) -> object:
    return vars(typing)["TypeAliasType"](name, value, type_params=parameters)


# Pickle sends these types only by name. These reducers send one by value: in its own definition, or if it has no name.
_DEFINITIONS: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    _lru_cache_wrapper.__name__: functions.reduce_cached,
    "sentinel": lambda it: (_new_sentinel, (type(it), it.__name__, it.__module__, repr(it))),
    "NewType": _reduce_instance,
    "ParamSpec": lambda it: (type(it), (it.__name__,)),
    "TypeVarTuple": lambda it: (type(it), (it.__name__,)),
    "TypeAliasType": lambda it: (_new_type_alias, (it.__name__, it.__value__, it.__type_params__)),
}


# Every function's pickle names these helpers. Listing them saves checking each time that they can be pickled by name.
_HELPERS = frozenset(map(id, (functions.make, functions.fill, functions.new_cell, functions.make_code)))


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table = cloudpickle.Pickler.dispatch_table.new_child(
        {
            CodeType: _reduce_code,
            cached_property: _reduce_cached_property,
            weakref.WeakKeyDictionary: _reduce_weak_mapping,
            weakref.WeakValueDictionary: _reduce_weak_mapping,
        }
    )
    # The key of the global that is being pickled, if any.
    defining: Key = ()
    # The ids of objects that another global's pickle has.
    shared: Container[int] = ()

    def __init__(self, file: Any, *, is_result: bool = False, on_future: OnFuture = parts.refuse) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL, file.take_buffer if type(file) is Parts else None)
        self._reducers = tensors.reducers() if type(file) is Parts else {}
        self._on_future = on_future
        self._is_result = is_result
        self._cells: set[int] = set()
        self._exceptions: set[int] = set()
        # Every global and submodule that the pickle or its code uses, and those of the script that the pickle names.
        self.keys: set[Key] = set()
        self.named: set[Key] = set()
        # The modules whose functions and classes the pickle names.
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if id(value) in _HELPERS:
            return NotImplemented
        kind = type(value)
        if kind is FunctionType:
            return NotImplemented if self._goes_by_name(value) else self._reduce_function(value)
        if issubclass(kind, type):
            return self._reduce_class(value)
        if kind is CellType and id(value) in self._cells:
            return functions.new_cell, ()
        if kind is MethodType or kind is BuiltinFunctionType:
            return _reduce_method(value)
        if kind is object:
            return self._reduce_marker(value)
        if kind in self._reducers:
            return self._reducers[kind](value)
        if issubclass(kind, _future_class("concurrent.futures._base")):
            return self._on_future(value)
        if issubclass(kind, _future_class("asyncio.futures")):
            raise TypeError("a future of asyncio cannot be pickled; await it, and pass its result")
        if value is dataclasses.MISSING:
            return find_global, ("dataclasses", "MISSING")
        if issubclass(kind, BaseException) and exceptions.has_own_constructor(kind) and kind not in self.dispatch_table:
            self._exceptions.add(id(value))
            return exceptions.reduce(value, self.can_pickle)
        if kind.__name__ in _DEFINITIONS and kind.__module__ in ("builtins", "functools", "typing"):
            return NotImplemented if self._goes_by_name(value) else _DEFINITIONS[kind.__name__](value)
        if (
            kind.__module__ in SCRIPT_NAMES
            and isinstance(kind.__reduce__, FunctionType)
            and kind not in self.dispatch_table
        ):
            return self._reduce_custom(value)
        return NotImplemented

    def _note(self, key: Key) -> None:
        if key[0] == SCRIPT:
            self.keys.add(key[:2])
            self.named.add(key[:2])
        else:
            self.modules.add(key[0])

    def _goes_by_name(self, value: object) -> bool:
        key = name_of(value, self.defining)
        if key:
            self._note(key)
        return key is not None

    def _reduce_function(self, function: FunctionType) -> Any:
        if functions.is_singledispatch(function):
            return functions.reduce_singledispatch(function)
        module = module_of_globals(function)
        if module is None or not functions.needs_module(function, module):
            return self._dynamic_function_reduce(function)
        self.keys.update(functions.references(function, module))
        self._cells.update(map(id, function.__closure__ or ()))
        return functions.reduce(function, module, self.shared)

    def _reduce_class(self, cls: type) -> Any:
        if self._goes_by_name(cls):
            return NotImplemented
        is_defined_here = name_of(cls) is not None or cls.__module__ in SCRIPT_NAMES
        reduction = (
            cloudpickle.cloudpickle._dynamic_class_reduce(cls) if is_defined_here else super().reducer_override(cls)
        )
        is_by_value = type(reduction) is tuple and len(reduction) == 6
        return classes.reduce(cls, reduction, is_result=self._is_result) if is_by_value else reduction

    def _reduce_marker(self, marker: object) -> Any:
        """Pickles a module-level `object()` by name, since only its identity matters."""
        names = (name for name, value in script_globals().items() if value is marker)
        key = settings.origin_of(marker) or next(((SCRIPT, name) for name in names), None)
        if key is None or key == self.defining:
            return NotImplemented
        self._note(key)
        return find_global, key

    def _reduce_custom(self, value: object) -> Any:
        """Calls the object's own `__reduce__`. If that returns a global's name, the global must travel too."""
        reduction = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if isinstance(reduction, str):
            if (SCRIPT, reduction) == self.defining:
                return _reduce_instance(value)
            self._note((SCRIPT, *reduction.split(".")))
        return reduction

    def can_pickle(self, value: object) -> bool:
        trial = Pickler(io.BytesIO(), is_result=self._is_result)
        # The trial skips exceptions already seen, or those that refer to each other would recurse without end.
        trial._exceptions = self._exceptions
        trial.persistent_id = lambda part: 0 if id(part) in self._exceptions else None
        try:
            trial.dump(value)
        except Exception:
            return False
        return True


def _future_class(module: str) -> type | tuple[()]:
    """A worker starts faster without these modules, and there are no such futures until they are imported."""
    return getattr(sys.modules.get(module), "Future", ())


def _reduce_method(method: Any) -> Any:
    """Pickles a bound method that a module exports by name, so that `random.gauss` does not copy its generator."""
    module = type(method.__self__).__module__
    name = getattr(method, "__name__", "")
    for home in (module, module.lstrip("_")):
        found = getattr(sys.modules.get(home), name, None) if home not in ("builtins", *SCRIPT_NAMES) else None
        if type(found) is type(method) and found == method:
            return find_global, (home, name)
    return NotImplemented


def dumps_fully(
    value: object, *, is_result: bool = False, on_future: OnFuture | None = parts.wait_for
) -> tuple[Parts, frozenset[Key]]:
    """With `on_future` as `None`, futures are kept aside, to be the inputs of a task."""
    pickled = Parts()
    pickler = Pickler(pickled, is_result=is_result, on_future=on_future or pickled.take_future)
    pickler.dump(value)
    return pickled, frozenset(pickler.keys)


def dumps(value: object, *, is_result: bool = False, takes_futures: bool = False) -> tuple[Parts, frozenset[Key]]:
    """Like `dumps_fully`, but tries plain `pickle` first, which is several times faster."""
    if not cloudpickle.list_registry_pickle_by_value():
        pickled = Parts()
        pickler = pickle.Pickler(pickled, pickle.HIGHEST_PROTOCOL, buffer_callback=pickled.take_buffer)
        pickler.dispatch_table = copyreg.dispatch_table | pickled.reducers(takes_futures=takes_futures)
        try:
            pickler.dump(value)
            # A result needs no keys, since the caller has all of the script's globals.
            if is_result or not mentions_main(pickled.chunks):
                return pickled, NO_KEYS
        except (pickle.PicklingError, AttributeError, TypeError):
            pass
    return dumps_fully(value, is_result=is_result, on_future=None if takes_futures else parts.wait_for)
