"""A fork server: an interpreter that has done a worker's imports, and that the agent's workers are forked from."""

import gc
import importlib
import os
import site
import sys

from ._native import serve_forks


def _installation() -> list[object]:
    """This changes when a package is installed or removed."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return [os.path.isdir(folder) and os.stat(folder).st_mtime_ns for folder in folders]


def serve() -> None:
    """Returns in each new worker."""
    installation = _installation()
    importlib.import_module("._hosting", __package__)
    # A collection in a worker would otherwise copy the pages of all that has been imported.
    gc.freeze()

    def fork() -> int | None:
        # Code in a `.pth` file may have started threads, which a fork would leave behind.
        is_as_new = _installation() == installation and len(os.listdir("/proc/self/task")) == 1
        return os.fork() if is_as_new else None

    variables = serve_forks(fork)
    if variables is None:
        sys.exit()
    for name, value in variables:
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    del sys.argv[1:]
    importlib.invalidate_caches()
