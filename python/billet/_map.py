"""Feeds the items of a `map` to its job, or to an actor's calls."""

import concurrent.futures
import queue
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from functools import partial
from itertools import islice
from typing import Any

from ._future import Future
from ._jobs import Payload
from ._map_job import MapJob, MapOptions
from ._session import Session

# Arguments are sent on once there are this many bytes of them.
_BATCH_BYTES = 32 << 10

# Takes the arguments of each call. Returns the job and the payloads.
Start = Callable[[Iterator[tuple[Any, ...]]], tuple[MapJob, Iterator[Payload]]]


def run(session: Session, start: Start, iterables: Sequence[Iterable[Any]], options: MapOptions) -> Iterator[Any]:
    job, payloads = start(zip(*iterables, strict=False))
    job.is_ordered = options.ordered
    # An iterator may block for any length of time, so its items are sent one by one and not in batches.
    batch_bytes = _BATCH_BYTES if all(isinstance(items, Sized) for items in iterables) else 0
    try:
        _feed(session, job, payloads, options.buffersize, batch_bytes)
    except BaseException:
        job.abort(None)
        raise
    if not options.buffersize:
        return job.results(options, None)
    results = job.results(options, partial(_feed, session, job, payloads, 1, 0))
    # A generator that is never started does not run its `finally`, so a finalizer ends the submitting.
    weakref.finalize(results, job.finish_submitting)
    return results


def _feed(session: Session, job: MapJob, payloads: Iterator[Payload], count: int | None, batch_bytes: int) -> None:
    before, size = job.submitted, 0
    batch: list[bytes] = []
    for payload in islice(payloads, count):
        if not isinstance(payload, bytes):
            session.wait_for_room(size + len(payload))
            job.submit(batch)
            job.submit_with_inputs(payload)
            batch, size = [], 0
            continue
        batch.append(payload)
        size += len(payload)
        if size > batch_bytes:
            session.wait_for_room(size)
            job.submit(batch)
            batch, size = [], 0
    job.submit(batch)
    if job.submitted - before != count:
        job.finish_submitting()


def with_futures(
    call: Callable[..., Future[Any]], iterables: Sequence[Iterable[Any]], options: MapOptions
) -> Iterator[Any]:
    """Leaving the iterator early cancels the calls that have not started."""
    calls = zip(*iterables, strict=False)
    unread: dict[Future[Any], None] = {}
    # The futures, in the order in which their results are given out.
    due: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def submit(count: int | None) -> None:
        for args in islice(calls, count):
            unread[future := call(*args)] = None
            if options.ordered:
                due.put(future)
            else:
                future.add_done_callback(due.put)

    def results() -> Iterator[Any]:
        try:
            while unread:
                future = _next_due(due, options)
                result = _outcome(future, options)
                del unread[future]
                submit(1)
                yield result
        finally:
            for future in reversed(unread):
                if job := vars(future).get("_job"):
                    job.cancel_unstarted([future._index])

    submit(options.buffersize)
    return results()


def _next_due(due: "queue.SimpleQueue[Future[Any]]", options: MapOptions) -> Future[Any]:
    try:
        return due.get(timeout=options.time_left())
    except queue.Empty:
        raise concurrent.futures.TimeoutError from None


def _outcome(future: Future[Any], options: MapOptions) -> Any:
    error = future.exception(options.time_left()) if options.return_exceptions else None
    return error if isinstance(error, Exception) else future.result(options.time_left())
