"""The executor: a connection to a cluster, with the options that its tasks get."""

import concurrent.futures
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any, Literal, TypeVar

from . import _actors, _inputs, _inspect, _map
from ._actors import Actor
from ._code.context import ItemExtras, capture
from ._code.parts import UnexpectedFuture, wait_for
from ._code.pickling import NO_KEYS, call
from ._functions import Functions
from ._future import Future
from ._groups import Bundles, PlacementGroup, native_bundles
from ._jobs import GangJob, Job, Payload, callback_threads
from ._map_job import MapJob, MapOptions
from ._native import MEMBERS_PER_ACTOR
from ._options import Options, pickle_initializer
from ._quotas import Quota
from ._session import Session

T = TypeVar("T")
Strategy = Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]

_ACTOR_OPTIONS = ("name", "detached", "idle_timeout", "restarts", "concurrency")


class Executor(concurrent.futures.Executor):
    """Runs functions on a cluster. `billet.connect()` and `billet.local()` return one."""

    def __init__(
        self, session: Session, base: "Executor | None" = None, pickled_initializer: bytes = b"", /, **options: object
    ) -> None:
        self._session = session
        self._functions: Functions = base._functions if base else Functions(session)
        for_actors = {name: options.pop(name) for name in _ACTOR_OPTIONS if name in options}
        if "name" in for_actors:
            options["name"] = for_actors["name"]
        self._actor_options: dict[str, object] = {**(base._actor_options if base else {}), **for_actors}
        self._given: dict[str, object] = {**(base._given if base else {}), **options}
        self._options: Options = Options.of(self._given, pickled_initializer, session.uploaded)
        # This is `None` for the connection's first executor, which waits for and cancels all of the connection's work.
        self._unfinished: set[Future[Any]] | None = set() if base else None
        self._is_shut_down = False

    def options(
        self,
        *,
        resources: Mapping[str, float] | None = None,
        group: PlacementGroup | str | None = None,
        bundle_index: int | None = None,
        inherit_placement_group: bool | None = None,
        selector: str | None = None,
        hint: Literal["spread", "stay_with_caller"] | None = None,
        priority: int | None = None,
        retries: int | None = None,
        retry_failed: bool | None = None,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        fail_if_infeasible: bool | None = None,
        preemptible: bool | None = None,
        grace: float | None = None,
        max_running: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[object] | None = None,
        name: str | None = None,
        namespace: str | None = None,
        detached: bool | None = None,
        idle_timeout: float | None = None,
        restarts: int | None = None,
        concurrency: int | None = None,
    ) -> "Executor":
        """An executor on the same connection, whose tasks and actors have these options on top of this one's.

        Args:
            resources: What each task takes, such as `{"CPU": 2, "GPU": 0.5}`. By default one CPU.
            group: The placement group to run in, or its name or id.
            bundle_index: The one bundle of the group to run in.
            inherit_placement_group: Whether the tasks' own groups and tasks go into `group`.
            selector: The labels that nodes must have, such as `"zone=a"`.
            hint: The preferred placement of tasks outside a group.
            priority: Higher goes first.
            retries: How often a task runs again after a crash or a lost node. By default 3, and 0 means at most once.
            retry_failed: Whether an exception or a time-out is retried too.
            timeout: The seconds that each attempt may run, or that a call to an actor may take in all.
            env: Variables to add to the agent's environment.
            fail_if_infeasible: Whether tasks that fit no present node fail, and do not wait for one to join.
            preemptible: Whether more urgent work may evict the tasks and actors, which then wait and start again.
            grace: The seconds between TERM and KILL in an eviction. By default 30.
            max_running: How many of this executor's tasks may run at once.
            initializer: What each worker calls before its first task. If it raises, the task gets that exception.
            initargs: The arguments of `initializer`.
            name: Names the jobs, in place of their functions. Makes `actor` find the actor of this name if there is one.
            namespace: The scope of names, and whose share and quota the work uses. By default the connection's.
            detached: Whether an actor outlives this connection.
            idle_timeout: Closes an actor once it has had no calls for this many seconds.
            restarts: How often an actor starts again after a crash or a lost node. By default never.
            concurrency: How many calls an actor runs at once. By default 1, or 1,000 if it has `async def` methods.
        """
        arguments = dict(locals())
        del arguments["self"], arguments["initializer"], arguments["initargs"]
        if initializer is None and initargs is not None:
            raise ValueError("initargs needs an initializer")
        if timeout == 0:
            raise ValueError("a timeout of 0 would end every task at once")
        _check_grace(grace, self._given.get("preemptible") if preemptible is None else preemptible)
        for option, least in (("restarts", 0), ("concurrency", 1), ("max_running", 1)):
            if arguments[option] is not None:
                _check_count(option, arguments[option], least)
        if isinstance(group, str):
            group = self.get_placement_group(group, namespace=namespace)
        arguments["group"] = group.id if group else None
        arguments = {name: value for name, value in arguments.items() if value is not None}
        # Mappings are copied, so that the caller's later changes do not reach executors made from this one.
        given = {name: dict(value) if isinstance(value, Mapping) else value for name, value in arguments.items()}
        pickled = self._options.initializer
        if initializer is not None:
            pickled = pickle_initializer(initializer, tuple(initargs or ()), self._session.uploaded)
        return Executor(self._session, self, pickled, **given)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Runs `fn(*args, **kwargs)` on the cluster. Both are pickled as they are now.

        A future anywhere in the arguments arrives as its result, and the task waits for it.
        """
        if self._is_shut_down or self._session.refusal:
            raise self._refusal()
        payload, keys = _inputs.pack(self._session, args, kwargs)
        self._session.wait_for_room(len(payload))
        try:
            return self._track(self._functions.submit(self._options, fn, payload, keys))
        except UnexpectedFuture:
            # The function holds a future, as a partial may, so it travels as an argument.
            return self.submit(call, fn, *args, **kwargs)

    def put(self, value: T) -> Future[T]:
        """Returns a finished future for the value as it is now, to pass to many tasks. It travels once to each node."""
        if self._is_shut_down or self._session.refusal:
            raise self._refusal()
        return _inputs.put(self._session, value)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        ordered: bool = True,
        return_exceptions: bool = False,
    ) -> Iterator[T]:
        """As the built-in `map`, with a task for each item. `chunksize` is ignored, since tasks are pipelined instead.

        All items are read at once, unless `buffersize` says how far they may be read ahead of the results.
        Results come as they finish if `ordered` is false. With `return_exceptions`, a failed item gives its exception as
        its result, and the others go on.
        """
        if self._is_shut_down or self._session.refusal:
            raise self._refusal()
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        options = MapOptions.of(timeout, buffersize, ordered=ordered, return_exceptions=return_exceptions)
        return _map.run(self._session, partial(self._start_map, fn), iterables, options)

    def _start_map(self, fn: Callable[..., Any], calls: Iterator[tuple[Any, ...]]) -> tuple[MapJob, Iterator[Payload]]:
        # The first item may be what imports a module that the tasks need.
        first = list(islice(calls, 1))
        packed = [_inputs.pack(self._session, args, None) for args in first]
        keys = packed[0][1] if packed else NO_KEYS
        try:
            context = capture(fn, keys)[0]
        except UnexpectedFuture:
            return self._start_map(call, ((fn, *args) for args in chain(first, calls)))
        self._session.wait_for_room(context.size())
        job = self._session.open(MapJob, self._options, context, fn)
        self._track(job.future)
        pack = partial(_inputs.pack_with, self._session, ItemExtras(context, keys).add_to)
        return job, chain([payload for payload, _ in packed], map(pack, calls))

    def actor(self, cls: type, /, *args: object, **kwargs: object) -> Actor:
        """Makes `cls(*args, **kwargs)` in a process of its own, or finds the actor of this executor's `name`.

        It does not wait. The actor books nothing unless the executor has `resources`.
        """
        return self._create_actor(cls, args, kwargs, {"books_nothing": "resources" not in self._given})

    def _create_actor(
        self, cls: type, args: tuple[object, ...], kwargs: dict[str, object], form: dict[str, object]
    ) -> Actor:
        if self._is_shut_down or self._session.refusal:
            raise self._refusal()
        return _actors.create(self._session, cls, args, kwargs, self._options, self._actor_options | form)

    def get_actor(self, name_or_id: str, *, namespace: str | None = None) -> Actor:
        """An actor that exists already. The namespace is by default this executor's."""
        return _actors.find(self._session, name_or_id, self._namespace(namespace))

    def _namespace(self, given: str | None) -> str:
        return str(self._given.get("namespace", "")) if given is None else given

    def pool(self, size: int) -> "Pool":
        """`size` interchangeable members of an actor, each with this executor's options."""
        return Pool(self, size)

    def gang(self, size: int, *, strategy: Strategy = "PACK") -> "Gang":
        """`size` tasks or members of an actor that start together, each with this executor's options.

        They get the variables that torchrun sets.
        They run in this executor's group, or else in an inherited one, or else on nodes chosen with `strategy`.
        """
        return Gang(self, size, strategy)

    def placement_group(
        self,
        bundles: Bundles,
        *,
        name: str = "",
        namespace: str | None = None,
        strategy: Strategy = "PACK",
        same_label: str | None = None,
        priority: int = 0,
        detached: bool = False,
        idle_timeout: float | None = None,
        fail_if_infeasible: bool = False,
        preemptible: bool = False,
        grace: float | None = None,
    ) -> PlacementGroup:
        """Inherits the calling task's group, finds the group of this name, or creates one. It does not wait.

        A group that this creates ends with the connection, unless it is `detached`. A `preemptible` one may be evicted
        as a whole, and then waits to be placed again.
        """
        _check_grace(grace, preemptible)
        request = {
            "bundles": native_bundles(bundles),
            "name": name,
            "namespace": self._namespace(namespace),
            "strategy": strategy,
            "same_label": same_label,
            "priority": priority,
            "idle_timeout": idle_timeout,
            "fail_if_infeasible": fail_if_infeasible,
            "preemptible": preemptible,
            "grace": grace,
            "owner": None if detached else self._session.owner.id,
        }
        outcome, group = self._session.client.create_or_get(request)
        return PlacementGroup(group["id"], self._session.client, outcome)

    def get_placement_group(self, name_or_id: str, *, namespace: str | None = None) -> PlacementGroup:
        """A group that exists already. The namespace is by default this executor's."""
        client = self._session.client
        return PlacementGroup(client.group(name_or_id, self._namespace(namespace), 0)["id"], client)

    def resources(self) -> dict[str, float]:
        """The total of each resource on the cluster's nodes, whether it is in use or not."""
        return self._session.client.total_resources()

    def set_quota(
        self, namespace: str, *, guarantee: Mapping[str, float] | None = None, limit: Mapping[str, float] | None = None
    ) -> None:
        """Replaces the namespace's quota, or with neither a guarantee nor a limit removes it."""
        self._session.client.set_quota(namespace, dict(guarantee or {}), dict(limit or {}))

    def quotas(self) -> dict[str, Quota]:
        """The quota of each namespace that has one."""
        return {namespace: Quota(*amounts) for namespace, amounts in self._session.client.quotas().items()}

    def jobs(self, *, all: bool = False) -> list[_inspect.JobInfo]:
        """Everybody's open and detached jobs, and with `all` the last 1,000 that have finished too. The oldest is first."""
        return _inspect.jobs(self._session.client, with_history=all)

    def tasks(
        self, of: _inspect.Target = "", *, index: int | None = None, stacks: bool = False, limit: int = 100
    ) -> list[_inspect.RunningTask]:
        """Running tasks, calls and actors, the oldest first. `of` is a job or an actor, or its id or name."""
        return _inspect.tasks(self._session.client, of, index, limit, stacks=stacks)

    def logs(
        self, of: _inspect.Target, *, index: int | None = None, follow: bool = False
    ) -> Iterator[_inspect.LogPiece]:
        """The latest output of a job or an actor. With `follow`, it goes on until that has ended."""
        return _inspect.logs(self._session.client, of, index, follow=follow)

    def events(self) -> list[_inspect.Event]:
        """The latest lost nodes, repairs, evictions, kills for memory and failed actors. The oldest is first."""
        return _inspect.events(self._session.client)

    @property
    def _max_workers(self) -> int:
        """Dask reads this, as it does on the standard executors, to know how many tasks to keep submitted."""
        return max(1, math.ceil(self.resources().get("CPU", 0)))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more tasks, and closes the connection once they are done.

        An executor from `options` leaves the connection open.
        `cancel_futures` cancels the tasks that have not started. Running ones finish.
        """
        if self._session.is_inherited:
            return
        self._is_shut_down = True
        if cancel_futures:
            self._cancel_unstarted()
        if wait and threading.get_ident() not in callback_threads:
            self._finish()
        else:
            # Not a daemon, so that the interpreter waits for the tasks as it does for the standard executors'.
            threading.Thread(target=self._finish, name="billet-shutdown").start()

    def kill_workers(self) -> None:
        """Cancels every unfinished task, ends those that are running, and shuts down, as in `ProcessPoolExecutor`."""
        if not self._session.is_inherited:
            self._is_shut_down = True
            self._cancel()
        self.shutdown()

    terminate_workers = kill_workers

    def __enter__(self) -> "Executor":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> Literal[False]:
        if kind is None or issubclass(kind, Exception):
            self.shutdown()
        else:
            self.kill_workers()
        return False

    def _track(self, future: Future[T]) -> Future[T]:
        if self._unfinished is not None:
            self._unfinished.add(future)
            future.add_done_callback(self._unfinished.discard)
        return future

    def _cancel(self) -> None:
        if self._unfinished is None:
            for job in self._session.jobs():
                job.abort(None)
        for future in list(self._unfinished or ()):
            future.cancel()

    def _cancel_unstarted(self) -> None:
        if self._unfinished is None:
            for job in self._session.jobs():
                job.cancel_unstarted(None)
        by_job: dict[Job, list[int]] = {}
        for future in list(self._unfinished or ()):
            if its_job := vars(future).get("_job"):
                by_job.setdefault(its_job, []).append(future._index)
        for job, indexes in by_job.items():
            job.cancel_unstarted(indexes)

    def _finish(self) -> None:
        try:
            if self._unfinished is None:
                self._session.wait_until_idle()
            else:
                concurrent.futures.wait(list(self._unfinished))
        except KeyboardInterrupt:
            self._cancel()
            raise
        finally:
            if self._unfinished is None:
                self._session.close()

    def _refusal(self) -> BaseException:
        refusal = self._session.refusal or RuntimeError("cannot schedule new futures after shutdown")
        return refusal.with_traceback(None)


def _check_grace(grace: float | None, is_preemptible: object) -> None:
    if grace is not None and not is_preemptible:
        raise ValueError("only preemptible work has a grace time; pass preemptible=True too")


def _check_count(what: str, count: object, least: int, most: int = (1 << 32) - 1) -> None:
    if not isinstance(count, int):
        raise TypeError(f"{what} must be a whole number, and not {count!r}")
    if not least <= count <= most:
        raise ValueError(f"{what} must be from {least} to {most}, and not {count}")


class Pool:
    """Members that take a call whenever they are free. One that dies is replaced, and its call is retried."""

    def __init__(self, executor: Executor, size: int) -> None:
        _check_count("a pool's size", size, 1, MEMBERS_PER_ACTOR)
        self._executor, self._size = executor, size

    def actor(self, cls: type, /, *args: object, **kwargs: object) -> Actor:
        """Makes `cls(*args, **kwargs)` once for each member. Each books what a task would."""
        return self._executor._create_actor(cls, args, kwargs, {"pool_size": self._size})


class Gang:
    """Ranks that get all their resources at once, and stop and are retried together."""

    def __init__(self, executor: Executor, size: int, strategy: Strategy) -> None:
        _check_count("a gang's size", size, 1, MEMBERS_PER_ACTOR)
        self._executor, self._size, self._strategy = executor, size, strategy

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[list[T]]:
        """Runs `fn(*args, **kwargs)` once for each rank. The future has their results, in the order of the ranks."""
        executor = self._executor
        if executor._is_shut_down or executor._session.refusal:
            raise executor._refusal()
        context = capture(partial(fn, *args, **kwargs), NO_KEYS, wait_for)[0]
        executor._session.wait_for_room(context.size())
        make = partial(GangJob, size=self._size)
        job = executor._session.open(make, executor._options, context, fn, (self._size, self._strategy))
        return executor._track(job.future)

    def actor(self, cls: type, /, *args: object, **kwargs: object) -> Actor:
        """Makes `cls(*args, **kwargs)` once for each rank. A call goes to all of them, or with `[rank]` to one."""
        return self._executor._create_actor(cls, args, kwargs, {"gang": (self._size, self._strategy)})
