"""Gives the processes that a task starts the task's own `BILLET_*` variables.

A worker writes those only to `os.environ`, because the C library keeps every value that a variable has ever had. So
Python's ways of starting a process are made to pass them on.
"""

import _posixsubprocess
import os
import posix
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

_CHANGING = (
    "TASK",
    "ATTEMPT",
    "PARENT",
    "JOB",
    "NAMESPACE",
    "PLACEMENT_GROUP",
    "BUNDLE_INDEX",
    "INHERIT_PLACEMENT_GROUP",
)
_ENVIRONMENT_ARGUMENT = 5
# What the worker has written to `os.environ` without the C library knowing.
_names: set[str] = set()


def export() -> None:
    """In a worker, copies the `BILLET_*` variables from `os.environ` to the C library's environment."""
    if _names:
        for name in _names.union(name for name in os.environ if name.startswith("BILLET_")):
            os.putenv(name, os.environ[name]) if name in os.environ else os.unsetenv(name)


def _exporting(start: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(start)
    def exporting(*args: Any, **kwargs: Any) -> Any:
        export()
        return start(*args, **kwargs)

    return exporting


def _passing_environ(spawn: Callable[..., int]) -> Callable[..., int]:
    @wraps(spawn)
    def passing(path: Any, argv: Any, env: Any, /, **kwargs: Any) -> int:
        return spawn(path, argv, os.environ if env is None else env, **kwargs)

    return passing


def take_over() -> None:
    _names.update(name for name in os.environ if name.startswith("BILLET_"))
    for name in (f"BILLET_{name}" for name in _CHANGING):
        _names.add(name)
        # Nothing should see the values of a task that has ended.
        os.unsetenv(name)
    fork_exec: Callable[..., int] = _posixsubprocess.fork_exec

    def passing_fork_exec(*given: Any) -> int:
        args = list(given)
        if args[_ENVIRONMENT_ARGUMENT] is None:
            args[_ENVIRONMENT_ARGUMENT] = [b"=".join(variable) for variable in os.environb.items()]
        return fork_exec(*args)

    _posixsubprocess.fork_exec = passing_fork_exec
    if subprocess := sys.modules.get("subprocess"):
        vars(subprocess)["_fork_exec"] = passing_fork_exec
    wrappers = {
        "system": _exporting,
        "execv": _exporting,
        "posix_spawn": _passing_environ,
        "posix_spawnp": _passing_environ,
    }
    for name, wrap in wrappers.items():
        vars(os)[name] = vars(posix)[name] = wrap(getattr(os, name))
    os.register_at_fork(after_in_child=export)
