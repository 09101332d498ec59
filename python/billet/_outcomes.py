"""What a worker sends back: the pickle of a result, or that of an exception with its traceback."""

import os
import pickle
import sys
from collections.abc import Callable
from typing import NoReturn

from ._code.parts import Parts
from ._code.pickling import dumps, dumps_fully
from ._errors import ValueFailure, from_failure
from ._native import PAYLOAD_BYTES, VALUE_BYTES, dumps_if_simple, store_result

# The value, and the error if there is one.
Outcome = tuple[bytes, str | None]

# How much is kept of each end of a traceback. The text of an exception can have all of a large argument in it.
_TRACEBACK_END = 100_000

# This gets an entry in a process that a task or a call has forked.
forks: list[None] = []


def _dumps(value: object) -> Parts:
    return (dumps_fully if isinstance(value, BaseException) else dumps)(value, is_result=True)[0]


def use_pickler(pickler: Callable[[object], Parts]) -> None:
    """Has all results and exceptions of this process pickled by this function."""
    global _pickler
    _pickler = pickler


_pickler: Callable[[object], Parts] = _dumps


def returned(result: object) -> Outcome:
    try:
        if value := dumps_if_simple(result):
            return value, None
        pickled = _pickler(result)
        return pickled.whole() if pickled.size() < VALUE_BYTES or forks else store_result(pickled), None
    except Exception as error:
        return b"", f"the task's result cannot be pickled:\n{describe(error)}"
    except BaseException as error:
        return raised(error)


def raised(error: BaseException) -> tuple[bytes, str]:
    if type(error) is ValueFailure:
        return error.args
    text = describe(error)
    try:
        value = pickle.dumps((text, _pickler(error).whole()))
    except Exception as problem:
        return b"", f"the task's exception cannot be pickled ({problem!r}). It was:\n{text}"
    if len(value) > PAYLOAD_BYTES:
        return b"", f"the task's exception has {len(value)} bytes, and the limit is {PAYLOAD_BYTES}. It was:\n{text}"
    return value, text


def describe(error: BaseException) -> str:
    import traceback

    below_worker = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, below_worker))
    if len(text) > 2 * _TRACEBACK_END:
        text = (
            f"{text[:_TRACEBACK_END]}\n[{len(text) - 2 * _TRACEBACK_END} characters left out]\n{text[-_TRACEBACK_END:]}"
        )
    # Lone surrogates, as from a file name that is not UTF-8, cannot be sent as they are.
    return text.rstrip().encode(errors="backslashreplace").decode()


def exit_forked_child(value: bytes, error: str | None) -> NoReturn:
    """Exits a forked child that has returned from the task, so that it does not report its parent's result."""
    ending = from_failure("Failed", error, value) if error is not None else SystemExit(0)
    if isinstance(ending, SystemExit) and isinstance(ending.code, int | None):
        os._exit(ending.code or 0)
    print(error, file=sys.stderr, flush=True)
    os._exit(1)
