"""One connection as an owner: its open jobs, and the thread that hands out their results."""

import atexit
import logging
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from . import _errors, _native
from ._code import snapshot
from ._code.context import Context
from ._errors import logger
from ._jobs import Job, callback_threads

J = TypeVar("J", bound=Job)

# With this much waiting for the server's credit, a caller that has more to submit waits too.
_BACKLOG_BYTES = 64 << 20
# The backlog is checked each time that this many more bytes have been submitted. Each task counts for a few more.
_UNCHECKED_BYTES = 64 << 10
_TASK_BYTES = 64


class Session:
    def __init__(self, client: _native.Client, local: _native.Local | None = None) -> None:
        self.client = client
        self.owner = client.owner()
        self._local = local
        self._jobs: dict[int, Job] = {}
        self._changed = threading.Condition()
        # Why no more jobs can be opened, once that is so.
        self.refusal: BaseException | None = None
        self.is_inherited = False
        self._is_closing = False
        self._unchecked_bytes = 0
        self._thread = threading.Thread(target=self._hand_out_events, name="billet", daemon=True)
        self._thread.start()
        _open_sessions.add(self)

    def open(
        self,
        make: Callable[[_native.Job, Callable[[Job], None]], J],
        options: _native.Options,
        context: Context,
        gang: tuple[int, str] | None = None,
    ) -> J:
        pickled = pickle.dumps(context, pickle.HIGHEST_PROTOCOL)
        with self._changed:
            if self.refusal:
                raise self.refusal.with_traceback(None)
            job = make(self.owner.open(options, pickled, context.code.generation, gang), self._forget)
            self._jobs[job.native.id] = job
        return job

    def _forget(self, job: Job) -> None:
        job.native.close()
        self._jobs.pop(job.native.id, None)

    def jobs(self) -> list[Job]:
        return list(self._jobs.values())

    def wait_for_room(self, size: int) -> None:
        """Blocks a caller that is about to submit this many bytes, while too much waits for the server's credit."""
        self._unchecked_bytes += size + _TASK_BYTES
        if self._unchecked_bytes < _UNCHECKED_BYTES:
            return
        self._unchecked_bytes = 0
        if self.refusal:
            raise self.refusal.with_traceback(None)
        # A callback must not wait, since its own thread is the one that makes room.
        while self.owner.has_backlog_of(_BACKLOG_BYTES) and threading.get_ident() not in callback_threads:
            if self.refusal:
                raise self.refusal.with_traceback(None)
            time.sleep(0.002)

    def wait_until_idle(self) -> None:
        for job in self.jobs():
            with self._changed:
                # A cancel on another thread does not notify, which keeps cancelling cheap.
                while job.unfinished and job.native.id in self._jobs:
                    self._changed.wait(0.05)

    def close(self) -> None:
        """Cancels what is unfinished, and returns once the server has ended this owner."""
        self._is_closing = True
        self.refuse(RuntimeError("cannot schedule new futures after shutdown"))
        try:
            self.owner.close()
            if threading.current_thread() is not self._thread:
                self._thread.join()
        finally:
            if self._local:
                self._local.close()
        _open_sessions.discard(self)
        if not _open_sessions:
            snapshot.forget()

    def refuse(self, refusal: BaseException) -> None:
        with self._changed:
            self.refusal = self.refusal or refusal

    def _hand_out_events(self) -> None:
        callback_threads.add(threading.get_ident())
        try:
            while True:
                self._hand_out(**self.owner.events())
        except BaseException as error:
            self.refuse(error)
            for job in self.jobs():
                job.abort(None if self._is_closing else error)
            if not self._local:
                self.owner.close()
                _open_sessions.discard(self)
        finally:
            callback_threads.discard(threading.get_ident())

    def _hand_out(
        self,
        id: int,
        prints: list[tuple[bool, str]],
        waiting: tuple[bool, str] | None,
        failures: list[tuple[int, str, str, bytes | _native.LargePickle]],
        indexes: list[int],
        values: list[bytes | _native.LargePickle],
    ) -> None:
        for is_stderr, text in prints:
            _print(is_stderr, text)
        with self._changed:
            job = self._jobs.get(id)
        if not job:
            return
        job.waiting_reason = waiting[1] if waiting else None
        if waiting:
            logger.log(logging.WARNING if waiting[0] else logging.INFO, "billet: %s", waiting[1])
        if failures:
            job.take([index for index, *_ in failures], [_errors.from_failure(*failure[1:]) for failure in failures])
        if indexes:
            job.take(indexes, values)
        if not job.unfinished:
            with self._changed:
                self._changed.notify_all()


def _print(is_stderr: bool, text: str) -> None:
    stream = sys.stderr if is_stderr else sys.stdout
    if stream is None:
        return
    # If the stream is closed, the text is dropped, so that the results still arrive.
    with suppress(OSError, ValueError):
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        getattr(stream, "flush", lambda: None)()


_open_sessions: set[Session] = set()


@atexit.register
def _close_all() -> None:
    for session in list(_open_sessions):
        unfinished = sum(job.unfinished for job in session.jobs())
        if unfinished and not hasattr(sys, "last_value"):
            logger.warning("billet: exiting, which cancels %d unfinished task(s); `with` waits for them", unfinished)
        session.close()


def _disown_all() -> None:
    for session in _open_sessions:
        session.refusal = RuntimeError("this connection belongs to the parent process; call billet.connect() again")
        session.is_inherited = True
    _open_sessions.clear()


os.register_at_fork(after_in_child=_disown_all)
