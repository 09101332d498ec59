"""A `concurrent.futures.Future` that makes its lock and its lists only when something uses them.

Making those costs more than all the rest of an empty call, and most futures have their result before anybody waits.
The first thread to put a `_condition` into a future's dictionary decides which kind it is. A thread that wants to wait
puts a real one there. The thread with the result puts `NO_LOCK` there, and the future is finished from that moment.
"""

import concurrent.futures
import threading
from collections.abc import Callable
from concurrent.futures._base import FINISHED, PENDING
from contextlib import nullcontext
from typing import TYPE_CHECKING, TypeVar

T = TypeVar("T")


class _NoLock(nullcontext[None]):
    def acquire(self) -> None:
        pass

    release = acquire


NO_LOCK = _NoLock()


class _Lazy:
    """An attribute that is made on first use. Unlike `cached_property`, it gives racing threads the same value."""

    def __init__(self, make: Callable[[], object]) -> None:
        self._make = make

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else vars(instance).setdefault(self._name, self._make())


class _FirstState:
    """A future's state until one is written into its dictionary."""

    def __get__(self, instance: object, owner: type | None = None) -> object:
        return FINISHED if getattr(instance, "__dict__", {}).get("_condition") is NO_LOCK else PENDING


class LightFuture(concurrent.futures.Future[T]):
    if not TYPE_CHECKING:
        _condition, _waiters, _done_callbacks = _Lazy(threading.Condition), _Lazy(list), _Lazy(list)
        _state = _FirstState()
        _result = _exception = None
        __init__ = object.__init__

    def set_result(self, result: T) -> None:
        attributes = self.__dict__
        if "_condition" not in attributes:
            attributes["_result"] = result
            if attributes.setdefault("_condition", NO_LOCK) is NO_LOCK:
                attributes["_state"] = FINISHED
                return
        super().set_result(result)
