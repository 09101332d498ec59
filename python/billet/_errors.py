"""Billet's exceptions, and how a task's failure becomes one."""

import traceback
from logging import getLogger
from typing import NamedTuple

from ._native import LargePickle, loads

logger = getLogger("billet")


class Error(Exception):
    """A call to the cluster failed. `kind` is for programs: "Unavailable", "NotFound", "GroupRemoved" and so on."""

    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message, kind)
        self.kind = kind

    def __str__(self) -> str:
        return str(self.args[0])


class Origin(NamedTuple):
    """The task or call that has failed. `node` is empty if it ended on none."""

    title: str
    number: int
    node: str
    attempt: int
    rank: int | None

    def __str__(self) -> str:
        rank = "" if self.rank is None else f", rank {self.rank},"
        return f"{self.title}{rank} on node {self.node}, attempt {self.attempt}"


class _FromTask:
    """Says which task an error is from. These are `None` if it ran on no node."""

    index: int | None = None
    node: str | None = None
    attempt: int | None = None


class TaskError(Error, _FromTask):
    """A task or a call ended with neither a result nor an exception that could come back.

    `kind` is "Crashed", "TimedOut", "Cancelled", "GroupRemoved", "NodeLost", "CannotStart", "Refused", "ActorEnded",
    "ValueLost", "OutOfMemory" or "Preempted". It is "Failed" if the result or the exception could not be pickled, stored
    or unpickled.
    """


class RemoteTraceback(Exception, _FromTask):
    """The `__cause__` of an exception that a task raised. Its text is the traceback on the worker."""


class ValueFailure(BaseException):
    """A worker could not get or store a value. Its arguments are the task's outcome, which the task cannot catch."""


def timed_out(seconds: float | None, waiting_reason: str | None) -> TaskError:
    why = f"; {waiting_reason}" if waiting_reason else ""
    return TaskError(f"the call timed out after {seconds:g} s, and goes on if it has started{why}", "TimedOut")


def from_failure(kind: str, message: str, value: bytes | LargePickle, origin: Origin | None = None) -> BaseException:
    """The task's own exception if it can be had, and otherwise a `TaskError`."""
    rank = origin.rank if origin else None
    facts = {"index": origin.number, "node": origin.node, "attempt": origin.attempt} if origin and origin.node else {}
    if kind != "Failed" or not value:
        first, newline, rest = message.partition("\n")
        failure = TaskError(f"{first} ({origin}){newline}{rest}" if facts else message, kind)
        vars(failure).update(facts)
        return failure
    text, pickled = loads(value)
    if facts:
        text = f"{origin}:\n{text}"
    try:
        error: BaseException = loads(pickled)
        cause = RemoteTraceback(f"\n{text}")
        vars(cause).update(facts)
        # A frozen dataclass refuses a plain assignment.
        BaseException.__setattr__(error, "__cause__", cause)
        if rank is not None:
            vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), f"raised by rank {rank}"]
    except Exception as problem:
        return TaskError(f"the task's exception cannot be unpickled here ({problem!r}). It was:\n{text}", kind)
    return error


def from_unreadable_result() -> TaskError:
    """Makes the error for a result that cannot be unpickled, from the exception that is being handled."""
    return TaskError(f"the task's result cannot be unpickled here:\n{traceback.format_exc()}", "Failed")
