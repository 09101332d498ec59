"""A worker process that hosts one member of an actor.

| Module | Job |
| --- | --- |
| `methods` | Unpacks a call, and packs what it returns |
| `blocking` | Runs plain methods, one at a time or on threads |
| `event_loop` | Runs the methods of a class that has `async def` ones |
| `output` | Tells apart what concurrent calls print |
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._code.definitions import dumps_with_definitions
from .._methods import is_async
from .._native import Member
from .._outcomes import raised, use_pickler
from . import blocking


def host(member: Member, load: "Callable[[], partial[Any]]") -> None:
    """`load` returns the class with its arguments."""
    use_pickler(dumps_with_definitions)
    try:
        construct = load()
    except BaseException as error:
        return member.fail_construction(*raised(error))
    if is_async(construct.func):
        # Importing asyncio takes longer than all the rest of an actor's start.
        from . import event_loop

        event_loop.serve(member, construct)
    else:
        blocking.serve(member, construct)
