"""Pickles exceptions whose constructors do not accept the exception's `args`.

Pickle calls the class with `args`, which fails for `HTTPError`, and repeats a message that the constructor formats.
"""

from collections.abc import Callable
from types import FunctionType, MemberDescriptorType
from typing import Any

_IMMUTABLE_TYPE = 1 << 8


def has_own_constructor(kind: type[BaseException]) -> bool:
    """Whether the class has `__init__` or `__new__` written in Python, and no pickling methods of its own."""

    def is_python(name: str) -> bool:
        return isinstance(getattr(kind, name, None), FunctionType)

    is_custom = any(map(is_python, ["__reduce__", "__reduce_ex__", "__setstate__"]))
    return (is_python("__init__") or is_python("__new__")) and not is_custom


def _fields(kind: type) -> dict[str, Any]:
    """The attributes that are not in `__dict__`, such as `errno`."""
    return {name: it for base in kind.__mro__ for name, it in vars(base).items() if type(it) is MemberDescriptorType}


def _make(kind: type[BaseException], group: tuple[object, ...]) -> BaseException:
    built_in: Any = next(base for base in kind.__mro__ if base.__flags__ & _IMMUTABLE_TYPE)
    return built_in.__new__(kind, *group)  # type: ignore[no-any-return]


def _fill(error: BaseException, state: tuple[tuple[object, ...], dict[str, object], dict[str, object]]) -> None:
    args, attributes, fields = state
    vars(BaseException)["args"].__set__(error, args)
    vars(error).update(attributes)
    for name, value in fields.items():
        _fields(type(error))[name].__set__(error, value)


def reduce(error: BaseException, can_pickle: Callable[[object], bool]) -> tuple[Any, ...]:
    """An attribute that cannot travel, such as an open response, arrives as `None`."""
    fields = {name: getattr(error, name, None) for name in _fields(type(error))}
    # An exception group accepts `message` and `exceptions` only in `__new__`.
    is_group = any(base.__name__ == "BaseExceptionGroup" for base in type(error).__mro__)
    group = (fields.pop("message"), fields.pop("exceptions")) if is_group else ()
    fields = {name: value for name, value in fields.items() if value is not None and can_pickle(value)}
    attributes = {name: value if can_pickle(value) else None for name, value in vars(error).items()}
    return _make, (type(error), group), (error.args, attributes, fields), None, None, _fill
