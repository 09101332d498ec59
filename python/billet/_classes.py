"""Classes that travel by value, such as a script's.

cloudpickle gives each process one copy of such a class, and writes over it with every pickle that has it. So a result
would change the caller's class, and one job would change another's. Here a result leaves a known class alone, and a
worker puts a job's own definitions back before each of its tasks.
"""

from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ._native import LargePickle, loads

# Each class that has left or reached this process, and the number of the definition that it has, if it came here.
_numbers: WeakKeyDictionary[type, int | None] = WeakKeyDictionary()
_next_number = count()
_recorded: "list[Definition] | None" = None


class _Body(NamedTuple):
    fill: Callable[[type, object], object]
    state: object
    names: list[str]
    # What an enum's `__init__` has given its members, which cloudpickle leaves out.
    members: dict[str, dict[str, object]]


class Definition(NamedTuple):
    of: Any
    body: _Body
    number: int

    def apply(self) -> None:
        if _numbers.get(self.of) == self.number:
            return
        for name in set(_own_names(self.of)).difference(self.body.names):
            with suppress(AttributeError):
                delattr(self.of, name)
        self.body.fill(self.of, self.body.state)
        for name, attributes in self.body.members.items():
            vars(self.of[name]).update(attributes)
        _numbers[self.of] = self.number


def _own_names(owner: object) -> list[str]:
    """Without those of Python's own machinery, which begin and end with an underscore."""
    return [name for name in vars(owner) if not (name.startswith("_") and name.endswith("_"))]


def _redefine(cls: type, body: _Body) -> None:
    definition = Definition(cls, body, next(_next_number))
    definition.apply()
    if _recorded is not None:
        _recorded.append(definition)


def _define_if_new(cls: type, body: _Body) -> None:
    if cls not in _numbers:
        _redefine(cls, body)


def reduce(cls: type, reduction: tuple[Any, ...], *, is_result: bool) -> tuple[Any, ...]:
    """Takes cloudpickle's reduction of a class by value, and changes how the class is filled."""
    make, parts, state, _, _, fill = reduction
    _numbers.setdefault(cls, None)
    members: list[Enum] = list(cls) if issubclass(cls, Enum) else []
    attributes = {member.name: {name: getattr(member, name) for name in _own_names(member)} for member in members}
    body = _Body(fill, state, _own_names(cls), attributes)
    return make, parts, body, None, None, _define_if_new if is_result else _redefine


def load_with_definitions(pickled: bytes | LargePickle) -> tuple[Any, list[Definition]]:
    global _recorded
    _recorded = []
    try:
        return loads(pickled), _recorded
    finally:
        _recorded = None
