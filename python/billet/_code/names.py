"""Which objects have a name that a worker can look up, and which modules are the program's own."""

import os
import sys
from types import FunctionType, ModuleType

SCRIPT = "__main__"
# A child of `multiprocessing` runs the script under the second name.
SCRIPT_NAMES = (SCRIPT, "__mp_main__")
# A worker has imported these before it gets any code, wherever they are installed.
NEVER_SENT = ("billet", "cloudpickle")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

# A module, and the attributes that lead from it to a global, such as `("config", "Model", "layers")`.
Key = tuple[str, ...]


class Absent:
    """Stands for the value of a name that does not exist."""


def is_own_path(path: str) -> bool:
    return not path.startswith(_STANDARD_LIBRARY) and {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


def globals_of(module: object) -> dict[str, object]:
    """Unlike `vars`, this does not make a lazy module import itself."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def is_own_module(name: str) -> bool:
    path = globals_of(sys.modules.get(name)).get("__file__")
    is_own_file = isinstance(path, str) and is_own_path(path)
    return name in SCRIPT_NAMES or (is_own_file and name.partition(".")[0] not in NEVER_SENT)


def holder_of(key: Key) -> object:
    """The module, class or object that has the global as an attribute. `None` if there is none."""
    holder: object = sys.modules.get(key[0])
    for name in key[1:-1]:
        holder = getattr(holder, name, None)
    return holder


def script_globals() -> dict[str, object]:
    found = globals_of(sys.modules[SCRIPT])
    if found.get("__name__") == SCRIPT:
        return found
    # In a child of `multiprocessing` the module has only a copy of the globals that its functions use.
    for value in found.values():
        for candidate in vars(value).values() if isinstance(value, type) else [value]:
            if type(candidate) is FunctionType and candidate.__globals__.get("__name__") in SCRIPT_NAMES:
                return candidate.__globals__
    return found


def is_lazy_import(value: object) -> bool:
    """Python 3.15's `lazy import` leaves one of these in the globals until the name is used."""
    return type(value).__name__ == "lazy_import"


def is_sent_by_value(module: str) -> bool:
    """Whether the program has called `cloudpickle.register_pickle_by_value` for the module or a parent package."""
    cloudpickle = sys.modules.get("cloudpickle")
    registered = cloudpickle.list_registry_pickle_by_value() if cloudpickle else ()
    return bool(registered) and any(f"{module}.".startswith(f"{package}.") for package in registered)


def name_of(value: object, defining: Key = ()) -> Key | None:
    """The name that a function, a class or the like travels by. It is `None` for `defining` and its attributes."""
    module = getattr(value, "__module__", None)
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    if not isinstance(module, str) or not isinstance(name, str) or is_sent_by_value(module):
        return None
    key = (SCRIPT if module in SCRIPT_NAMES else module, *name.split("."))
    if defining and key[: len(defining)] == defining:
        return None
    found = script_globals().get(key[1]) if key[0] == SCRIPT else getattr(sys.modules.get(module), key[1], None)
    for attribute in key[2:]:
        found = getattr(found, attribute, None)
    return key if found is value else None


def is_special(name: str) -> bool:
    """Whether an attribute belongs to Python's own machinery, as `__doc__` and an enum's `_member_map_` do."""
    return (name.startswith("_") and name.endswith("_") and len(name) > 2) or name == "_abc_impl"


def module_of_globals(function: FunctionType) -> str | None:
    """The module whose globals the function uses on a worker too. `None` if it must take a copy of them along."""
    if function.__globals__ is script_globals():
        return SCRIPT
    name, spec = function.__globals__.get("__name__"), function.__globals__.get("__spec__")
    if not isinstance(name, str) or globals_of(sys.modules.get(name)) is not function.__globals__:
        return None
    # A module that submits while it is being imported would do so again on the worker.
    return None if spec is None or getattr(spec, "_initializing", False) or is_sent_by_value(name) else name
