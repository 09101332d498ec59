"""Runs an actor's plain methods: one at a time on the main thread, or several at once on threads."""

from collections.abc import Callable, Iterable
from typing import Any

from .._native import Member
from .._outcomes import Outcome, raised
from .methods import Pack, Payload, Unpacked, call_close, finish, flush, unpack


def serve(member: Member, construct: Callable[[], object]) -> None:
    is_serial = member.concurrency == 1
    start = _start_here if is_serial else _start_on_threads(member)
    try:
        instance = construct()
    except BaseException as error:
        return member.fail_construction(*raised(error))
    flush()
    member.constructed(is_serial)
    while order := member.next():
        what, id, name, payload = order
        if what == "call" or what == "stream":
            start(member, instance, id, name, payload, what == "stream")
        elif what == "cancel":
            member.refuse_cancel(id)
        elif what == "close":
            finish(member, id, _close(instance))
        del order, payload


def _start_here(member: Member, instance: object, id: int, name: str, payload: Payload, is_stream: bool) -> None:
    try:
        method, args, kwargs, pack = unpack(instance, name, payload)
        result = method(*args, **kwargs) if kwargs else method(*args)
        outcome = _stream(member, id, result, pack) if is_stream else pack(result)
    except BaseException as error:
        outcome = raised(error)
    finish(member, id, outcome)


def _start_on_threads(member: Member) -> Callable[[Member, object, int, str, Payload, bool], None]:
    from concurrent.futures import ThreadPoolExecutor

    from . import output

    threads = ThreadPoolExecutor(member.concurrency, "billet-actor")
    output.separate(member)

    def run(id: int, call: Unpacked, is_stream: bool) -> None:
        method, args, kwargs, pack = call
        output.enter(id)
        try:
            result = method(*args, **(kwargs or {}))
            outcome = _stream(member, id, result, pack) if is_stream else pack(result)
        except BaseException as error:
            outcome = raised(error)
        output.leave(id)
        finish(member, id, outcome)

    def start(member: Member, instance: object, id: int, name: str, payload: Payload, is_stream: bool) -> None:
        # Calls are unpacked here, one at a time, since that may load their callers' code.
        try:
            threads.submit(run, id, unpack(instance, name, payload), is_stream)
        except BaseException as error:
            finish(member, id, raised(error))

    return start


def _stream(member: Member, id: int, items: Iterable[Any], pack: Pack) -> Outcome | None:
    """Returns `None` if the reader has gone."""
    iterator = iter(items)
    try:
        for item in iterator:
            value, error = outcome = pack(item)
            if error is not None:
                return outcome
            flow = member.send_item(id, value)
            if flow != "open" and member.wait_for_room(id) != "open":
                return None
        return pack(None)
    finally:
        call_close(iterator)


def _close(instance: object) -> Outcome:
    try:
        call_close(instance)
    except BaseException as error:
        return raised(error)
    return b"", None
