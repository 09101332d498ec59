"""Feeds the items of a `map` to its job."""

import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from functools import partial
from itertools import islice
from typing import Any

from ._jobs import MapJob, Payload
from ._session import Session

# Arguments are sent on once there are this many bytes of them.
_BATCH_BYTES = 32 << 10

# Takes the arguments of each call. Returns the job and the payloads.
Start = Callable[[Iterator[tuple[Any, ...]]], tuple[MapJob, Iterator[Payload]]]


def check(buffersize: int | None) -> None:
    if buffersize is not None and buffersize < 1:
        raise ValueError("buffersize must be None or > 0")


def run(
    session: Session, start: Start, iterables: Sequence[Iterable[Any]], timeout: float | None, buffersize: int | None
) -> Iterator[Any]:
    check(buffersize)
    deadline = None if timeout is None else time.monotonic() + timeout
    job, payloads = start(zip(*iterables, strict=False))
    # An iterator may block for any length of time, so its items are sent one by one and not in batches.
    batch_bytes = _BATCH_BYTES if all(isinstance(items, Sized) for items in iterables) else 0
    try:
        _feed(session, job, payloads, buffersize, batch_bytes)
    except BaseException:
        job.abort(None)
        raise
    if not buffersize:
        return job.results(deadline, None)
    results = job.results(deadline, partial(_feed, session, job, payloads, 1, 0))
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
