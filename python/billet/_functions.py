"""Keeps a job open for each function that is submitted, so that it travels once and its tasks can be pipelined."""

import threading
from collections.abc import Callable
from typing import Any

from . import _native
from ._code import context, sources
from ._code.names import Key
from ._jobs import Future, FutureJob
from ._session import Session

_KEPT_JOBS = 64
_KEPT_BYTES = 64 << 20


class Functions:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._lock = threading.Lock()
        # With the size of each one's context, by the options and that context, oldest first.
        self._jobs: dict[object, tuple[FutureJob, int]] = {}
        self._bytes = 0
        # Saves pickling a function that has not changed. The watch holds the function, so its id is not used again.
        self._unchanged: dict[tuple[str, int, frozenset[Key]], tuple[FutureJob, _native.Watch, object]] = {}

    def submit(
        self, options: tuple[str, _native.Options], function: Callable[..., Any], payload: bytes, keys: frozenset[Key]
    ) -> Future[Any]:
        if known := self._unchanged.get((options[0], id(function), keys)):
            job, watch, modules = known
            if watch.is_current() and modules == sources.version() and (future := job.submit(payload)):
                return future
        while not (future := self._job_for(options, function, keys).submit(payload)):
            pass
        return future

    def _job_for(
        self, options: tuple[str, _native.Options], function: Callable[..., Any], keys: frozenset[Key]
    ) -> FutureJob:
        captured, watch = context.capture_watched(function, keys)
        identity = (options[0], captured.identity())
        with self._lock:
            job, size = self._jobs.pop(identity, (None, 0))
            self._bytes -= size
            if not job or not job.is_open:
                job, size = self._session.open(FutureJob, options[1], captured), captured.size()
            self._make_room()
            self._jobs[identity] = (job, size)
            self._bytes += size
            if watch.is_complete:
                self._unchanged[options[0], id(function), keys] = (job, watch, sources.version())
        return job

    def _make_room(self) -> None:
        while len(self._jobs) >= _KEPT_JOBS or self._bytes > _KEPT_BYTES:
            job, size = self._jobs.pop(next(iter(self._jobs)))
            self._bytes -= size
            job.retire()
        if len(self._unchanged) >= 2 * _KEPT_JOBS or not self._jobs:
            self._unchanged.clear()
