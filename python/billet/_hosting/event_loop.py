"""Runs the methods of a class that has `async def` ones. They share one event loop, and so does the constructor."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from inspect import isawaitable
from typing import Any

from .._native import Member
from .._outcomes import Outcome, raised
from . import output
from .methods import Pack, Payload, call_close, finish, flush, unpack


def serve(member: Member, construct: Callable[[], object]) -> None:
    output.separate(member)
    asyncio.run(_serve(member, construct))


async def _serve(member: Member, construct: Callable[[], object]) -> None:
    try:
        calls = _Calls(member, construct())
    except BaseException as error:
        return member.fail_construction(*raised(error))
    flush()
    member.constructed(False)
    loop = asyncio.get_running_loop()
    has_ended = asyncio.Event()

    def read() -> None:
        # The loop may have been closed by a task that called `sys.exit`.
        with suppress(RuntimeError):
            try:
                while orders := member.next_batch():
                    calls.drop_cancelled(orders)
                    loop.call_soon_threadsafe(calls.obey, orders)
            finally:
                loop.call_soon_threadsafe(has_ended.set)

    threading.Thread(target=read, name="billet-actor", daemon=True).start()
    await has_ended.wait()


class _Calls:
    def __init__(self, member: Member, instance: object) -> None:
        self._member, self._instance = member, instance
        self._loop = asyncio.get_running_loop()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._started: set[int] = set()
        self._cancelled: set[int] = set()
        # Whichever thread takes a call out of this decides whether it starts.
        self._unstarted: dict[int, bool] = {}
        # The streams that wait for their readers.
        self._paused: dict[int, asyncio.Event] = {}

    def drop_cancelled(self, orders: list[tuple[str, int, str, Payload]]) -> None:
        """This runs on the thread that reads orders, so it works while a plain method blocks the loop."""
        for what, id, _, _ in orders:
            if what == "call" or what == "stream":
                self._unstarted[id] = True
            elif what == "cancel" and self._unstarted.pop(id, False):
                self._member.finish_cancelled(id)

    def obey(self, orders: list[tuple[str, int, str, Payload]]) -> None:
        for what, id, name, payload in orders:
            if what == "call" or what == "stream":
                self._tasks[id] = self._loop.create_task(self._run(id, name, payload, what == "stream"))
            elif what == "cancel" and id in self._started and id not in self._cancelled:
                self._cancelled.add(id)
                self._tasks[id].cancel()
            elif what == "resume" and id in self._paused:
                self._paused[id].set()
            elif what == "close":
                self._tasks[id] = self._loop.create_task(self._close(id))

    def _finish(self, id: int, outcome: Outcome | None) -> None:
        del self._tasks[id]
        self._started.discard(id)
        self._cancelled.discard(id)
        output.leave(id)
        finish(self._member, id, outcome)

    async def _run(self, id: int, name: str, payload: Payload, is_stream: bool) -> None:
        if not self._unstarted.pop(id, False):
            del self._tasks[id]
            return
        self._started.add(id)
        output.enter(id)
        try:
            method, args, kwargs, pack = unpack(self._instance, name, payload)
            result = method(*args, **kwargs) if kwargs else method(*args)
            if hasattr(type(result), "__await__"):
                result = await result
            outcome = await self._stream(id, result, pack) if is_stream else pack(result)
        except asyncio.CancelledError as error:
            outcome = None if id in self._cancelled else raised(error)
        except BaseException as error:
            outcome = raised(error)
        self._finish(id, outcome)

    async def _stream(self, id: int, items: Any, pack: Pack) -> Outcome | None:
        iterator: Any = aiter(items) if hasattr(items, "__aiter__") else _as_async(items)
        try:
            async for item in iterator:
                value, error = outcome = pack(item)
                if error is not None:
                    return outcome
                if self._member.send_item(id, value) != "open" and not await self._wait_for_room(id):
                    return None
            return pack(None)
        finally:
            if hasattr(iterator, "aclose"):
                await iterator.aclose()

    async def _wait_for_room(self, id: int) -> bool:
        """Returns false if the reader has gone."""
        try:
            while (flow := self._member.flow(id)) == "full":
                self._paused[id] = asyncio.Event()
                await self._paused[id].wait()
        finally:
            self._paused.pop(id, None)
        return flow == "open"

    async def _close(self, id: int) -> None:
        outcome: Outcome = b"", None
        try:
            if isawaitable(closing := call_close(self._instance)):
                await closing
        except BaseException as error:
            outcome = raised(error)
        self._finish(id, outcome)


async def _as_async(items: Iterable[object]) -> AsyncIterator[object]:
    for item in items:
        yield item
