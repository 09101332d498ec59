"""The three ways in which a job's results reach a caller: as futures, as an iterator, and as one future for a gang."""

import concurrent.futures
import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, InvalidStateError
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from . import _errors, _native
from ._code.names import Key
from ._code.parts import UnexpectedFuture, future_classes
from ._errors import logger
from ._light_future import NO_LOCK, LightFuture

T = TypeVar("T")
Pickle = bytes | _native.LargePickle
# A task's pickled result, or those of a gang's ranks, or what to raise.
Ending = Pickle | list[Pickle] | BaseException

# The threads that are running futures' callbacks, and so must not wait for futures.
callback_threads: set[int] = set()

# The result of a future whose value is fetched only when `result` asks for it.
ON_NODE: Any = object()
# This is held while a future is given its `_input`, since its result may come meanwhile.
passing_lock = threading.Lock()
os.register_at_fork(after_in_child=lambda: passing_lock.release() if passing_lock.locked() else None)


class WithInputs:
    """Pickled arguments that name inputs."""

    def __init__(self, pickle: bytes, inputs: list[_native.Input], *, has_futures: bool) -> None:
        self.pickle, self.inputs, self.has_futures = pickle, inputs, has_futures

    def __len__(self) -> int:
        return len(self.pickle)


Payload = bytes | WithInputs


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
        # Before Python 3.13, the base class treats a falsy exception as no exception.
        if self._exception is not None:
            raise self._exception
        return self._fetch(timeout) if result is ON_NODE else result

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


def _is_cancel(value: Ending) -> bool:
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


class Job(ABC):
    """The session's thread calls `take` and `abort`. `on_end` is called once the job can have no more tasks."""

    def __init__(self, native: Any, on_end: Callable[["Job"], None]) -> None:
        self.native = native
        # The id of the actor that its tasks are calls to, if they are.
        self.actor: str | None = None
        # Whether Python may fail its futures for a time-out, which Rust would not know of.
        self.has_deadlines = False
        self.waiting_reason: str | None = None
        # The script's classes and functions that its results may name.
        self.definitions: frozenset[Key] = frozenset()
        self._on_end = on_end
        # Whether a task that ends as cancelled does so because `cancel_unstarted` was called.
        self._expects_cancels = False

    @property
    @abstractmethod
    def unfinished(self) -> int:
        """How many tasks somebody still waits for."""

    @abstractmethod
    def take(self, indexes: list[int], values: Sequence[Ending]) -> None: ...

    @abstractmethod
    def abort(self, error: BaseException | None) -> None:
        """Ends every unfinished task with the error, or with `None` cancels them."""

    def cancel(self, index: int) -> None:
        self.abort(None)

    def cancel_unstarted(self, indexes: list[int] | None) -> None:
        """Cancels the unstarted tasks with these indexes, or all of them if `indexes` is `None`."""
        self._expects_cancels = True
        self.native.cancel_unstarted(self._tasks_of(indexes))

    @abstractmethod
    def _tasks_of(self, indexes: list[int] | None) -> list[int]: ...

    def _is_expected_cancel(self, value: Ending) -> bool:
        return self._expects_cancels and _is_cancel(value)

    def pass_on(self, future: Future[Any]) -> _native.Input | None:
        """Returns the input for the future's result, if Rust can still get that from the task itself."""
        return None

    def take_news(self, items: list[tuple[int, list[Pickle]]], not_cancelled: list[int]) -> None:  # noqa: B027
        """Takes the events that only calls to one object or a gang have."""

    def spin_for_result(self, index: int) -> None:  # noqa: B027
        """The calling thread is about to wait for this task."""

    def _take_if_quick(self, index: int) -> None:
        thread = threading.get_ident()
        if thread in callback_threads:
            return
        # The value comes in a list, since a return value would be lost if Ctrl-C came just then.
        values: list[Ending] = []
        try:
            callback_threads.add(thread)
            self.native.wait_briefly(index, values)
        finally:
            try:
                if values:
                    self.take([index], values)
            finally:
                callback_threads.discard(thread)


class FutureJob(Job):
    """The tasks of one function, each with a future."""

    def __init__(self, native: _native.Job, on_end: Callable[[Job], None]) -> None:
        super().__init__(native, on_end)
        self._lock = threading.Lock()
        self._futures: dict[int, Future[Any]] = {}
        self._settling = 0
        self.is_open = True

    @property
    def unfinished(self) -> int:
        return len(self._futures) + self._settling

    def submit(self, payload: Payload) -> Future[Any] | None:
        """`None` if the job has been retired."""
        future: Future[Any] = Future()
        future._job = self
        with self._lock:
            if not self.is_open:
                return None
            if isinstance(payload, bytes):
                future._index = index = self.native.submit(payload)
            else:
                future._index = index = self.native.submit_with_inputs(payload.pickle, payload.inputs)
                future._has_futures = payload.has_futures
            self._futures[index] = future
        return future

    def pass_on(self, future: Future[Any]) -> _native.Input | None:
        return None if self.has_deadlines else self.native.pass_on(future._index)

    def take(self, indexes: list[int], values: Sequence[Ending]) -> None:
        with self._lock:
            self._settling += len(indexes)
            futures = [self._futures.pop(index, None) for index in indexes]
        try:
            for future, value in zip(futures, values, strict=True):
                if future and self._is_expected_cancel(value):
                    future.cancel()
                elif future:
                    # A job that was stopped or refused stays so, and later tasks need a new one.
                    if type(value) is _errors.TaskError and value.kind in ("Cancelled", "GroupRemoved", "Refused"):
                        self.is_open = False
                    # The cancel of an input cancels the task too.
                    if future._has_futures and _is_cancel(value):
                        future.cancel()
                    settle_future(future, value)
        finally:
            with self._lock:
                self._settling -= len(indexes)
        self._end_if_done()

    def _tasks_of(self, indexes: list[int] | None) -> list[int]:
        with self._lock:
            return list(self._futures) if indexes is None else indexes

    def spin_for_result(self, index: int) -> None:
        if len(self._futures) == 1 and index in self._futures:
            self._take_if_quick(index)

    def cancel(self, index: int) -> None:
        self.native.cancel(index)
        with self._lock:
            self._futures.pop(index, None)
        self._end_if_done()

    def abort(self, error: BaseException | None) -> None:
        with self._lock:
            futures, self._futures, self.is_open = self._futures, {}, False
        self._on_end(self)
        for future in futures.values():
            settle_future(future, error) if error else future.cancel()

    def retire(self) -> None:
        """Takes no more tasks."""
        with self._lock:
            self.is_open = False
        self._end_if_done()

    def _end_if_done(self) -> None:
        if not self.is_open and not self.unfinished:
            self._on_end(self)


class MapJob(Job):
    """The tasks of one call of `map`. They have no futures, which would cost more than the tasks."""

    def __init__(self, native: _native.Job, on_end: Callable[[Job], None]) -> None:
        super().__init__(native, on_end)
        self._arrived = threading.Condition(threading.Lock())
        self._values: dict[int, Ending] = {}
        self._error: BaseException | None = None
        self._received = 0
        self._has_all_tasks = False
        self.submitted = 0
        # This future is done when the job is. Cancelling it cancels the job.
        self.future: Future[None] = Future()
        self.future._job, self.future._index = self, 0

    @property
    def unfinished(self) -> int:
        return self.submitted - self._received

    def submit(self, payloads: list[bytes]) -> None:
        self.submitted += len(payloads)
        self.native.submit_all(payloads)

    def submit_with_inputs(self, payload: WithInputs) -> None:
        self.submitted += 1
        self.native.submit_with_inputs(payload.pickle, payload.inputs)

    def _tasks_of(self, indexes: list[int] | None) -> list[int]:
        return list(range(self.submitted))

    def finish_submitting(self) -> None:
        # This takes no lock, since the garbage collector may call it.
        self._has_all_tasks = True
        if not self.unfinished:
            self._end()

    def take(self, indexes: list[int], values: Sequence[Ending]) -> None:
        if self._expects_cancels:
            values = [CancelledError() if self._is_expected_cancel(value) else value for value in values]
        with self._arrived:
            self._values.update(zip(indexes, values, strict=True))
            self._received += len(indexes)
            self._arrived.notify()
        if self._has_all_tasks and not self.unfinished:
            self._end()

    def abort(self, error: BaseException | None) -> None:
        with self._arrived:
            self._error = self._error or error or CancelledError()
            self._arrived.notify()
        self._end()

    def _end(self) -> None:
        self._on_end(self)
        with suppress(InvalidStateError):
            self.future.set_result(None)

    def results(self, deadline: float | None, submit_another: Callable[[], None] | None) -> Iterator[Any]:
        """Yields the results in task order. A time-out or Ctrl-C while it waits ends the remaining tasks."""
        index, values = 0, self._values
        try:
            while index < self.submitted:
                if index not in values:
                    self._wait_for(index, deadline)
                if submit_another and not self._has_all_tasks:
                    submit_another()
                yield load_ending(values.pop(index))
                index += 1
        except KeyboardInterrupt:
            self.abort(None)
            raise
        finally:
            # Running tasks finish, as in the standard executors. Ending them would cost their workers' state.
            if self.unfinished and not self._error:
                self._expects_cancels = True
                self.native.cancel_unstarted(list(range(index, self.submitted)))
            self.finish_submitting()

    def _wait_for(self, index: int, deadline: float | None) -> None:
        with self._arrived:
            timeout = None if deadline is None else deadline - time.monotonic()
            self._arrived.wait_for(lambda: index in self._values or self._error, timeout)
        if index not in self._values:
            error = self._error or concurrent.futures.TimeoutError()
            self.abort(None)
            raise error


class GangJob(Job):
    """A gang's ranks, with one future for them all."""

    def __init__(self, native: _native.Job, on_end: Callable[[Job], None], *, size: int) -> None:
        super().__init__(native, on_end)
        self._size = size
        self._values: dict[int, Ending] = {}
        self.future: Future[list[Any]] = Future()
        self.future._job, self.future._index = self, 0

    @property
    def unfinished(self) -> int:
        return 0 if self.future.done() else self._size

    def _tasks_of(self, indexes: list[int] | None) -> list[int]:
        return list(range(self._size))

    def take(self, indexes: list[int], values: Sequence[Ending]) -> None:
        self._values.update(zip(indexes, values, strict=True))
        if len(self._values) < self._size:
            return
        ranks = [self._values[rank] for rank in range(self._size)]
        if all(map(self._is_expected_cancel, ranks)):
            self.abort(None)
            return
        # The rank that failed by itself goes before those that were stopped because of it.
        errors = [value for value in ranks if isinstance(value, BaseException)]
        errors.sort(key=_is_cancel)
        with suppress(InvalidStateError):
            try:
                results = [load_ending(value) for value in errors or ranks]
            except BaseException as error:
                self.future.set_exception(error)
            else:
                self.future.set_result(results)
        self._on_end(self)

    def abort(self, error: BaseException | None) -> None:
        self._on_end(self)
        settle_future(self.future, error) if error else self.future.cancel()
