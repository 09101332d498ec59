"""Handles to actors, and the functions that take one."""

import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar

from . import _native
from ._code.arguments import Known, digest
from ._code.context import capture
from ._code.parts import wait_for
from ._code.pickling import NO_KEYS
from ._errors import Error, TaskError, logger
from ._future import Future
from ._jobs import callback_threads
from ._links import Link, link_to
from ._map import with_futures
from ._map_job import MapOptions
from ._methods import APPLY, is_async, methods_of
from ._options import Options, pickle_whole
from ._session import Session, session_for

if TYPE_CHECKING:
    from ._native import _Actor

T = TypeVar("T")
Outcome = Literal["CREATED", "EXISTING"]

_ASYNC_CONCURRENCY = 1000
# A wait for an actor's end asks again after this many seconds. `close` then says once why it waits.
_WAIT_SECONDS = 10.0


class _Target:
    """An actor, or one rank of it, and the link by which this process reaches it."""

    def __init__(self, id: str, rank: int | None, known: Known | None, link: Link | None = None) -> None:
        self.id, self.rank, self.known, self._link = id, rank, known, link
        self.outcome: Outcome | None = None

    def link(self) -> Link:
        link = self._link
        if link and link.is_open and not link.session.refusal:
            return link
        # A handle can outlive the connection that it came from, as when a worker keeps one in a global.
        last = link.session if link else None
        session = last if last and not last.refusal else session_for(self._is_in, last)
        self._link = link_to(session, self.id, self.known, link.actor if link else None)
        return self._link

    def has_ended_with_connection(self) -> bool:
        return self._link is not None and self._link.session.refusal is not None and self._link.actor["is_owned"]

    def _is_in(self, session: Session) -> object:
        return self.id in session.links or session.client.actor(self.id, "", 0)

    def send(self, send: Callable[[Link], T | None]) -> T:
        """`send` returns `None` if the link has been closed meanwhile, and is then called with a new one."""
        while (sent := send(link := self.link())) is None:
            link.is_open = False
        return sent

    def submit(self, method: str, args: tuple[object, ...], kwargs: dict[str, object] | None) -> Future[Any]:
        return self.send(lambda link: link.submit(method, link.pack(args, kwargs), self.rank))


class Method:
    """A method of an actor. Calling it returns a future, whose result for a gang is a list in the order of the ranks."""

    def __init__(self, target: _Target, name: str) -> None:
        self._target, self._name = target, name

    def __repr__(self) -> str:
        return f"<method {self._name} of {self._target.id}>"

    def __call__(self, /, *args: object, **kwargs: object) -> Future[Any]:
        return self._target.submit(self._name, args, kwargs or None)

    def __getattr__(self, name: str) -> NoReturn:
        hint = f"; {self._name}(...) itself makes the call, and returns a future" if name == "remote" else ""
        raise AttributeError(f"an actor's method has no attribute {name!r}{hint}", name=name, obj=self)

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (Actor(self._target), self._name)

    def stream(self, /, *args: object, **kwargs: object) -> Iterator[Any]:
        """Yields a generator method's items as they are made. Closing or dropping the iterator ends the generator."""
        return self._target.send(lambda link: link.stream(self._name, link.pack(args, kwargs), self._target.rank))

    def map(
        self,
        *iterables: Iterable[Any],
        timeout: float | None = None,
        buffersize: int | None = None,
        ordered: bool = True,
        return_exceptions: bool = False,
    ) -> Iterator[Any]:
        """As `Executor.map`, with a call for each item."""
        link = self._target.link()
        options = MapOptions.of(timeout, buffersize, ordered=ordered, return_exceptions=return_exceptions)
        if link.can_map_without_futures():
            return link.map(self._name, iterables, options)
        return with_futures(self, iterables, options)

    def each(self, /, *iterables: Iterable[Any], **kwargs: object) -> Future[list[Any]]:
        """Calls every rank of a gang with its own item of each iterable. All get the same keyword arguments."""
        size = self._target.link().actor["gang_size"]
        if size is None or self._target.rank is not None:
            raise TypeError("each() calls all ranks of a gang; use map() for many calls to one actor or a pool")
        columns = [list(items) for items in iterables]
        if wrong := [len(column) for column in columns or [[]] if len(column) != size]:
            raise ValueError(f"each() needs one item for each of the {size} ranks, and got {wrong[0]}")
        calls = list(zip(*columns, strict=True))
        return self._target.send(lambda link: link.submit(self._name, [link.pack(it, kwargs) for it in calls], None))


class Actor:
    """A handle, which has only the object's own methods. It can be passed anywhere, and dropping it changes nothing.

    Leaving its `with` closes the actor, if the call that returned this handle created it.
    """

    __target: _Target

    def __init__(self, target: _Target) -> None:
        vars(self)["_Actor__target"] = target

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a handle cannot set {name!r}; call a method, or billet.apply(handle, setattr, ...)")

    def __getattr__(self, name: str) -> Method:
        if name.startswith(("__", "_Actor__")) and name != "__call__":
            raise AttributeError(name)
        actor = self.__target.link().actor
        if name not in actor["methods"]:
            raise AttributeError(
                f"the actor's class, {actor['class_name']}, has no method {name!r}; billet.apply reads its attributes",
                name=name,
                obj=self,
            )
        method = vars(self)[name] = Method(self.__target, name)
        return method

    def __dir__(self) -> list[str]:
        return self.__target.link().actor["methods"]

    @property
    def __call__(self) -> Method:
        return self.__getattr__("__call__")

    def __getitem__(self, rank: int) -> "Actor":
        target = self.__target
        link = target.link()
        size = link.actor["gang_size"]
        if size is None or target.rank is not None:
            raise TypeError("only a gang has ranks")
        if not -size <= operator.index(rank) < size:
            raise IndexError(f"there is no rank {rank}: the gang has {size}")
        return Actor(_Target(target.id, operator.index(rank) % size, target.known, link))

    def __repr__(self) -> str:
        id, rank = _identity(self)
        return f"Actor({id!r})" if rank is None else f"Actor({id!r})[{rank}]"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Actor) and _identity(other) == _identity(self)

    def __hash__(self) -> int:
        return hash(_identity(self))

    def __reduce__(self) -> tuple[object, ...]:
        return _from_id, _identity(self)

    def __enter__(self) -> "Actor":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self.__target.outcome != "CREATED" or self.__target.has_ended_with_connection():
            return
        if kind is not None and (not issubclass(kind, Exception) or _may_never_close(self)):
            kill(self)
        else:
            close(self)


def _may_never_close(handle: Actor) -> bool:
    """After an exception, a gang may be stuck in a collective. An actor that has no place may never get one."""
    return _target_of(handle).link().actor["gang_size"] is not None or not info(handle).members


def _target_of(handle: Actor) -> _Target:
    if not isinstance(handle, Actor):
        raise TypeError(f"this takes an actor's handle, and not {type(handle).__name__}")
    target: _Target = vars(handle)["_Actor__target"]
    return target


def _identity(handle: Actor) -> tuple[str, int | None]:
    return _target_of(handle).id, _target_of(handle).rank


def _from_id(id: str, rank: int | None) -> Actor:
    return Actor(_Target(id, rank, None))


def create(
    session: Session,
    cls: type,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    placement: Options,
    options: Mapping[str, object],
) -> Actor:
    if not isinstance(cls, type):
        raise TypeError(f"an actor is made from a class, and not from {cls!r}")
    context = placement.complete(capture(partial(cls, *args, **kwargs), NO_KEYS, wait_for)[0])
    is_concurrent = is_async(cls) and not options.get("pool_size")
    request = {
        **dict.fromkeys(["pool_size", "gang", "idle_timeout"]),
        "name": "",
        "restarts": 0,
        "books_nothing": False,
        "concurrency": _ASYNC_CONCURRENCY if is_concurrent else 1,
        **options,
        "context": pickle_whole(context),
        "class_name": cls.__qualname__[-200:],
        "methods": list(methods_of(cls)),
        "arguments_digest": digest((args, sorted(kwargs.items()))) if options.get("name") else "",
        "owner": None if options.get("detached") else session.owner.id,
    }
    outcome, actor = session.client.create_or_get_actor(placement.native, request)
    handle = _handle(session, actor, Known.of(context) if outcome == "CREATED" else None)
    _target_of(handle).outcome = outcome
    return handle


def find(session: Session, name_or_id: str, namespace: str) -> Actor:
    actor = session.client.actor(name_or_id, namespace, 0)
    if not actor["handler"].startswith("python"):
        raise TypeError(f"{name_or_id} is an actor of the handler {actor['handler']!r}, and not a Python object")
    return _handle(session, actor, None)


def _handle(session: Session, actor: "_Actor", known: Known | None) -> Actor:
    return Actor(_Target(actor["id"], None, known, link_to(session, actor["id"], known, actor)))


def apply(handle: Actor, function: Callable[..., T], /, *args: object, **kwargs: object) -> Future[Any]:
    """Calls `function(the_object, *args, **kwargs)` in the actor, as if it were one of its methods."""
    return _target_of(handle).submit(APPLY, (function, *args), kwargs)


@dataclass(frozen=True)
class Member:
    """One of an actor's objects. In a gang, its `index` is its rank. Its `pid` is 0 until its process has started."""

    index: int
    node: str
    address: str
    gpus: list[str]
    pid: int


@dataclass(frozen=True)
class ActorInfo:
    id: str
    name: str
    outcome: Outcome | None
    """What `actor` did, or `None` if the handle did not come from that call."""
    state: Literal["PENDING", "READY", "RESTARTING", "ENDING", "ENDED"]
    restarts: int
    members: list[Member]
    waiting_reason: str | None
    cause: str | None
    """Why it has ended, or else why it last started again."""


def info(handle: Actor) -> ActorInfo:
    """The actor as it is now."""
    target = _target_of(handle)
    actor = target.link().session.client.actor(target.id, "", 0)
    members = [Member(*member) for member in actor["members"] if target.rank in (None, member[0])]
    cause = actor["cause"][1] if actor["cause"] else None
    state, restarts, reason = actor["state"], actor["restarts"], actor["waiting_reason"]
    return ActorInfo(target.id, actor["name"], target.outcome, state, restarts, members, reason, cause)


def _wait_for_end(client: _native.Client, id: str) -> tuple[str, str]:
    """Returns the kind of the cause, and its message."""
    while (actor := client.actor(id, "", _WAIT_SECONDS))["state"] != "ENDED":
        pass
    return actor["cause"] or ("", "")


def ended(handle: Actor) -> Future[str]:
    """A future that is done when the actor has ended, with the cause as its result."""
    target = _target_of(handle)
    client = target.link().session.client
    future: Future[str] = Future()

    def wait() -> None:
        with suppress(InvalidStateError):
            try:
                future.set_result(_wait_for_end(client, target.id)[1])
            except Error as error:
                future.set_exception(error)

    threading.Thread(target=wait, name="billet-ended", daemon=True).start()
    return future


def close(handle: Actor) -> None:
    """Lets the actor finish its calls, calls the object's own `close()` if it has one, and waits until it is gone."""
    target = _target_of(handle)
    link = target.link()
    client = link.session.client
    try:
        if threading.get_ident() not in callback_threads:
            link.finish()
        was_alive = (client.remove_actor(target.id, False)["cause"] or ("",))[0] == "Cancelled"
        if client.actor(target.id, "", _WAIT_SECONDS)["state"] != "ENDED":
            logger.warning("billet: waiting for %s to finish its calls and close; billet.kill ends it now", target.id)
        kind, message = _wait_for_end(client, target.id)
    except KeyboardInterrupt:
        client.remove_actor(target.id, True)
        raise
    if was_alive and kind == "Crashed":
        raise TaskError(f"the actor did not close cleanly: {message}", kind)


def kill(handle: Actor) -> None:
    """Ends the actor now, and waits until it is gone."""
    target = _target_of(handle)
    client = target.link().session.client
    client.remove_actor(target.id, True)
    _wait_for_end(client, target.id)
