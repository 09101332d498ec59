"""Tells whether a function has changed since it was pickled, for less than pickling it again would cost."""

from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType

from ._pickling import travels_by_name

_UNCHANGING = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_MISSING = object()

# Ways to look at something, each with what it gave when a function was pickled.
Fingerprint = list[tuple[Callable[[], object], object]]


def fingerprint(function: object) -> Fingerprint | None:
    """What to look at to know that the function's pickle still holds. `None` if it has something mutable in it."""
    looks: Fingerprint = []
    unvisited, visited = [function], set()
    while unvisited:
        value = unvisited.pop()
        if id(value) in visited or type(value) in _UNCHANGING or travels_by_name(value):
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
