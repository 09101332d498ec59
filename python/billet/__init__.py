"""Billet runs Python functions on a cluster, through a `concurrent.futures.Executor`.

with billet.connect() as cluster:  # or billet.local()
    print(cluster.submit(pow, 2, 10).result())
"""

from ._code import settings as _settings

# This runs first, to record the program's modules as they are imported and before the program changes them.
_settings.start()

# The command and the workers import this package too, and start several times faster without the client.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import joblib as joblib
    from ._actors import Actor, ActorInfo, apply, close, ended, info, kill
    from ._connect import check_alive, connect, current_placement_group, local
    from ._errors import Error, RemoteTraceback, TaskError
    from ._executor import Executor, Gang, Pool
    from ._future import Future
    from ._groups import Bundle, PlacementGroup
    from ._inspect import Event, FailedTask, JobInfo, LogPiece, RunningTask
    from ._quotas import Quota

    __version__: str
else:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name == "joblib":
            return import_module(".joblib", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module 'billet' has no attribute {name!r}")
        globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return list(_HOMES)


_HOMES = {
    **dict.fromkeys(["Actor", "ActorInfo", "apply", "close", "ended", "info", "kill"], "._actors"),
    **dict.fromkeys(["check_alive", "connect", "current_placement_group", "local"], "._connect"),
    **dict.fromkeys(["Error", "RemoteTraceback", "TaskError"], "._errors"),
    **dict.fromkeys(["Executor", "Gang", "Pool"], "._executor"),
    **dict.fromkeys(["Bundle", "PlacementGroup"], "._groups"),
    **dict.fromkeys(["Event", "FailedTask", "JobInfo", "LogPiece", "RunningTask"], "._inspect"),
    "Future": "._future",
    "Quota": "._quotas",
    "__version__": "._runtime",
}

__all__ = [
    "Actor",
    "ActorInfo",
    "Bundle",
    "Error",
    "Event",
    "Executor",
    "FailedTask",
    "Future",
    "Gang",
    "JobInfo",
    "LogPiece",
    "PlacementGroup",
    "Pool",
    "Quota",
    "RemoteTraceback",
    "RunningTask",
    "TaskError",
    "apply",
    "check_alive",
    "close",
    "connect",
    "current_placement_group",
    "ended",
    "info",
    "kill",
    "local",
]
