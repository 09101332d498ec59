"""Billet's exceptions, and how a task's failure becomes one."""

import traceback
from logging import getLogger

from ._native import LargePickle, loads

logger = getLogger("billet")


class Error(Exception):
    """A call to the cluster failed. `kind` is for programs: "Unavailable", "NotFound", "GroupRemoved" and so on."""

    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message, kind)
        self.kind = kind

    def __str__(self) -> str:
        return str(self.args[0])


class TaskError(Error):
    """A task or a call ended with neither a result nor an exception that could come back.

    `kind` is "Crashed", "TimedOut", "Cancelled", "GroupRemoved", "NodeLost", "CannotStart", "Refused", "ActorEnded",
    "ValueLost", "OutOfMemory" or "Preempted". It is "Failed" if the result or the exception could not be pickled, stored
    or unpickled.
    """


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a task raised. Its text is the traceback on the worker."""


class ValueFailure(BaseException):
    """A worker could not get or store a value. Its arguments are the task's outcome, which the task cannot catch."""


def timed_out(seconds: float | None, waiting_reason: str | None) -> TaskError:
    why = f"; {waiting_reason}" if waiting_reason else ""
    return TaskError(f"the call timed out after {seconds:g} s, and goes on if it has started{why}", "TimedOut")


def from_failure(kind: str, message: str, value: bytes | LargePickle, rank: int | None = None) -> BaseException:
    """The task's own exception if it can be had, and otherwise a `TaskError`."""
    if kind != "Failed" or not value:
        return TaskError(message, kind)
    text, pickled = loads(value)
    if rank is not None:
        text = f"rank {rank}: {text}"
    try:
        error: BaseException = loads(pickled)
        # A frozen dataclass refuses a plain assignment.
        BaseException.__setattr__(error, "__cause__", RemoteTraceback(f"\n{text}"))
        if rank is not None:
            vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), f"raised by rank {rank}"]
    except Exception as problem:
        return TaskError(f"the task's exception cannot be unpickled here ({problem!r}). It was:\n{text}", kind)
    return error


def from_unreadable_result() -> TaskError:
    """Makes the error for a result that cannot be unpickled, from the exception that is being handled."""
    return TaskError(f"the task's result cannot be unpickled here:\n{traceback.format_exc()}", "Failed")
