"""Classes that travel by value, such as a script's.

cloudpickle gives each process one copy of such a class, and overwrites that copy with every pickle that contains the
class. Here, unpickling a result does not overwrite a known class, since that would change the caller's class.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from types import MemberDescriptorType
from typing import Any, NamedTuple
from weakref import WeakSet

from .names import is_own_module, is_special

# Each class that has left or reached this process.
_known: WeakSet[type] = WeakSet()
# Python adds these to a class when they are first needed, which must not look like a change.
_CACHES = ("__slotnames__", "__annotations_cache__", "__annotate_func__")
_HOOKS = ("__init_subclass__", "__new__", "__init__")


class _Body(NamedTuple):
    fill: Callable[[type, object], object]
    state: object
    names: list[str]
    # What an enum's `__init__` has given its members, which cloudpickle leaves out.
    members: dict[str, dict[str, object]]
    # The member that each of an enum's names gives. cloudpickle leaves out aliases too.
    aliases: dict[str, str]


def _own_names(owner: object) -> list[str]:
    return [name for name in vars(owner) if not is_special(name)]


def _define(cls: Any, body: _Body) -> None:
    _known.add(cls)
    for name in set(_own_names(cls)).difference(body.names):
        with suppress(AttributeError):
            delattr(cls, name)
    body.fill(cls, body.state)
    for name, attributes in body.members.items():
        vars(cls[name]).update(attributes)
    for alias, name in body.aliases.items():
        if alias not in cls._member_map_:
            type.__setattr__(cls, alias, cls[name])
            cls._member_map_[alias] = cls[name]


def _define_if_new(cls: type, body: _Body) -> None:
    if cls not in _known:
        _define(cls, body)


@contextmanager
def _without_hooks(metaclass: type, bases: tuple[object, ...]) -> Iterator[None]:
    """Disables the program's class-creation hooks, which would see a class that is still empty.

    They have already run in the caller, and their effects are in the pickle.
    """
    hooks = [(owner, _HOOKS[0]) for base in bases for owner in getattr(base, "__mro__", ())]
    hooks += [(owner, name) for owner in metaclass.__mro__ for name in _HOOKS[1:]]
    removed = {(it, name): vars(it)[name] for it, name in hooks if is_own_module(it.__module__) and name in vars(it)}
    for owner, name in removed:
        type.__delattr__(owner, name)
    try:
        yield
    finally:
        for (owner, name), hook in removed.items():
            type.__setattr__(owner, name, hook)


def _make_empty(
    make: Callable[..., type], metaclass: type, name: str, bases: tuple[object, ...], *rest: object
) -> type:
    with _without_hooks(metaclass, bases):
        return make(metaclass, name, bases, *rest)


def reduce(cls: type, reduction: tuple[Any, ...], *, is_result: bool) -> tuple[Any, ...]:
    """Takes cloudpickle's reduction of a class by value, and changes how the class is made and filled."""
    make, parts, (attributes, rest), _, _, fill = reduction
    _known.add(cls)
    # Slots work only if the class is made with them.
    slots = {name for name, value in attributes.items() if type(value) is MemberDescriptorType}
    members: list[Enum] = list(cls) if issubclass(cls, Enum) else []
    aliases = (
        {alias: it.name for alias, it in cls.__members__.items() if it in members} if issubclass(cls, Enum) else {}
    )
    left_out = {*slots, *_CACHES, *aliases}
    attributes = {name: value for name, value in attributes.items() if name not in left_out}
    if not issubclass(cls, Enum):
        metaclass, name, bases, namespace, *tracking = parts
        namespace = {**namespace, "__qualname__": cls.__qualname__}
        # `NamedTuple` sets `__slots__` itself, and rejects a class that defines it.
        if "__slots__" in vars(cls) and NamedTuple not in bases:
            namespace["__slots__"] = vars(cls)["__slots__"]
        make, parts = _make_empty, (make, metaclass, name, bases, namespace, *tracking)
    of_members = {member.name: {name: getattr(member, name) for name in _own_names(member)} for member in members}
    body = _Body(fill, (attributes, rest), _own_names(cls), of_members, aliases)
    return make, parts, body, None, None, _define_if_new if is_result else _define
