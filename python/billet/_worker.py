"""A worker process: runs the functions that its agent hands it one at a time, or hosts an actor."""

import atexit
import builtins
import faulthandler
import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from . import _environment, _fork_server, _native
from ._code import importer, imports, namespace
from ._code.context import Context
from ._code.names import SCRIPT, SCRIPT_NAMES
from ._native import VERSION, LargePickle, loads
from ._outcomes import Outcome, exit_forked_child, forks, raised, returned
from ._streams import Streams

_Pickle = bytes | LargePickle
_Call = tuple[Callable[..., object], tuple[object, ...], dict[str, object] | None]


class _Runner:
    def __init__(self, worker: _native.Worker) -> None:
        self._worker = worker
        # Each job's context, which is unpickled with its first task so that a failure has a task to go with.
        self.jobs: dict[int, Any] = {}
        self._home = os.environ.get("BILLET_UPLOAD_DIR") or os.getcwd()
        self._is_initialized = False
        self._directory = ""
        self._context: Context | None = None
        self._function: Callable[..., object] | None = None

    def _enter(self, context: Context) -> None:
        if context.initializer and not self._is_initialized:
            # The task's modules go first, since one may have been reloaded after the initializer was pickled.
            importer.install(context.code)
            self.load_call(context.initializer)()
            self._is_initialized = True
        self._context = self._function = None
        directory = os.path.normpath(os.path.join(self._home, context.directory))
        if directory != self._directory:
            # On a node that does not have the caller's directory, tasks start in the agent's.
            self._directory = directory if os.path.isdir(directory) else self._home
            self._worker.set_directory(os.fsencode(self._directory))
        if os.environ.get("PWD") != self._directory:
            os.environ["PWD"] = self._directory
        sys.argv = list(context.argv)
        importer.install(context.code)
        namespace.use(context.globals)
        self._function = loads(context.function) if context.is_reusable else None
        self._context = context

    def _load(self, context: Context, payload: _Pickle) -> _Call:
        if context is not self._context:
            self._enter(context)
        function = loads(context.function) if self._function is None else self._function
        # A gang's ranks have no payload.
        args, kwargs = loads(payload) if payload else ((), None)
        return function, args, kwargs

    def _load_first(self, job: int, payload: _Pickle) -> _Call:
        """Loads a job's context and first task. The imports that this needs do not count toward the task's time-out."""
        self._worker.set_preparing(True)
        try:
            context = loads(self.jobs[job])
            if type(context) is not Context:
                raise RuntimeError(f"the caller has an older billet than this node's {VERSION}; upgrade it")
            self.jobs[job] = context
            return self._load(context, payload)
        finally:
            self._worker.set_preparing(False)

    def run(self, job: int, payload: _Pickle) -> Outcome:
        context = self.jobs[job]
        try:
            function, args, kwargs = (
                self._load(context, payload) if type(context) is Context else self._load_first(job, payload)
            )
            result = function(*args, **kwargs) if kwargs else function(*args)
        except BaseException as error:
            return raised(error)
        return returned(result)

    def load_call(self, context: _Pickle) -> "partial[Any]":
        """Returns an actor's class or an initializer, with its arguments."""
        self._enter(entered := loads(context))
        construct: partial[Any] = loads(entered.function)
        return construct


def _flush_files() -> None:
    """Flushes every open file. In a cycle of references, Python's exit may close a raw file before its buffer."""
    for file in gc.get_objects():
        if issubclass(type(file), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with suppress(OSError, ValueError):
                file.flush()


def _offer_stacks() -> None:
    """`faulthandler` needs no GIL, so it works while a task holds that, or waits in C code."""
    with suppress(KeyError, OSError):
        path = os.path.join(os.environ["BILLET_STACKS"], str(os.getpid()))
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
        faulthandler.register(signal.SIGURG, file)
        faulthandler.enable(file)
        # The crash of a task's child is not the worker's.
        os.register_at_fork(after_in_child=faulthandler.disable)


def main() -> None:
    if sys.argv[1:] == ["fork-server"]:
        _fork_server.serve()
    worker = _native.Worker()
    _offer_stacks()
    runner, streams = _Runner(worker), Streams(worker.restore_outputs)
    _environment.take_over()
    if upload := os.environ.get("BILLET_UPLOAD_DIR"):
        sys.path.append(upload)
    script = ModuleType(SCRIPT)
    # C code that imports a module looks for this in its caller's globals.
    vars(script)["__builtins__"] = builtins
    sys.modules.update(dict.fromkeys(SCRIPT_NAMES, script))
    imports.observers.insert(0, namespace.observe_import)
    atexit.register(_flush_files)
    os.register_at_fork(after_in_child=lambda: forks.append(None))
    while task := worker.next(runner.jobs):
        work, payload = task
        if not isinstance(work, int):
            from ._hosting import host

            return host(work, partial(runner.load_call, payload))
        value, error = runner.run(work, payload)
        streams.reset()
        if forks:
            exit_forked_child(value, error)
        worker.finish(value, error)
        del task, payload, value
