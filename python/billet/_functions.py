"""Keeps a job open for each function that is submitted, so that it travels once and its tasks can be pipelined."""

import threading
from collections.abc import Callable
from typing import Any

from . import _native, _sources
from ._fingerprints import Fingerprint, fingerprint
from ._jobs import Future, FutureJob
from ._pickling import dumps_function
from ._session import Session

_KEPT_JOBS = 64
_KEPT_BYTES = 64 << 20


class Functions:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._lock = threading.Lock()
        # By the options, the digest of the modules and the pickled function, oldest first.
        self._jobs: dict[tuple[str, str, bytes], FutureJob] = {}
        self._bytes = 0
        # By the options and the function's id. Each has the function too, so that its id is not used again.
        self._shortcuts: dict[tuple[str, int], tuple[FutureJob, Fingerprint, object, object]] = {}

    def submit(self, options: tuple[str, _native.Options], function: Callable[..., Any], payload: bytes) -> Future[Any]:
        if shortcut := self._shortcuts.get((options[0], id(function))):
            job, looks, modules, _ = shortcut
            for look, seen in looks:
                if look() is not seen:
                    break
            else:
                if modules == _sources.version() and (future := job.submit(payload)):
                    return future
        while not (future := self._job_for(options, function).submit(payload)):
            pass
        return future

    def _job_for(self, options: tuple[str, _native.Options], function: Callable[..., Any]) -> FutureJob:
        looks, pickled = fingerprint(function), dumps_function(function)
        key = (options[0], _sources.code_for(pickled).digest, pickled)
        with self._lock:
            job = self._jobs.pop(key, None)
            self._bytes -= len(pickled) if job else 0
            if not job or not job.is_open:
                job = self._session.open(FutureJob, options[1], pickled)
            self._make_room()
            self._jobs[key] = job
            self._bytes += len(pickled)
            if looks is not None:
                self._shortcuts[options[0], id(function)] = (job, looks, _sources.version(), function)
        return job

    def _make_room(self) -> None:
        while len(self._jobs) >= _KEPT_JOBS or self._bytes > _KEPT_BYTES:
            oldest = next(iter(self._jobs))
            self._bytes -= len(oldest[2])
            self._jobs.pop(oldest).retire()
        if len(self._shortcuts) >= 2 * _KEPT_JOBS or not self._jobs:
            self._shortcuts.clear()
