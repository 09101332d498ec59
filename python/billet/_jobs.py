"""How a job's results reach a caller: as a future for each task, or as one future for a gang."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import InvalidStateError
from contextlib import suppress
from typing import Any

from . import _errors, _native
from ._code.names import Key
from ._future import Ending, Future, Pickle, is_cancel, load_ending, settle_future

# The threads that are running futures' callbacks, and so must not wait for futures.
callback_threads: set[int] = set()


class WithInputs:
    """Pickled arguments that name inputs."""

    def __init__(self, pickle: bytes, inputs: list[_native.Input], *, has_futures: bool) -> None:
        self.pickle, self.inputs, self.has_futures = pickle, inputs, has_futures

    def __len__(self) -> int:
        return len(self.pickle)


Payload = bytes | WithInputs


class Job(ABC):
    """The session's thread calls `take` and `abort`. `on_end` is called once the job can have no more tasks."""

    TASK_WORD = "task"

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

    def describe(self, index: int) -> str:
        """Names one of its tasks, for an error."""
        return (
            f"call {index} to {self.actor}" if self.actor else f"{self.TASK_WORD} {index} of job-{self.native.id:016x}"
        )

    def cancel(self, index: int) -> None:
        self.abort(None)

    def cancel_unstarted(self, indexes: list[int] | None) -> None:
        """Cancels the unstarted tasks with these indexes, or all of them if `indexes` is `None`."""
        self._expects_cancels = True
        self.native.cancel_unstarted(self._tasks_of(indexes))

    @abstractmethod
    def _tasks_of(self, indexes: list[int] | None) -> list[int]: ...

    def _is_expected_cancel(self, value: Ending) -> bool:
        return self._expects_cancels and is_cancel(value)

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
                    if future._has_futures and is_cancel(value):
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


class GangJob(Job):
    """A gang's ranks, with one future for them all."""

    TASK_WORD = "rank"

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
        errors.sort(key=is_cancel)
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
