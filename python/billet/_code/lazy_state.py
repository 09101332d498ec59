"""Recognises globals that a module fills in on first use, as with `if _model is None: _model = load()`.

A worker can make those for itself, so they need not travel.
"""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType

from .names import Key, holder_of


@lru_cache(maxsize=1024)
def _initialised_by(code: CodeType) -> frozenset[str]:
    """Returns the names that the function assigns, if it reads one of them before assigning it, and otherwise none."""
    read, assigned, is_guarded = set[str](), set[str](), False
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_ATTR"):
            read.add(instruction.argval)
        elif instruction.opname in ("STORE_GLOBAL", "STORE_ATTR"):
            is_guarded |= instruction.argval in read - assigned
            assigned.add(instruction.argval)
    return frozenset(assigned if is_guarded else ())


@lru_cache(maxsize=1024)
def _stores_items(code: CodeType) -> bool:
    return "setdefault" in code.co_names or any(it.opname == "STORE_SUBSCR" for it in dis.get_instructions(code))


def _code_of(holder: object) -> Iterator[CodeType]:
    """Yields the code of a module's functions and its classes' methods, or of the methods of a class or an object."""
    if isinstance(holder, ModuleType):
        owners = [holder, *(it for it in vars(holder).values() if isinstance(it, type))]
    else:
        owners = list((holder if isinstance(holder, type) else type(holder)).__mro__)
    for value in [value for owner in owners for value in vars(owner).values()]:
        function = value.fget if type(value) is property else value.__func__ if type(value) is classmethod else value
        if type(function) is FunctionType and function.__name__ != "__init__":
            yield function.__code__


def group_of(key: Key) -> set[Key]:
    """The global and those that are initialised with it, such as a flag `_is_loaded`. Empty if it is not lazy."""
    names: set[str] = set()
    for code in _code_of(holder_of(key)):
        if key[-1] in _initialised_by(code):
            names |= _initialised_by(code)
        elif key[-1] in code.co_names and _stores_items(code):
            names.add(key[-1])
    return {(*key[:-1], name) for name in names}
