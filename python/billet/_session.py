"""One connection as an owner: its open jobs, and the thread that hands out their results."""

import atexit
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NoReturn, TypeVar

from . import _environment, _errors, _native, _progress
from ._code import importer, snapshot
from ._code.context import Context
from ._code.pickling import dumps
from ._errors import logger
from ._future import Pickle
from ._jobs import Job, callback_threads
from ._options import Options

J = TypeVar("J", bound=Job)
# The index, the kind, the message, the value, and the node, attempt and rank.
_Failure = tuple[int, str, str, Pickle, Any]

# With this much waiting for the server's credit, a caller that has more to submit waits too.
_BACKLOG_BYTES = 64 << 20
# The backlog is checked each time that this many more bytes have been submitted. Each task counts for a few more.
_UNCHECKED_BYTES = 64 << 10
_TASK_BYTES = 64


class Session:
    def __init__(self, client: _native.Client, local: _native.Local | None = None, *, name: str = "") -> None:
        self.client = client
        self.owner = client.owner(name)
        self._local = local
        # The folder here that the nodes have a copy of. In a task, it is the task's own copy.
        self.uploaded = None if local else os.environ.get("BILLET_UPLOAD_DIR")
        self._jobs: dict[int, Job] = {}
        # Its links to actors, by their ids. The one that was looked up last comes last.
        self.links: dict[str, Any] = {}
        self._changed = threading.Condition()
        # Why no more jobs can be opened, once that is so.
        self.refusal: BaseException | None = None
        self.is_inherited = False
        self._is_closing = False
        self._unchecked_bytes = 0
        self._thread = threading.Thread(target=self._hand_out_events, name="billet", daemon=True)
        self._thread.start()
        _open_sessions.add(self)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a connection cannot travel; call billet.connect() inside the task")

    def open(
        self,
        make: Callable[[_native.Job, Callable[[Job], None]], J],
        options: Options,
        context: Context,
        called: object,
        gang: tuple[int, str] | None = None,
    ) -> J:
        # A large function is a value of its own, so that each task can map it anew.
        function = context.function_parts().whole_if_small()
        stored = None
        if not isinstance(function, bytes):
            function = bytes(stored := self.owner.store(function))
        pickled = dumps(options.complete(context).with_function(function), is_result=True)[0].whole_if_small()
        # Each initializer gets workers of its own, as each generation of the code does.
        code_and_name = context.code.generation + options.initializer_digest, _name_of(called)
        return self.add(make, lambda: self.owner.open(options.native, pickled, stored, code_and_name, gang))

    def add(self, make: Callable[[Any, Callable[[Job], None]], J], open_native: Callable[[], object]) -> J:
        with self._changed:
            if self.refusal:
                raise self.refusal.with_traceback(None)
            job = make(open_native(), self._forget)
            self._jobs[job.native.id] = job
        return job

    def _forget(self, job: Job) -> None:
        job.native.close()
        self._jobs.pop(job.native.id, None)

    def has(self, job: Job) -> bool:
        return self._jobs.get(job.native.id) is job

    def jobs(self) -> list[Job]:
        return list(self._jobs.values())

    def wait_for_room(self, size: int) -> None:
        """Blocks a caller that is about to submit this many bytes, while too much waits for the server's credit."""
        self._unchecked_bytes += size + _TASK_BYTES
        if self._unchecked_bytes < _UNCHECKED_BYTES:
            return
        self._unchecked_bytes = 0
        self.wait_while(partial(self.owner.has_backlog_of, _BACKLOG_BYTES))

    def wait_while(self, has_backlog: Callable[[], bool]) -> None:
        if self.refusal:
            raise self.refusal.with_traceback(None)
        # A callback must not wait, since its own thread is the one that makes room.
        while has_backlog() and threading.get_ident() not in callback_threads:
            if self.refusal:
                raise self.refusal.with_traceback(None)
            time.sleep(0.002)

    def wait_until_idle(self, jobs: list[Job] | None = None) -> None:
        for job in self.jobs() if jobs is None else jobs:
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
        failures: list[_Failure],
        indexes: list[int],
        values: list[Pickle | list[Pickle]],
        items: list[tuple[int, list[Pickle]]],
        not_cancelled: list[int],
        is_ready: bool,
    ) -> None:
        if prints or waiting:
            _progress.erase()
        for is_stderr, text in prints:
            _print(is_stderr, text)
        with self._changed:
            job = self._jobs.get(id)
        if not job:
            return
        # A cancel or a refused one does not show that the wait is over.
        if waiting or is_ready or indexes or items or prints or any(kind != "Cancelled" for _, kind, *_ in failures):
            job.waiting_reason = waiting[1] if waiting else None
        if waiting:
            logger.log(logging.WARNING if waiting[0] else logging.INFO, "billet: %s", waiting[1])
        if items or not_cancelled:
            job.take_news(items, not_cancelled)
        if failures:
            job.take([index for index, *_ in failures], self._errors_for(job, failures))
        if indexes:
            job.take(indexes, values)
        if not job.unfinished:
            with self._changed:
                self._changed.notify_all()

    def _errors_for(self, job: Job, failures: list[_Failure]) -> list[BaseException]:
        """The calls to an actor whose constructor raised get that exception."""
        constructor: Pickle = b""
        if job.actor and any(kind == "ActorEnded" for _, kind, *_ in failures):
            with suppress(_errors.Error):
                constructor = self.client.actor(job.actor, "", 0)["constructor_value"]
        return [
            _errors.from_failure("Failed", message, constructor)
            if constructor and kind == "ActorEnded"
            else _errors.from_failure(kind, message, value, _errors.Origin(job.describe(index), index, **origin))
            for index, kind, message, value, origin in failures
        ]


def _name_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    named: Any = (
        function if isinstance(function, FunctionType | MethodType | BuiltinFunctionType | type) else type(function)
    )
    name: str = getattr(named, "__qualname__", "")
    return name.rpartition("<locals>.")[2].encode(errors="replace").decode()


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
_own_session: Session | None = None
_own_session_lock = threading.Lock()


def session_for(is_in: Callable[[Session], object], closed: Session | None = None) -> Session:
    """The connection for a handle or a group that came without one, as from a pickle, or whose own is `closed`.

    It is an open one for which `is_in` raises no `Error`, or else one that the process keeps for this purpose. A worker
    always uses the latter, since a task's own connections end with the task.
    """
    global _own_session
    for session in [] if importer.installed else list(_open_sessions):
        with suppress(_errors.Error):
            if not session.refusal and is_in(session):
                return session
    if closed and closed.refusal and closed is not _own_session and not importer.installed:
        # The default address may lead to another cluster.
        raise closed.refusal.with_traceback(None)
    with _own_session_lock:
        if not _own_session or _own_session.refusal:
            _environment.export()
            # It ends with an actor that it is in, and outlives a task.
            given = {"address": None, "is_independent": "BILLET_ACTOR" not in os.environ}
            _own_session = Session(_native.Client(given))
        return _own_session


@atexit.register
def _close_all() -> None:
    for session in list(_open_sessions):
        unfinished = sum(job.unfinished for job in session.jobs())
        if unfinished and not hasattr(sys, "last_value"):
            logger.warning("billet: exiting, which cancels %d unfinished task(s); `with` waits for them", unfinished)
        session.close()


def _disown_all() -> None:
    global _own_session_lock
    _own_session_lock = threading.Lock()
    for session in _open_sessions:
        session.refusal = RuntimeError("this connection belongs to the parent process; call billet.connect() again")
        session.is_inherited = True
    _open_sessions.clear()


os.register_at_fork(after_in_child=_disown_all)
