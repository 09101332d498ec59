"""Functions that travel by value, and still use their module's one set of globals."""

import dis
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import _lru_cache_wrapper, lru_cache, partial, singledispatch
from importlib import import_module
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from .names import SCRIPT, Key, module_of_globals, script_globals
from .watching import is_constant, is_reference, names_in

# Stands for all of the script's globals, for code that looks them up by computed names.
ANY_GLOBAL: Key = (SCRIPT, "*")
_BUILT_IN_LOOKUPS = frozenset({"globals", "eval", "exec"})
# Stands for all of the script's classes, which unpickling looks up by name.
ANY_CLASS: Key = (SCRIPT, "*class")
_CLASS_LOOKUPS = frozenset({"__subclasses__", "load", "loads", "read_pickle"})
_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_SINGLEDISPATCH_CODE = singledispatch(abs).__code__  # type: ignore[attr-defined]


class _Usage(NamedTuple):
    globals: frozenset[str]
    assigns_globals: bool
    assigns_cells: bool
    # The names of both globals and attributes.
    names: frozenset[str]


@lru_cache(maxsize=4096)
def _usage(code: CodeType) -> _Usage:
    used, assigns_globals, assigns_cells = set(), False, False
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation.endswith("_GLOBAL") or operation in ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            used.add(name)
        assigns_globals |= operation in ("STORE_GLOBAL", "DELETE_GLOBAL")
        assigns_cells |= operation in ("STORE_DEREF", "DELETE_DEREF") and name in code.co_freevars
    for nested in (_usage(constant) for constant in code.co_consts if type(constant) is CodeType):
        used |= nested.globals
        assigns_globals |= nested.assigns_globals
        assigns_cells |= nested.assigns_cells
    return _Usage(frozenset(used), assigns_globals, assigns_cells, frozenset(names_in(code)))


def _contents(function: FunctionType) -> Iterator[tuple[CellType, object]]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            yield cell, cell.cell_contents


def needs_module(function: FunctionType, module: str) -> bool:
    """Whether a worker must import the function's module. It need not if every global used is pickled by name."""
    usage = _usage(function.__code__)
    if module == SCRIPT or usage.assigns_globals or "globals" in usage.globals:
        return True
    used = [function.__globals__[name] for name in usage.globals & function.__globals__.keys()]
    return not all(is_reference(value) for value in used)


def references(function: FunctionType, module: str) -> Iterator[Key]:
    """Yields the globals and submodules that the function uses, such as `xml.dom` of a global `xml`."""
    usage = _usage(function.__code__)
    yield from ((module, name) for name in usage.globals)
    if module == SCRIPT and (
        _BUILT_IN_LOOKUPS & usage.globals or not {SCRIPT, "get_type_hints"}.isdisjoint(usage.names)
    ):
        yield ANY_GLOBAL
    if module == SCRIPT and _CLASS_LOOKUPS & usage.names:
        yield ANY_CLASS
    values = [function.__globals__.get(name) for name in usage.globals] + [value for _, value in _contents(function)]
    packages = [value.__name__ for value in values if type(value) is ModuleType and "__path__" in vars(value)]
    while packages:
        package = packages.pop()
        for submodule in (f"{package}.{name}" for name in usage.names):
            if submodule in sys.modules:
                packages.append(submodule)
                yield (submodule,)


def new_cell() -> CellType:
    return CellType()


def make_code(*parts: Any) -> CodeType:
    return CodeType(*parts)


def make(code: CodeType, module: str, closure: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(code, script_globals() if module == SCRIPT else vars(import_module(module)), closure=closure)


def fill(
    function: FunctionType, state: tuple[dict[str, object], dict[str, object], list[tuple[CellType, object]]]
) -> None:
    attributes, function.__dict__, contents = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for cell, value in contents:
        cell.cell_contents = value


def reduce(function: FunctionType, module: str, filled_elsewhere: Container[int]) -> tuple[Any, ...]:
    """Pickles closure cells as separate objects, so that functions that share a cell still share it on a worker."""
    attributes = {name: getattr(function, name) for name in _ATTRIBUTES}
    # From Python 3.14 on, annotations may name what is imported only for a type checker.
    with suppress(NameError):
        attributes["__annotations__"] = function.__annotations__
    contents = [(cell, value) for cell, value in _contents(function) if id(cell) not in filled_elsewhere]
    state = (attributes, vars(function).copy(), contents)
    return make, (function.__code__, module, function.__closure__), state, None, None, fill


def is_singledispatch(function: FunctionType) -> bool:
    return function.__code__ is _SINGLEDISPATCH_CODE


def _register(dispatcher: Any, registry: dict[type, Callable[..., object]]) -> None:
    for kind, implementation in registry.items():
        dispatcher.register(kind, implementation)


def reduce_singledispatch(dispatcher: Any) -> tuple[Any, ...]:
    return singledispatch, (dispatcher.__wrapped__,), dict(dispatcher.registry), None, None, _register


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return lru_cache(**parameters)(function)


def reduce_cached(cached: "_lru_cache_wrapper[object]") -> tuple[Any, ...]:
    attributes = {
        name: value for name, value in vars(cached).items() if name not in ("cache_parameters", "__annotate__")
    }
    return _cached, (cached.__wrapped__, cached.cache_parameters()), attributes


def can_be_reused(function: object) -> bool:
    """Whether calling the function cannot change its state, so that one copy can serve every task."""
    parts: list[object] = []
    while type(function) is partial or type(function) is MethodType:
        if type(function) is partial:
            parts += [*function.args, *function.keywords.values()]
            function = function.func
        elif type(function) is MethodType:
            parts.append(function.__self__)
            function = function.__func__
    if type(function) is not FunctionType or is_reference(function):
        return is_constant([function, *parts])
    usage = _usage(function.__code__)
    if usage.assigns_cells:
        return False
    if module_of_globals(function) is None:
        if usage.assigns_globals:
            return False
        parts += [function.__globals__.get(name) for name in usage.globals]
    parts += [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
    return is_constant(parts + [value for _, value in _contents(function)])
