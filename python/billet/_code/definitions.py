"""An actor's result that names the script's classes brings their definitions, since its caller may not have them.

The caller may be a task, another actor or another program. It loads only the names that it lacks.
"""

import pickle
import sys
from functools import cache

from .._native import mentions_main
from . import namespace
from .names import SCRIPT, Key
from .parts import Call, Parts, load_with_buffers
from .pickling import dumps, dumps_fully

# A larger global is data that a class's methods use. Sending it with each result would cost too much.
_LARGEST_BYTES = 64 << 10


def dumps_with_definitions(value: object) -> Parts:
    pickled = None if isinstance(value, BaseException) else dumps(value, is_result=True)[0]
    if pickled and not mentions_main(pickled.chunks):
        return pickled
    pickled, keys = dumps_fully(value, is_result=True)
    if not (names := [key[1] for key in keys if key[0] == SCRIPT and key in namespace.wanted.bindings]):
        return pickled
    buffers = list(map(pickle.PickleBuffer, pickled.buffers))
    return dumps(Call(_load, (names, _definitions(keys), pickled.stream(), buffers)), is_result=True)[0]


@cache
def _definitions(keys: frozenset[Key]) -> bytes:
    from .snapshot import Snapshot

    # These are the pickles that the actor was sent, so what it has since done to its globals does not leave it.
    sent = namespace.wanted.bindings
    try:
        reached = frozenset(Snapshot(keys).globals.bindings)
    except pickle.PicklingError:
        reached = keys
    wanted = {key: it for key, it in sent.items() if key in reached and key[0] == SCRIPT}
    return pickle.dumps({key: it for key, it in wanted.items() if len(it.pickled) <= _LARGEST_BYTES})


def _load(names: list[str], definitions: bytes, stream: bytes, buffers: list[bytes | memoryview]) -> object:
    script = vars(sys.modules[SCRIPT])
    if any(name not in script for name in names):
        lacking = {key: it for key, it in pickle.loads(definitions).items() if key[1] not in script}
        namespace.use(namespace.wanted._replace(bindings=namespace.wanted.bindings | lacking))
    return load_with_buffers(stream, buffers)
