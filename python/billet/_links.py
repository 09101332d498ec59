"""A connection's way to one actor. All of its handles to that actor share it, so their calls are in one order."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

from . import _inputs, _map
from ._calls import CallJob
from ._code.arguments import CallExtras, Known
from ._deadlines import Deadlines
from ._future import Future
from ._jobs import FutureJob, Job, Payload
from ._map_job import MapJob, MapOptions
from ._session import Session

if TYPE_CHECKING:
    from ._native import _Actor

J = TypeVar("J", bound=Job)

# A connection keeps this many idle links open, so that a handle that comes with each task is not opened each time.
_KEPT_LINKS = 256

_lock = threading.RLock()


class Link:
    def __init__(self, session: Session, actor: "_Actor", known: Known | None) -> None:
        self.session, self.actor = session, actor
        self.pack = partial(_inputs.pack_with, session, CallExtras(known).add_to)
        self.is_open = True
        self._is_pool = actor["pool_size"] is not None
        self._is_gang = actor["gang_size"] is not None
        self._deadlines = Deadlines(actor["timeout"]) if actor["timeout"] else None
        self._calls = None if self._is_pool else self._open(CallJob, session.owner.open_handle, actor["id"])
        # A pool has a job for each method.
        self._jobs: dict[str, FutureJob] = {}

    def _open(self, make: Callable[[Any, Callable[[Job], None]], J], open: Callable[..., object], *args: object) -> J:
        job = self.session.add(make, lambda: open(*args))
        job.actor, job.has_deadlines = self.actor["id"], self._deadlines is not None
        return job

    def _open_method(self, make: Callable[[Any, Callable[[Job], None]], J], method: str) -> J:
        retries = self.actor["retries"], self.actor["retry_failed"]
        return self._open(make, self.session.owner.open_method, self.actor["id"], method, *retries)

    def submit(self, method: str, payload: Payload | list[Payload], rank: int | None) -> Future[Any] | None:
        """Returns `None` if the link has been closed."""
        self.session.wait_for_room(sum(map(len, payload)) if isinstance(payload, list) else len(payload))
        if self._calls:
            future = self._calls.submit(method, payload, rank, self._is_gang and rank is None)
        else:
            assert not isinstance(payload, list)
            while not (job := self._jobs.get(method)) or not (future := job.submit(payload)):
                with _lock:
                    if not self.is_open:
                        return None
                    if self._jobs.get(method) is job:
                        self._jobs[method] = self._open_method(FutureJob, method)
        if self._deadlines and future:
            self._deadlines.add(future)
        return future

    def stream(self, method: str, payload: Payload, rank: int | None) -> Iterator[Any] | None:
        if not self._calls:
            raise TypeError("a pool cannot stream, since its calls may be retried; return a list instead")
        if self._is_gang and rank is None:
            raise TypeError(f"a stream comes from one rank, as in ranks[0].{method}.stream(...)")
        return self._calls.stream(method, payload, rank, self.actor["timeout"])

    def can_map_without_futures(self) -> bool:
        return self._is_pool and not self._deadlines

    def map(self, method: str, iterables: Sequence[Iterable[Any]], options: MapOptions) -> Iterator[Any]:
        def start(calls: Iterator[tuple[Any, ...]]) -> tuple[MapJob, Iterator[Payload]]:
            return self._open_method(MapJob, method), map(self.pack, calls)

        return _map.run(self.session, start, iterables, options)

    def finish(self) -> None:
        """Ends this connection's streams from the actor, and waits for its other calls."""
        if self._calls:
            self._calls.cancel_streams()
        self.session.wait_until_idle([job for job in self.session.jobs() if job.actor == self.actor["id"]])

    def close_if_idle(self) -> bool:
        if not self._calls or self._calls.close_if_idle():
            self.is_open = False
            for job in self._jobs.values():
                job.retire()
        return not self.is_open


def link_to(session: Session, id: str, known: Known | None = None, actor: "_Actor | None" = None) -> Link:
    """`actor` saves asking the server about it."""
    links: dict[str, Link] = session.links
    link = links.get(id)
    actor = actor or (link.actor if link else session.client.actor(id, "", 0))
    with _lock:
        link = links.pop(id, None)
        links[id] = link = link if link and link.is_open else Link(session, actor, known)
        for oldest in list(islice(links, max(0, min(2, len(links) - _KEPT_LINKS)))):
            # A busy link goes to the back.
            if not (kept := links.pop(oldest)).close_if_idle():
                links[oldest] = kept
    return link
