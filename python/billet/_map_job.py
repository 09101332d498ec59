"""The job of one `map`, whose results reach the caller as an iterator."""

import concurrent.futures
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from . import _native, _progress
from ._future import Ending, Future, load_ending
from ._jobs import Job, WithInputs


class MapOptions(NamedTuple):
    deadline: float | None
    buffersize: int | None
    ordered: bool
    return_exceptions: bool

    @classmethod
    def of(
        cls, timeout: float | None, buffersize: int | None, *, ordered: bool, return_exceptions: bool
    ) -> "MapOptions":
        if buffersize is not None and buffersize < 1:
            raise ValueError("buffersize must be None or > 0")
        return cls(None if timeout is None else time.monotonic() + timeout, buffersize, ordered, return_exceptions)

    def time_left(self) -> float | None:
        return None if self.deadline is None else max(0, self.deadline - time.monotonic())


def _load_or_exception(value: Ending) -> Any:
    try:
        return load_ending(value)
    except Exception as error:
        return error


class MapJob(Job):
    """The tasks of one call of `map`. They have no futures, which would cost more than the tasks."""

    TASK_WORD = "item"

    def __init__(self, native: _native.Job, on_end: Callable[[Job], None]) -> None:
        super().__init__(native, on_end)
        self._arrived = threading.Condition(threading.Lock())
        self._values: dict[int, Ending] = {}
        self._error: BaseException | None = None
        self._received = 0
        self._has_all_tasks = False
        # If not, results are numbered as they arrive.
        self.is_ordered = True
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
            self._values.update(
                zip(indexes, values, strict=True) if self.is_ordered else enumerate(values, self._received)
            )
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

    def results(self, options: MapOptions, submit_another: Callable[[], None] | None) -> Iterator[Any]:
        """Yields the results. A time-out or Ctrl-C while it waits ends the remaining tasks."""
        index, values, deadline = 0, self._values, options.deadline
        load = _load_or_exception if options.return_exceptions else load_ending
        progress = _progress.Line.if_on_terminal()
        try:
            while index < self.submitted:
                if index not in values:
                    if progress:
                        self._wait_showing(progress, index, deadline)
                    self._wait_for(index, deadline)
                if submit_another and not self._has_all_tasks:
                    submit_another()
                yield load(values.pop(index))
                index += 1
        except KeyboardInterrupt:
            self.abort(None)
            raise
        finally:
            # Running tasks finish, as in the standard executors. Ending them would cost their workers' state.
            if self.unfinished and not self._error:
                self._expects_cancels = True
                self.native.cancel_unstarted(list(range(index if self.is_ordered else 0, self.submitted)))
            self.finish_submitting()

    def _wait_showing(self, progress: _progress.Line, index: int, deadline: float | None) -> None:
        """Returns shortly before the deadline at the latest. The line is gone whenever the caller's own code runs."""
        try:
            while deadline is None or time.monotonic() + 2 * _progress.INTERVAL < deadline:
                is_shown = progress.draw(self._received, self.submitted if self._has_all_tasks else None)
                # Results are left to gather, or else the line would be erased as soon as it is drawn. That would slow
                # down a map that submits an item for each result.
                is_gathering = is_shown and self._has_all_tasks
                with self._arrived:
                    self._arrived.wait_for(partial(self._has_news, None if is_gathering else index), _progress.INTERVAL)
                if self._has_news(index):
                    return
        finally:
            _progress.erase()

    def _has_news(self, index: int | None) -> bool:
        return index in self._values or self._error is not None or not self.unfinished

    def _wait_for(self, index: int, deadline: float | None) -> None:
        with self._arrived:
            timeout = None if deadline is None else deadline - time.monotonic()
            self._arrived.wait_for(lambda: index in self._values or self._error, timeout)
        if index not in self._values:
            error = self._error or concurrent.futures.TimeoutError()
            self.abort(None)
            raise error
