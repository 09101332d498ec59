"""Keeps a job open for each function that is submitted, so that it travels once and its tasks can be pipelined."""

import threading
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from . import _native
from ._code import context, sources
from ._code.names import SCRIPT, Key, script_globals
from ._future import Future
from ._jobs import FutureJob, Payload
from ._options import Options
from ._session import Session

_KEPT_JOBS = 64
# These limit the open jobs' contexts, which workers hold too. Functions get less, as a large one is often used once.
_KEPT_BYTES = 64 << 20
_KEPT_FUNCTION_BYTES = 16 << 20


class _Kept(NamedTuple):
    job: FutureJob
    bytes: int
    function_bytes: int


def _definitions_in(captured: context.Context, function: object) -> frozenset[Key]:
    """A function seldom returns itself, and leaving it out keeps the data that it uses away from later tasks."""
    script = script_globals()
    values = {key: script.get(key[1]) for key in captured.globals.bindings if key[0] == SCRIPT}
    return frozenset(key for key, it in values.items() if isinstance(it, type | FunctionType) and it is not function)


class Functions:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._lock = threading.Lock()
        # The open jobs are keyed by their options and context. The oldest comes first.
        self._jobs: dict[object, _Kept] = {}
        self._bytes = self._function_bytes = 0
        self._submitted: WeakValueDictionary[int, object] = WeakValueDictionary()
        # Saves pickling a function that has not changed. The watch holds the function, so its id is not used again.
        self._unchanged: dict[tuple[str, int, frozenset[Key]], tuple[FutureJob, _native.Watch, object]] = {}

    def submit(
        self, options: Options, function: Callable[..., Any], payload: Payload, keys: frozenset[Key]
    ) -> Future[Any]:
        if known := self._unchanged.get((options.key, id(function), keys)):
            job, watch, modules = known
            if watch.is_current() and modules == sources.version() and (future := job.submit(payload)):
                return future
        while not (future := self._job_for(options, function, keys).submit(payload)):
            pass
        return future

    def _job_for(self, options: Options, function: Callable[..., Any], keys: frozenset[Key]) -> FutureJob:
        # A watch pays off only for a function that is submitted again.
        is_repeated = self._submitted.get(id(function)) is function
        captured, watch = (context.capture_watched if is_repeated else context.capture)(function, keys)
        identity = (options.key, captured.identity())
        # This happens outside the lock, which a future's callback may need.
        self._session.wait_for_room(0 if identity in self._jobs else captured.size())
        with self._lock:
            kept = self._remove(identity) if identity in self._jobs else None
            if not kept or not kept.job.is_open:
                self._make_room()
                job = self._session.open(FutureJob, options, captured, function)
                job.definitions = _definitions_in(captured, function)
                kept = _Kept(job, captured.size(), captured.function_size())
            self._jobs[identity] = kept
            self._bytes += kept.bytes
            self._function_bytes += kept.function_bytes
            # A few callables allow no weak reference, and are pickled for each task.
            with suppress(TypeError):
                self._submitted[id(function)] = function
            if is_repeated and watch.is_complete:
                if len(self._unchanged) >= 2 * _KEPT_JOBS:
                    self._unchanged.clear()
                self._unchanged[options.key, id(function), keys] = (kept.job, watch, sources.version())
        return kept.job

    def _remove(self, identity: object) -> _Kept:
        kept = self._jobs.pop(identity)
        self._bytes -= kept.bytes
        self._function_bytes -= kept.function_bytes
        return kept

    def _make_room(self) -> None:
        while len(self._jobs) >= _KEPT_JOBS or self._bytes > _KEPT_BYTES or self._function_bytes > _KEPT_FUNCTION_BYTES:
            oldest = self._remove(next(iter(self._jobs)))
            oldest.job.retire()
            if oldest.function_bytes * _KEPT_JOBS > _KEPT_FUNCTION_BYTES:
                # The caches are cleared, since they would keep this large function in memory.
                self._unchanged.clear()
