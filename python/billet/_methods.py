"""What callers and workers both need to know of an actor's class."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

# The method that `billet.apply` calls. No class can define one with this name.
APPLY = "<apply>"


def methods_of(cls: Any) -> dict[str, Callable[..., Any]]:
    """The methods that can be called from outside: all but the special ones, and `__call__`."""
    found = {name: inspect.getattr_static(cls, name, None) for name in dir(cls)}
    return {
        name: getattr(cls, name)
        for name, it in found.items()
        if (name == "__call__" or not (name.startswith("__") and name.endswith("__")))
        and (inspect.isroutine(it) or callable(it))
        and not isinstance(it, type | cached_property)
    }


def is_async(cls: Any) -> bool:
    # A decorator may hide that its function is a coroutine.
    functions = [it for method in methods_of(cls).values() for it in (method, inspect.unwrap(method))]
    return any(inspect.iscoroutinefunction(it) or inspect.isasyncgenfunction(it) for it in functions)
