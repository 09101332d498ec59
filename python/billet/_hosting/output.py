"""Sends what each of several concurrent calls prints to its own caller.

The agent sees only one pipe for all calls, so `sys.stdout` and `sys.stderr` send their text with the call's id instead.
"""

import io
import os
import sys
from contextvars import ContextVar
from typing import Any

from .._native import Member
from .._outcomes import forks

_current: ContextVar[int | None] = ContextVar("billet_call", default=None)
_unfinished: set[int] = set()


class _Pipe(io.RawIOBase):
    def __init__(self, member: Member, descriptor: int) -> None:
        self._member, self._descriptor = member, descriptor

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        # A background task keeps the id of the call that started it, even after that has finished.
        if (id := _current.get()) is None or id not in _unfinished or forks:
            return os.write(self._descriptor, data)
        self._member.print(id, self._descriptor == 2, bytes(data))
        return len(data)


def separate(member: Member) -> None:
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(_Pipe(member, descriptor), "utf-8", "backslashreplace", write_through=True)  # type: ignore[type-var]
        for descriptor in (1, 2)
    )


def enter(id: int) -> None:
    """Makes what this thread or asyncio task prints from now on the output of this call."""
    _current.set(id)
    _unfinished.add(id)


def leave(id: int) -> None:
    _unfinished.discard(id)
