"""A worker process: runs the functions that its agent hands it, one at a time."""

import atexit
import builtins
import gc
import importlib
import io
import os
import pickle
import site
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn

from . import _environment, _native
from ._code import importer, imports, namespace
from ._code.context import Context
from ._code.names import SCRIPT, SCRIPT_NAMES
from ._code.pickling import dumps, dumps_fully
from ._errors import from_failure
from ._native import PAYLOAD_BYTES, VERSION, LargePickle, loads
from ._streams import Streams

# How much is kept of each end of a traceback. The text of an exception can have all of a large argument in it.
_TRACEBACK_END = 100_000

_Pickle = bytes | LargePickle
_Call = tuple[Callable[..., object], tuple[object, ...], dict[str, object] | None]


def _site_versions() -> dict[str, int]:
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return {folder: os.stat(folder).st_mtime_ns for folder in folders if os.path.isdir(folder) and folder in sys.path}


class _Runner:
    def __init__(self, worker: _native.Worker) -> None:
        self._worker = worker
        # Each job's context, which is unpickled with its first task so that a failure has a task to go with.
        self.jobs: dict[int, Any] = {}
        self._home = os.getcwd()
        self._directory = ""
        self._site_versions = _site_versions()
        self._context: Context | None = None
        self._function: Callable[..., object] | None = None

    def _see_new_packages(self) -> None:
        """Rescans `site-packages`, since a spare interpreter may have started before a package was installed."""
        importlib.invalidate_caches()
        for folder, version in _site_versions().items():
            if self._site_versions.get(folder) != version:
                site.addsitedir(folder)

    def _enter(self, context: Context) -> None:
        self._context = self._function = None
        if not importer.installed:
            self._see_new_packages()
        if context.directory != self._directory:
            # On a node that does not have the caller's directory, tasks start in the agent's.
            self._directory = context.directory if os.path.isdir(context.directory) else self._home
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

    def run(self, job: int, payload: _Pickle) -> tuple[bytes, str | None]:
        context = self.jobs[job]
        try:
            function, args, kwargs = (
                self._load(context, payload) if type(context) is Context else self._load_first(job, payload)
            )
            result = function(*args, **kwargs) if kwargs else function(*args)
        except BaseException as error:
            return _raised(error)
        try:
            value = dumps(result, True)[0]
            if len(value) > PAYLOAD_BYTES:
                return b"", f"the task's result has {len(value)} bytes, and the limit is {PAYLOAD_BYTES}"
            return value, None
        except Exception as error:
            return b"", f"the task's result cannot be pickled:\n{_describe(error)}"
        except BaseException as error:
            return _raised(error)


def _raised(error: BaseException) -> tuple[bytes, str]:
    text = _describe(error)
    try:
        value = pickle.dumps((text, dumps_fully(error, is_result=True)[0]))
    except Exception as problem:
        return b"", f"the task's exception cannot be pickled ({problem!r}). It was:\n{text}"
    if len(value) > PAYLOAD_BYTES:
        return b"", f"the task's exception has {len(value)} bytes, and the limit is {PAYLOAD_BYTES}. It was:\n{text}"
    return value, text


def _describe(error: BaseException) -> str:
    import traceback

    below_worker = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, below_worker))
    if len(text) > 2 * _TRACEBACK_END:
        text = (
            f"{text[:_TRACEBACK_END]}\n[{len(text) - 2 * _TRACEBACK_END} characters left out]\n{text[-_TRACEBACK_END:]}"
        )
    # Lone surrogates, as from a file name that is not UTF-8, cannot be sent as they are.
    return text.rstrip().encode(errors="backslashreplace").decode()


def _exit_forked_child(value: bytes, error: str | None) -> NoReturn:
    """Exits a forked child that has returned from the task, so that it does not report its parent's result."""
    raised = from_failure("Failed", error, value) if error is not None else SystemExit(0)
    if isinstance(raised, SystemExit) and isinstance(raised.code, int | None):
        os._exit(raised.code or 0)
    print(error, file=sys.stderr, flush=True)
    os._exit(1)


def _flush_files() -> None:
    """Flushes every open file. In a cycle of references, Python's exit may close a raw file before its buffer."""
    for file in gc.get_objects():
        if issubclass(type(file), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with suppress(OSError, ValueError):
                file.flush()


def main() -> None:
    worker = _native.Worker()
    runner, streams = _Runner(worker), Streams(worker.restore_outputs)
    _environment.take_over()
    script = ModuleType(SCRIPT)
    # C code that imports a module looks for this in its caller's globals.
    vars(script)["__builtins__"] = builtins
    sys.modules.update(dict.fromkeys(SCRIPT_NAMES, script))
    imports.observers.insert(0, namespace.observe_import)
    atexit.register(_flush_files)
    forks: list[None] = []
    os.register_at_fork(after_in_child=lambda: forks.append(None))
    while task := worker.next(runner.jobs):
        value, error = runner.run(*task)
        streams.reset()
        if forks:
            _exit_forked_child(value, error)
        worker.finish(value, error)
        del task, value
