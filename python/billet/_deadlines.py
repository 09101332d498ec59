"""The time-outs of calls to an actor. They fail a call's future, and leave the actor alone."""

import threading
import time
from collections import OrderedDict
from typing import Any

from ._errors import timed_out
from ._future import Future, settle_future
from ._jobs import callback_threads


class Deadlines:
    """All of its futures have the same time-out, so they are due in the order in which they were added."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._lock = threading.Lock()
        self._waiting: OrderedDict[Future[Any], float] = OrderedDict()
        self._has_thread = False

    def add(self, future: Future[Any]) -> None:
        with self._lock:
            self._waiting[future] = time.monotonic() + self._seconds
            needs_thread, self._has_thread = not self._has_thread, True
        future.add_done_callback(self._remove)
        if needs_thread:
            threading.Thread(target=self._watch, name="billet-time-outs", daemon=True).start()

    def _remove(self, future: Any) -> None:
        with self._lock:
            del self._waiting[future]

    def _watch(self) -> None:
        callback_threads.add(threading.get_ident())
        while oldest := self._oldest():
            future, deadline = oldest
            if (left := deadline - time.monotonic()) > 0:
                del oldest, future
                time.sleep(left)
                continue
            if job := vars(future).get("_job"):
                job.cancel(future._index)
            settle_future(future, timed_out(self._seconds, job.waiting_reason if job else None))
        callback_threads.discard(threading.get_ident())

    def _oldest(self) -> tuple[Future[Any], float] | None:
        with self._lock:
            self._has_thread = bool(self._waiting)
            return next(iter(self._waiting.items()), None)
