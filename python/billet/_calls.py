"""One connection's calls to one object or a gang, with their futures and streams."""

import concurrent.futures
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from . import _errors, _native
from ._future import Ending, Future, Pickle, load_ending, settle_future
from ._jobs import Job, Payload, WithInputs, callback_threads

T = TypeVar("T")

# How long `cancel` waits for the actor's answer. The request stands after that, and may still cancel the call.
_ANSWER_SECONDS = 5.0


class _UnreadFailure:
    """Logs a failed call whose future is dropped unread. A call is often made only for its effect."""

    def __init__(self, job: "CallJob", index: int, error: BaseException) -> None:
        self._job, self._index, self._error = job, index, error
        self.is_read = False

    def __del__(self) -> None:
        # Later failures of the same actor are likely to have the same cause.
        if not self.is_read and not self._job.has_logged_failure:
            self._job.has_logged_failure = True
            call = self._job.describe(self._index)
            _errors.logger.warning("billet: %s failed, and nobody read its future: %r", call, self._error)


class CallFuture(Future[T]):
    """A call's outcome. Cancelling asks the actor, and returns false if the call goes on."""

    # Whether the result is a list even if there is only one rank.
    _is_list = False

    def cancel(self) -> bool:
        if job := vars(self).get("_job"):
            job.ask_to_cancel(self)
        return self.cancelled()

    def _drop(self) -> None:
        if concurrent.futures.Future.cancel(self) and vars(self).pop("_job", None):
            self.set_running_or_notify_cancel()


class _Buffer:
    """The items of one stream that have come and have not been read."""

    def __init__(self) -> None:
        self.items: deque[Pickle] = deque()
        self.ending: Ending | None = None
        self.changed = threading.Condition(threading.Lock())

    def add(self, items: list[Pickle], ending: Ending | None = None) -> None:
        with self.changed:
            self.items += items
            if self.ending is None:
                self.ending = ending
            self.changed.notify_all()


class CallJob(Job):
    native: _native.Calls

    def __init__(self, native: _native.Calls, on_end: Callable[[Job], None]) -> None:
        super().__init__(native, on_end)
        self._lock = threading.Lock()
        self._futures: dict[int, CallFuture[Any]] = {}
        self._streams: dict[int, _Buffer] = {}
        self._cancels: dict[int, threading.Event] = {}
        self._settling = 0
        self._is_open = True
        self.has_logged_failure = False

    @property
    def unfinished(self) -> int:
        """Streams do not count, since one that nobody reads never ends."""
        return len(self._futures) + self._settling

    def submit(
        self, method: str, payload: Payload | list[Payload], rank: int | None, is_list: bool
    ) -> Future[Any] | None:
        """Returns `None` if the job has been closed. A list has a payload for each rank."""
        future: CallFuture[Any] = CallFuture()
        future._job = self
        if is_list:
            future._is_list = True
        with self._lock:
            if not self._is_open:
                return None
            if isinstance(payload, bytes):
                future._index = self.native.submit(method, payload, rank, False, None)
            else:
                future._index = self._send(method, payload, rank, False)
            self._futures[future._index] = future
        return future

    def _send(self, method: str, payload: Payload | list[Payload], rank: int | None, is_stream: bool) -> int:
        payloads = payload if isinstance(payload, list) else [payload]
        pickles = [it.pickle if isinstance(it, WithInputs) else it for it in payloads]
        inputs = [it.inputs if isinstance(it, WithInputs) else [] for it in payloads]
        if isinstance(payload, list):
            return self.native.submit_each(method, pickles, inputs if any(inputs) else None)
        return self.native.submit(method, pickles[0], rank, is_stream, inputs if any(inputs) else None)

    def pass_on(self, future: Future[Any]) -> _native.Input | None:
        # The list of a gang's results is made here.
        return None if self.has_deadlines or vars(future).get("_is_list") else self.native.pass_on(future._index)

    def stream(self, method: str, payload: Payload, rank: int | None, timeout: float | None) -> Iterator[Any] | None:
        with self._lock:
            if not self._is_open:
                return None
            index = self._send(method, payload, rank, True)
            buffer = self._streams[index] = _Buffer()
        items = self._read(index, buffer, timeout)
        # A generator that is never started does not run its `finally`.
        weakref.finalize(items, self.native.cancel, index).atexit = False
        return items

    def _read(self, index: int, buffer: _Buffer, timeout: float | None) -> Iterator[Any]:
        count = size = 0
        try:
            while True:
                if count and (not buffer.items or count >= 64 or size >= 64 << 10):
                    self.native.consume(index, count, size)
                    count = size = 0
                if not buffer.items:
                    with buffer.changed:
                        if not buffer.changed.wait_for(lambda: buffer.items or buffer.ending is not None, timeout):
                            raise _errors.timed_out(timeout, self.waiting_reason)
                    if not buffer.items:
                        break
                item = buffer.items.popleft()
                count, size = count + 1, size + len(item)
                yield load_ending(item)
        finally:
            self.native.cancel(index)
        if isinstance(buffer.ending, BaseException):
            raise buffer.ending

    def cancel_streams(self) -> None:
        for index in list(self._streams):
            self.native.cancel(index)

    def take(self, indexes: list[int], values: Sequence[Ending]) -> None:
        with self._lock:
            self._settling += len(indexes)
            futures = [self._futures.pop(index, None) for index in indexes]
        try:
            for index, future, value in zip(indexes, futures, values, strict=True):
                if future is None:
                    if buffer := self._streams.pop(index, None):
                        buffer.add([], value)
                elif isinstance(value, BaseException):
                    # An exception that the method itself has raised has its traceback as its cause.
                    is_cancelled = getattr(value, "kind", None) == "Cancelled" and value.__cause__ is None
                    if is_cancelled:
                        future._drop()
                    else:
                        vars(future)["_unread"] = _UnreadFailure(self, index, value)
                        settle_future(future, value)
                else:
                    settle_future(future, [value] if future._is_list and not isinstance(value, list) else value)
        finally:
            with self._lock:
                self._settling -= len(indexes)

    def take_news(self, items: list[tuple[int, list[Pickle]]], not_cancelled: list[int]) -> None:
        with self._lock:
            buffers = [self._streams.get(index) for index, _ in items]
        for buffer, (_, run) in zip(buffers, items, strict=True):
            if buffer:
                buffer.add(run)
        for index in not_cancelled:
            if answer := self._cancels.get(index):
                answer.set()

    def spin_for_result(self, index: int) -> None:
        if len(self._futures) == 1 and index in self._futures:
            self._take_if_quick(index)

    def ask_to_cancel(self, future: CallFuture[Any]) -> None:
        if future.done():
            return
        answer = self._cancels.setdefault(future._index, threading.Event())
        future.add_done_callback(lambda _: answer.set())
        self.native.cancel(future._index)
        # A callback must not wait, since its own thread is the one that would take the answer.
        if threading.get_ident() not in callback_threads:
            answer.wait(_ANSWER_SECONDS)
        self._cancels.pop(future._index, None)

    def cancel(self, index: int) -> None:
        """Gives the call up, since its future has timed out."""
        self.native.cancel(index)
        with self._lock:
            self._futures.pop(index, None)

    def cancel_unstarted(self, indexes: list[int] | None) -> None:
        """This also cancels running `async def` calls, which costs the actor nothing."""
        # The newest go first, so that none starts in the place of one that was dropped.
        for index in reversed(self._tasks_of(indexes)):
            self.native.cancel(index)

    def _tasks_of(self, indexes: list[int] | None) -> list[int]:
        with self._lock:
            return list(self._futures) if indexes is None else indexes

    def close_if_idle(self) -> bool:
        with self._lock:
            self._is_open = self._is_open and bool(self._futures or self._streams)
        if not self._is_open:
            self._on_end(self)
        return not self._is_open

    def abort(self, error: BaseException | None) -> None:
        with self._lock:
            futures, self._futures, self._is_open = self._futures, {}, False
        self._on_end(self)
        for future in futures.values():
            settle_future(future, error) if error else future._drop()
        with suppress(KeyError):
            while True:
                self._streams.popitem()[1].add([], error or concurrent.futures.CancelledError())
