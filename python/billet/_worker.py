"""A worker process: runs the functions that its agent hands it, one at a time."""

import io
import os
import pickle
import sys
from typing import Any, NoReturn

from . import _importer, _native
from ._classes import load_with_definitions
from ._errors import from_failure
from ._native import PAYLOAD_BYTES, LargePickle, loads
from ._pickling import dumps

# How much is kept of each end of a traceback. The text of an exception can have all of a large argument in it.
_TRACEBACK_END = 100_000

_Call = tuple[tuple[object, ...], dict[str, object] | None]


def _arguments(payload: bytes | LargePickle) -> _Call:
    """A gang's ranks have no payload."""
    call: _Call = loads(payload) if payload else ((), None)
    return call


def _prepare(worker: _native.Worker, jobs: dict[int, Any], job: int, payload: bytes | LargePickle) -> _Call:
    """Unpickles the function with the job's first task, so that a failure has a task to go with."""
    worker.set_preparing(True)
    try:
        digest, archive, pickled = loads(jobs[job])
        _importer.install(_importer.Code(digest, archive))
        jobs[job] = load_with_definitions(pickled)
        return _arguments(payload)
    finally:
        worker.set_preparing(False)


def _run(
    worker: _native.Worker, jobs: dict[int, Any], job: int, payload: bytes | LargePickle
) -> tuple[bytes, str | None]:
    try:
        args, kwargs = _arguments(payload) if type(jobs[job]) is tuple else _prepare(worker, jobs, job, payload)
        function, definitions = jobs[job]
        for definition in definitions:
            definition.apply()
        result = function(*args, **kwargs) if kwargs else function(*args)
    except BaseException as error:
        return _raised(error)
    try:
        value = dumps(result, is_result=True)
        if len(value) > PAYLOAD_BYTES:
            return b"", f"the task's result has {len(value)} bytes, and the limit is {PAYLOAD_BYTES}"
        return value, None
    except Exception as error:
        return b"", f"the task's result cannot be pickled:\n{_describe(error)}"


def _raised(error: BaseException) -> tuple[bytes, str]:
    text = _describe(error)
    try:
        value = pickle.dumps((text, dumps(error, is_result=True)))
    except Exception as problem:
        return b"", f"the task's exception cannot be pickled ({problem!r}). It was:\n{text}"
    return value if len(value) <= PAYLOAD_BYTES else b"", text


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
    """A child that a task forked has come back from it, and would go on to answer for its parent."""
    raised = from_failure("Failed", error, value) if error else SystemExit(0)
    if isinstance(raised, SystemExit) and isinstance(raised.code, int | None):
        os._exit(raised.code or 0)
    print(error, file=sys.stderr, flush=True)
    os._exit(1)


def main() -> None:
    worker = _native.Worker()
    streams = [stream for stream in (sys.stdout, sys.stderr) if isinstance(stream, io.TextIOWrapper)]
    for stream in streams:
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    jobs: dict[int, Any] = {}
    forks: list[None] = []
    os.register_at_fork(after_in_child=lambda: forks.append(None))
    while task := worker.next(jobs):
        value, error = _run(worker, jobs, *task)
        for stream in streams:
            if not stream.closed:
                stream.flush()
        if forks:
            _exit_forked_child(value, error)
        worker.finish(value, error)
        del task, value
