"""The future of a task or a call, and how an outcome settles it."""

import concurrent.futures
import os
import sys
import threading
from collections.abc import Callable, Generator
from concurrent.futures import InvalidStateError
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from . import _errors, _native
from ._code.parts import UnexpectedFuture, future_classes
from ._errors import logger
from ._light_future import NO_LOCK, LightFuture

if TYPE_CHECKING:
    from ._jobs import Job

T = TypeVar("T")
Pickle = bytes | _native.LargePickle
# A task's pickled result, or those of a gang's ranks, or what to raise.
Ending = Pickle | list[Pickle] | BaseException

# The result of a future whose value is fetched only when `result` asks for it.
ON_NODE: Any = object()
# This is held while a future is given its `_input`, since its result may come meanwhile.
passing_lock = threading.Lock()
os.register_at_fork(after_in_child=lambda: passing_lock.release() if passing_lock.locked() else None)


class Future(LightFuture[T]):
    """A task's outcome. It can be cancelled until it is done, which ends the task even if it is running."""

    _job: "Job"
    _index: int
    _input: _native.Input
    _has_futures = False

    def __init_subclass__(cls) -> None:
        future_classes.append(cls)

    def __await__(self) -> Generator[Any, None, T]:
        return self._wait_in_loop().__await__()

    async def _wait_in_loop(self) -> T:
        import asyncio

        # A plain future tells the loop of the end, since asyncio would fetch a value on the loop's own thread.
        ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        ended.add_done_callback(lambda _: ended.cancelled() and self.cancel())
        self.add_done_callback(lambda _: ended.set_result(None) if ended.set_running_or_notify_cancel() else None)
        await asyncio.wrap_future(ended)
        if self.cancelled():
            raise asyncio.CancelledError
        return await asyncio.to_thread(self.result) if self._result is ON_NODE else self.result()

    def _get_snapshot(self) -> tuple[bool, bool, Any, BaseException | None]:
        """This is how asyncio reads a future from Python 3.15 on."""
        self._mark_read()
        if self._result is ON_NODE and (error := self._fetch_or_error()):
            return True, False, None, error
        return super()._get_snapshot()  # type: ignore[misc, no-any-return]

    def __reduce__(self) -> NoReturn:
        raise UnexpectedFuture

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        # The job is taken out in one step, so that only one of several concurrent callers cancels the task.
        if job := self.__dict__.pop("_job", None):
            self.set_running_or_notify_cancel()
            job.cancel(self._index)
        return True

    def result(self, timeout: float | None = None) -> T:
        attributes = self.__dict__
        try:
            if timeout is None and attributes.get("_condition") is not NO_LOCK and (job := attributes.get("_job")):
                job.spin_for_result(self._index)
            result: T = attributes["_result"] if attributes.get("_condition") is NO_LOCK else super().result(timeout)
        except KeyboardInterrupt:
            self.cancel()
            raise
        except BaseException:
            self._mark_read()
            raise
        # Before Python 3.13, the base class treats a falsy exception as no exception.
        if self._exception is not None:
            raise self._exception
        return self._fetch(timeout) if result is ON_NODE else result

    def _mark_read(self) -> None:
        if unread := vars(self).get("_unread"):
            unread.is_read = True

    def _fetch_or_error(self) -> BaseException | None:
        try:
            self._fetch(None)
        except Exception as error:
            return error
        return None

    def _fetch(self, timeout: float | None) -> T:
        """A time-out of 0 asks only whether the future is done, which it is."""
        with passing_lock:
            input = self._input
        value, failure = input.fetch(timeout or None)
        result: T = load_ending(_errors.from_failure(*failure, value) if failure else value)
        vars(self)["_result"] = result
        return result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        try:
            error = super().exception(timeout)
            self._mark_read()
            # asyncio counts on `result` not to raise after this, and would wait for ever if it did.
            if self._result is ON_NODE and (loops := sys.modules.get("asyncio")) and loops._get_running_loop():
                return self._fetch_or_error()
            return error
        except KeyboardInterrupt:
            self.cancel()
            raise

    @property
    def waiting_reason(self) -> str | None:
        """Why none of its function's tasks can start, if the server has said so."""
        # A cancel on another thread may take the job away at any moment.
        job: Job | None = vars(self).get("_job")
        return job.waiting_reason if job and not self.done() else None


future_classes.append(Future)


def settle_future(future: Future[Any], value: Ending) -> None:
    settle: Callable[[Any], None]
    try:
        outcome, settle = load_ending(value), future.set_result
    except BaseException as error:
        # The frames of this thread are left out, since they say nothing about the task.
        outcome, settle = error.with_traceback(None), future.set_exception
    # A future that was cancelled meanwhile stays so.
    try:
        settle(outcome)
    except InvalidStateError:
        pass
    except SystemExit:
        logger.exception("billet: a future's callback cannot exit the program")


def is_cancel(value: Ending) -> bool:
    return type(value) is _errors.TaskError and value.kind == "Cancelled"


def load_ending(value: Ending) -> Any:
    if isinstance(value, BaseException):
        raise value
    if not value:
        return ON_NODE
    try:
        return list(map(_native.loads, value)) if type(value) is list else _native.loads(value)  # type: ignore[arg-type]
    except Exception:
        raise _errors.from_unreadable_result() from None
