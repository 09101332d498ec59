"""The arguments of a call to an actor. One that needs code or globals which the actor may lack brings them along."""

import hashlib
import io
import pickle
from typing import NamedTuple

from .._native import Watch
from . import importer, namespace, snapshot, sources
from .context import Context
from .importer import Code
from .names import SCRIPT, Key
from .namespace import Binding, Globals
from .parts import Call, wait_for
from .pickling import Pickler
from .snapshot import Snapshot

# Only a pickle with this opcode names a class or a function.
_STACK_GLOBAL = pickle.STACK_GLOBAL
_KEPT_EXTRAS = 64


class Known(NamedTuple):
    """What an actor was made with: the generation and revision of its code, and the versions of its globals."""

    code: tuple[str, int]
    versions: dict[Key, int]

    @classmethod
    def of(cls, context: Context) -> "Known":
        versions = {key: binding.version for key, binding in context.globals.bindings.items()}
        return cls((context.code.generation, context.code.revision), versions)


class _Fingerprinter(Pickler):
    """Gives equal arguments equal pickles in any process. Its pickles cannot be loaded."""

    def persistent_id(self, value: object) -> object:
        # Pickle's own output depends on which equal strings are one object, and on the order of a set.
        if type(value) is str:
            return bytearray(value.encode(errors="surrogatepass"))
        if type(value) is set or type(value) is frozenset:
            return [bytearray(part.encode()) for part in sorted(map(digest, value))]
        return None


def digest(arguments: object) -> str:
    file = io.BytesIO()
    _Fingerprinter(file, on_future=wait_for).dump(arguments)
    return hashlib.sha256(file.getbuffer()).hexdigest()


class CallExtras:
    """Adds to a call's arguments the code and globals that they need and that the actor lacks."""

    def __init__(self, known: Known | None) -> None:
        self.known = known
        # For each set of keys, the pickle of what goes with it, and how to tell that this is still right.
        self._extras: dict[frozenset[Key], tuple[bytes | None, Watch, object]] = {}

    def add_to(self, payload: bytes, keys: frozenset[Key], has_inputs: bool) -> bytes:
        if not keys and not has_inputs and not (_STACK_GLOBAL in payload and self._may_lack_module(payload)):
            return payload
        extra = self._extra_for(keys)
        return pickle.dumps(Call(_load_with, (extra, payload)), pickle.HIGHEST_PROTOCOL) if extra else payload

    def _may_lack_module(self, payload: bytes) -> bool:
        if not self._extra_for(frozenset()):
            return False
        return any(name.encode() in payload for name in sources.top_level_names())

    def _extra_for(self, keys: frozenset[Key]) -> bytes | None:
        kept = self._extras.get(keys)
        if kept and kept[1].is_complete and kept[1].is_current() and kept[2] == sources.version():
            return kept[0]
        with snapshot.lock:
            taken = Snapshot(keys)
            code = sources.code_for([binding.pickled for binding in taken.globals.bindings.values()])
        known = self.known or Known(("", 0), {})
        bindings = taken.globals.bindings
        # The actor has these from when it was made, so their names are enough.
        originals = [key for key, binding in bindings.items() if known.versions.get(key) == binding.version]
        lacking = taken.globals._replace(bindings={key: it for key, it in bindings.items() if key not in originals})
        new_code = None if (code.generation, code.revision) == known.code else code
        used = frozenset(key for key in bindings if key[0] == SCRIPT or key in taken.needed)
        extra = pickle.dumps((new_code, lacking, used.intersection(originals), used)) if new_code or keys else None
        if len(self._extras) >= _KEPT_EXTRAS:
            self._extras.clear()
        self._extras[keys] = (extra, taken.watch, sources.version())
        return extra


_last_extra = b""
# The globals that the actor was made with, once a call has brought any.
_originals: dict[Key, Binding] = {}


def _load_with(extra: bytes, payload: bytes) -> object:
    global _last_extra
    if not _last_extra:
        _originals.update(namespace.wanted.bindings)
    if extra != _last_extra:
        _use(*pickle.loads(extra))
        _last_extra = extra
    return pickle.loads(payload)


def _use(code: Code | None, given: Globals, originals: frozenset[Key], used: frozenset[Key]) -> None:
    own_modules = set(importer.served_modules())
    if code:
        importer.install(code)
    bindings = namespace.wanted.bindings | {key: _originals[key] for key in originals}
    for key, binding in given.bindings.items():
        # The caller's other settings apply only to modules that are new to the actor.
        is_wanted = key in used or key[0] not in own_modules
        # Another run of the same program gives the same definitions new versions, which must not reset them.
        if is_wanted and (key not in bindings or bindings[key].pickled != binding.pickled):
            bindings[key] = binding
    namespace.use(given._replace(bindings=bindings))
