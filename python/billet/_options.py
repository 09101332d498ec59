"""An executor's options, as the jobs and actors that it starts need them."""

import hashlib
import os
import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from . import _native
from ._code.context import Context, capture
from ._code.parts import wait_for
from ._code.pickling import NO_KEYS
from ._runtime import HANDLER


class Options(NamedTuple):
    # Equal options have an equal key.
    key: str
    native: _native.Options
    # The pickled context of the initializer and its digest, or nothing.
    initializer: bytes
    initializer_digest: str
    # The caller's folder that the nodes have a copy of, if there is one.
    uploaded: str | None

    @classmethod
    def of(cls, given: Mapping[str, object], initializer: bytes, uploaded: str | None) -> "Options":
        digest = hashlib.sha256(initializer).hexdigest() if initializer else ""
        return cls(repr(sorted(given.items())) + digest, _native.Options(HANDLER, given), initializer, digest, uploaded)

    def complete(self, context: Context) -> Context:
        return context._replace(initializer=self.initializer, directory=_on_nodes(context.directory, self.uploaded))


def _on_nodes(directory: str, uploaded: str | None) -> str:
    """With an upload, the directory is relative to that."""
    if uploaded is None:
        return directory
    relative = os.path.relpath(directory or uploaded, uploaded)
    return os.curdir if relative.split(os.sep)[0] == os.pardir else relative


def pickle_initializer(initializer: Callable[..., object], args: tuple[object, ...], uploaded: str | None) -> bytes:
    if not callable(initializer):
        raise TypeError("initializer must be a callable")
    context = capture(partial(initializer, *args), NO_KEYS, wait_for)[0]
    return pickle_whole(context._replace(directory=_on_nodes(context.directory, uploaded)))


def pickle_whole(context: Context) -> bytes:
    """Pickles a context with its function inside, however large that is."""
    return pickle.dumps(context.with_function(context.function_parts().whole()), pickle.HIGHEST_PROTOCOL)
