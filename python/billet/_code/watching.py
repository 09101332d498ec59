"""Builds a `Watch` on all that an object's pickle is made of."""

import gc
from collections import deque
from collections.abc import Callable, Iterable
from functools import _lru_cache_wrapper, cached_property, lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, cast

from .._native import Watch
from .names import SCRIPT, Key, is_own_module, is_sent_by_value, is_special, module_of_globals, name_of

# Classes whose instances count as immutable. They are named by top-level package, so that none has to be imported.
_UNCHANGING = {
    "builtins": "int float complex str bytes range ellipsis NotImplementedType code sentinel lazy_import"
    " member_descriptor getset_descriptor method_descriptor wrapper_descriptor",
    "collections": "_tuplegetter",
    "_collections": "_tuplegetter",
    "dataclasses": "Field _MISSING_TYPE",
    "datetime": "date time timedelta tzinfo",
    "decimal": "Decimal",
    "enum": "Enum",
    "fractions": "Fraction",
    "logging": "Logger",
    "numpy": "dtype number bool bool_ ufunc",
    "pathlib": "PurePath",
    "re": "Pattern",
    "torch": "device dtype",
    "types": "GenericAlias UnionType",
    "typing": "_Final TypeVar NewType Union",
    "uuid": "UUID",
}
# Every submit reads each watched array, so of a larger one it reads only this many elements.
_ARRAY_BYTES = 1 << 20
_SAMPLED_ELEMENTS = 251
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    cached_property: ("func",),
    classmethod: ("__func__",),
    partial: ("func", "args", "keywords", "__dict__"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    _lru_cache_wrapper: ("__dict__",),
}


def _cached(test: Callable[[type], bool]) -> Callable[[type], bool]:
    return lru_cache(maxsize=1024)(test)


@_cached
def is_unchanging(kind: type) -> bool:
    return kind is object or any(
        base.__name__ in _UNCHANGING.get(base.__module__.partition(".")[0], "").split() for base in kind.__mro__
    )


@_cached
def is_record(kind: type) -> bool:
    """Whether the program is known to keep its data in the attributes of this class's instances."""
    is_namespace = kind.__name__ in ("Namespace", "SimpleNamespace") and kind.__module__ in ("argparse", "types")
    return is_namespace or hasattr(kind, "__dataclass_fields__") or is_own_module(kind.__module__)


def _has_only_attributes(kind: type) -> bool:
    """Whether instances keep all their state in attributes. Those of an `ndarray` subclass, for example, do not."""
    return all(base is object or base.__module__ in ("typing", "abc") or is_record(base) for base in kind.__mro__)


def attributes_of(holder: object) -> dict[str, object]:
    """Returns the holder's real attribute dictionary. For a class, `vars` gives only a read-only view."""
    return gc.get_referents(vars(holder))[0] if isinstance(holder, type) else vars(holder)


def is_reference(value: object, defining: Key = ()) -> bool:
    """Whether the value is pickled by name."""
    if isinstance(value, ModuleType):
        return not is_sent_by_value(value.__name__)
    if type(value) is BuiltinFunctionType:
        return value.__self__ is None or isinstance(value.__self__, ModuleType | type)
    return isinstance(value, type | FunctionType | _lru_cache_wrapper) and name_of(value, defining) is not None


def names_in(code: CodeType) -> list[str]:
    """Returns the names of the globals and attributes that the code uses, including in nested code."""
    nested = [name for constant in code.co_consts if type(constant) is CodeType for name in names_in(constant)]
    return [*code.co_names, *nested]


def _add_function(watch: Watch, function: FunctionType) -> list[object]:
    parts = [watch.add_attribute(function, name) for name in ("__code__", "__defaults__", "__kwdefaults__", "__dict__")]
    parts += [watch.add_attribute(cell, "cell_contents") for cell in function.__closure__ or ()]
    module = module_of_globals(function)
    if module != SCRIPT:
        for name in function.__globals__.keys() & names_in(function.__code__):
            watch.add_key(function.__globals__, name)
            if module is None:
                parts.append(function.__globals__[name])
    return parts


def _add_class(watch: Watch, cls: type) -> list[object]:
    attributes = attributes_of(cls)
    watch.add_dict(attributes)
    return [value for name, value in attributes.items() if not is_special(name) or type(value) is FunctionType]


def slots_of(kind: type) -> list[str]:
    return [name for base in kind.__mro__ for name, it in vars(base).items() if type(it) is MemberDescriptorType]


def _add_instance(watch: Watch, instance: object) -> list[object]:
    names = ("__dict__", *slots_of(type(instance)))
    return [type(instance), *(watch.add_attribute(instance, name) for name in names)]


class _Array:
    """Has an attribute that a watch can look at, and that changes with the array's contents."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self._first = self._summary()

    def _summary(self) -> object:
        array = self._array
        # An odd step reaches every column of the usual shapes.
        seen = array if array.nbytes <= _ARRAY_BYTES else array.flat[:: array.size // _SAMPLED_ELEMENTS | 1]
        return array.shape, array.dtype, hash(seen.tobytes())

    @property
    def is_unchanged(self) -> bool:
        return self._summary() == self._first


def _is_plain_array(value: Any) -> bool:
    is_array = (type(value).__module__, type(value).__name__) == ("numpy", "ndarray")
    return is_array and not value.dtype.hasobject


def _add_parts(watch: Watch, value: object, defining: Key) -> list[object] | None:
    """Watches the object itself, and returns the objects in it. `None` if some changes cannot be seen."""
    kind = type(value)
    if is_unchanging(kind) or is_reference(value, defining):
        return []
    if type(value) is FunctionType:
        return _add_function(watch, value)
    if isinstance(value, type):
        return _add_class(watch, value)
    if kind in _WRAPPERS:
        return [watch.add_attribute(value, name) for name in _WRAPPERS[kind]]
    if isinstance(value, _CONTAINERS) and (kind.__module__ == "collections" or is_record(kind)):
        return watch.add_items(value) + _add_instance(watch, value)
    if _has_only_attributes(kind):
        return _add_instance(watch, value)
    if _is_plain_array(value):
        watch.add_attribute(_Array(value), "is_unchanged")
        return [] if cast(Any, value).nbytes <= _ARRAY_BYTES else None
    return None


def examine(value: object, defining: Key = ()) -> tuple[Watch, list[object]]:
    """A watch on the value, and the objects in it whose changes the watch cannot see."""
    watch, opaque = Watch(), []
    unseen = watch.add([value])
    while unseen:
        part = unseen.pop()
        inner = _add_parts(watch, part, defining)
        if inner is None:
            opaque.append(part)
        else:
            unseen += watch.add(inner)
    watch.is_complete = not opaque
    return watch, opaque


def watch_on(value: object, defining: Key = ()) -> Watch:
    return examine(value, defining)[0]


def is_constant(values: Iterable[object]) -> bool:
    """Whether a task could change nothing in the values."""
    watch = Watch()
    others = watch.add(list(values))
    return watch.is_empty() and all(is_unchanging(type(other)) or is_reference(other) for other in others)
