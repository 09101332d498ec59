"""A pickle in parts, so that large data is copied only once, into a value. The futures that it names are kept aside."""

import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import _native
from . import tensors

if TYPE_CHECKING:
    from concurrent.futures import Future

# A smaller buffer goes into the pickle. Copying it costs less than a view of it does.
_BUFFER_BYTES = 16 << 10

# The classes of Billet's own futures. Plain `pickle` finds a reducer only by the exact class.
future_classes: list[type] = []


class UnexpectedFuture(TypeError):
    def __init__(self, *_: object) -> None:
        super().__init__("a future can travel only as an argument of a task or a call; pass it as one, or use result()")


class Call:
    """Unpickles as the result of the call."""

    def __init__(self, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
        self._reduction = (function, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


def load_input(position: int) -> object:
    return _native.load_input(position)


def load_with_buffers(stream: bytes, buffers: list[bytes | memoryview]) -> object:
    # Only the views of a value are private to this copy, and writable.
    return pickle.loads(stream, buffers=[it if isinstance(it, memoryview) else bytearray(it) for it in buffers])


def _result_of(result: object) -> object:
    return result


class Parts:
    """The file that a pickler writes to."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        self.buffers: list[bytes | memoryview] = []
        self.futures: list[Future[Any]] = []
        self.write = self.chunks.append

    def take_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """Returns true for a buffer that is to go into the pickle."""
        view = buffer.raw()
        if len(view) >= _BUFFER_BYTES:
            self.buffers.append(view)
        return len(view) < _BUFFER_BYTES

    def take_future(self, future: "Future[Any]") -> Any:
        attributes = vars(future)
        # A small result that has come goes along as any argument would, and the task has no input to wait for.
        has_result = attributes.get("_state") == "FINISHED" and attributes.get("_exception") is None
        if has_result and "_input" not in attributes and _native.is_simple(result := attributes.get("_result")):
            return _result_of, (result,)
        self.futures.append(future)
        return load_input, (len(self.futures) - 1,)

    def reducers(self, *, takes_futures: bool) -> dict[type, Callable[[Any], Any]]:
        return tensors.reducers() | (dict.fromkeys(future_classes, self.take_future) if takes_futures else {})

    def size(self) -> int:
        return sum(map(len, self.chunks)) + sum(map(len, self.buffers))

    def stream(self) -> bytes:
        return b"".join(self.chunks)

    def whole(self) -> bytes:
        """Returns an ordinary pickle, with the buffers in it."""
        if not self.buffers:
            return self.stream()
        return pickle.dumps(Call(load_with_buffers, (self.stream(), list(map(bytes, self.buffers)))), 5)

    def whole_if_small(self) -> "bytes | Parts":
        return self.whole() if self.size() < _native.VALUE_BYTES else self


def wait_for(future: "Future[Any]") -> Any:
    """Pickles a future as its result, where no task can wait for it."""
    return _result_of, (future.result(),)


def refuse(future: "Future[Any]") -> Any:
    raise UnexpectedFuture
