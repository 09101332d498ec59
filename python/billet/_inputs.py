"""Turns arguments into a payload. Futures and large data become inputs, which Rust holds the task for and sends along."""

import concurrent.futures
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from . import _native
from ._code.functions import ANY_CLASS
from ._code.names import Key
from ._code.parts import Call, load_input
from ._code.pickling import NO_KEYS, dumps
from ._future import ON_NODE, Future, passing_lock
from ._jobs import Payload, WithInputs
from ._native import VALUE_BYTES, dumps_if_simple
from ._outcomes import raised
from ._session import Session

T = TypeVar("T")
# An input, and the script's globals that a worker needs in order to unpickle it.
_Known = tuple[_native.Input, frozenset[Key]]
# Takes a pickle, the globals that it needs and whether it has inputs. Returns a pickle that brings what is lacking.
AddExtras = Callable[[bytes, frozenset[Key], bool], bytes]


def pack(
    session: Session, args: tuple[object, ...], kwargs: dict[str, object] | None
) -> tuple[Payload, frozenset[Key]]:
    """Also returns the globals that a worker needs in order to unpickle the arguments."""
    if payload := dumps_if_simple((args, kwargs)):
        return payload, NO_KEYS
    pickled, keys = dumps((args, kwargs), takes_futures=True)
    inputs = []
    for future in pickled.futures:
        input, its_keys = _input_for(session, future)
        inputs.append(input)
        if not its_keys <= keys:
            keys |= its_keys
    if pickled.size() < VALUE_BYTES:
        return WithInputs(pickled.whole(), inputs, has_futures=True) if inputs else pickled.whole(), keys
    session.wait_while(session.owner.has_backlog_of_arguments)
    inputs.append(session.owner.promise(is_argument=True))
    session.owner.resolve(inputs[-1], pickled)
    loader = pickle.dumps(Call(load_input, (len(inputs) - 1,)))
    return WithInputs(loader, inputs, has_futures=bool(pickled.futures)), keys


def pack_with(
    session: Session, add_extras: AddExtras, args: tuple[object, ...], kwargs: dict[str, object] | None = None
) -> Payload:
    if simple := dumps_if_simple((args, kwargs)):
        return simple
    payload, keys = pack(session, args, kwargs)
    if isinstance(payload, bytes):
        return add_extras(payload, keys, False)
    payload.pickle = add_extras(payload.pickle, keys, True)
    return payload


def put(session: Session, value: T) -> Future[T]:
    pickled, keys = dumps(value)
    input = session.owner.promise(is_argument=False)
    session.owner.resolve(input, pickled.whole_if_small())
    future: Future[Any] = Future()
    vars(future).update(_input=input, _passed={session: (input, keys)})
    future.set_result(ON_NODE)
    return future


def _input_for(session: Session, future: "concurrent.futures.Future[Any]") -> _Known:
    # Any future gets this attribute, so that its result becomes an input only once for each connection.
    passed: dict[Session, _Known] = vars(future).setdefault("_passed", {})
    if session not in passed:
        passed.setdefault(session, _pass_on(session, future) or _copy_result(session, future))
    return passed[session]


def _pass_on(session: Session, future: "concurrent.futures.Future[Any]") -> _Known | None:
    """Lets Rust take the result straight from the task, unless it is on its way here or is another connection's."""
    job = vars(future).get("_job")
    # Calling `done` would give the future a lock, which costs more than all the rest.
    if not isinstance(future, Future) or not job or not session.has(job) or future._state != "PENDING":
        return None
    with passing_lock:
        input = vars(future).get("_input") or job.pass_on(future)
        if not input:
            return None
        vars(future)["_input"] = input
    return input, job.definitions


def _copy_result(session: Session, future: "concurrent.futures.Future[Any]") -> _Known:
    input = session.owner.promise(is_argument=False)
    if future.done():
        return input, _settle(session, input, future)
    future.add_done_callback(partial(_settle, session, input))
    # The result may turn out to be of any class of the script.
    return input, frozenset([ANY_CLASS])


def _settle(session: Session, input: _native.Input, future: "concurrent.futures.Future[Any]") -> frozenset[Key]:
    if future.cancelled():
        input.cancel()
        return NO_KEYS
    error = future.exception()
    if error is None:
        try:
            pickled, keys = dumps(future.result())
            session.owner.resolve(input, pickled.whole_if_small())
            return keys
        except Exception as problem:
            error = problem
    input.fail(*raised(error))
    return NO_KEYS
