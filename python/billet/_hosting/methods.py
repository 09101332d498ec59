"""Unpacks a call, and packs what it returns. Python's callers send pickles, and all others JSON."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from .._methods import APPLY
from .._native import LargePickle, Member, is_pickle, loads
from .._outcomes import Outcome, exit_forked_child, forks, returned

Payload = bytes | LargePickle
Pack = Callable[[object], Outcome]
Unpacked = tuple[Callable[..., Any], Any, dict[str, Any] | None, Pack]


def unpack(instance: object, name: str, payload: Payload) -> Unpacked:
    """Returns the method, its arguments, and how to pack its results."""
    if name == APPLY:
        method: Callable[..., Any] = partial(_apply, instance)
    else:
        if not name and not callable(instance):
            raise AttributeError(
                f"the call names no method of {type(instance).__name__}; on the command line, use --method"
            )
        name = name or "__call__"
        if not callable(method := getattr(instance, name, None)):  # type: ignore[assignment]
            raise AttributeError(f"the actor's class, {type(instance).__name__}, has no method {name!r}")
    if is_pickle(payload):
        args, kwargs = loads(payload)
        return method, args, kwargs, _pickled
    import json

    try:
        given = json.loads(bytes(payload) or b"[]")
    except ValueError as error:
        raise ValueError(f"a Python actor takes its arguments as JSON, and this is not: {error}") from None
    if isinstance(given, dict):
        return method, (), given, _as_json
    return method, given if isinstance(given, list) else [given], None, _as_json


def _apply(instance: object, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return function(instance, *args, **kwargs)


def _refuse_generator(result: object, advice: str) -> None:
    if type(result) is GeneratorType or type(result) is AsyncGeneratorType:
        raise TypeError(f"{result.__name__} is a generator; {advice.format(result.__name__)}")


def _pickled(result: object) -> Outcome:
    _refuse_generator(result, "call it as {}.stream(...)")
    return returned(result)


def _as_json(result: object) -> Outcome:
    import json

    _refuse_generator(result, "it can only be called as a stream")
    return json.dumps(result, ensure_ascii=False).encode(), None


def call_close(instance: object) -> object:
    """An attribute that is named `close` may be mere data."""
    close = getattr(instance, "close", None)
    return close() if callable(close) else None


def flush() -> None:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except Exception:
        # The actor may have closed or replaced either stream.
        with suppress(Exception):
            sys.stderr.flush()


def finish(member: Member, id: int, outcome: Outcome | None) -> None:
    """Reports a call's outcome, or with `None` that it was cancelled."""
    flush()
    if forks:
        exit_forked_child(*(outcome or (b"", None)))
    if outcome:
        member.finish(id, *outcome)
    else:
        member.finish_cancelled(id)
