"""The time-outs of calls to an actor. They fail a call's future, and leave the actor alone."""

import threading
import time
from collections import deque
from typing import Any

from ._errors import timed_out
from ._jobs import Future, callback_threads, settle_future


class Deadlines:
    """All of its futures have the same time-out, so they are due in the order in which they were added."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._lock = threading.Lock()
        self._waiting: deque[tuple[float, Future[Any]]] = deque()
        self._has_thread = False

    def add(self, future: Future[Any]) -> None:
        with self._lock:
            self._drop_finished()
            self._waiting.append((time.monotonic() + self._seconds, future))
            needs_thread, self._has_thread = not self._has_thread, True
        if needs_thread:
            threading.Thread(target=self._watch, name="billet-time-outs", daemon=True).start()

    def _drop_finished(self) -> None:
        while self._waiting and self._waiting[0][1].done():
            self._waiting.popleft()

    def _watch(self) -> None:
        callback_threads.add(threading.get_ident())
        while oldest := self._oldest():
            deadline, future = oldest
            if (left := deadline - time.monotonic()) > 0:
                del oldest, future
                # Waking each second lets go of finished futures and their results.
                time.sleep(min(left, 1))
                continue
            if job := vars(future).get("_job"):
                job.cancel(future._index)
            settle_future(future, timed_out(self._seconds, job.waiting_reason if job else None))
        callback_threads.discard(threading.get_ident())

    def _oldest(self) -> tuple[float, Future[Any]] | None:
        with self._lock:
            self._drop_finished()
            self._has_thread = bool(self._waiting)
            return self._waiting[0] if self._waiting else None
