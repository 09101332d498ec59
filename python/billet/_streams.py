"""A worker's standard streams, which each task gets in working order whatever the last one did to them."""

import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def _open_output(descriptor: int) -> Any:
    return open(descriptor, "w", 1, encoding="utf-8", errors="backslashreplace", closefd=False)


class Streams:
    def __init__(self, restore_descriptors: Callable[[], None]) -> None:
        self._restore_descriptors = restore_descriptors
        self._stdin, self._stdout, self._stderr = sys.stdin, sys.stdout, sys.stderr
        for stream in (self._stdout, self._stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)

    def reset(self) -> None:
        """Flushes what a task has printed, and undoes what it has done to the streams."""
        if sys.stdout is not self._stdout or sys.stderr is not self._stderr or sys.stdin is not self._stdin:
            self._put_back()
        try:
            self._stdout.flush()
            self._stderr.flush()
            is_broken = self._stdin.closed
        except (OSError, ValueError):
            is_broken = True
        self._restore_descriptors()
        if is_broken:
            self._reopen()

    def _put_back(self) -> None:
        for name in ("stdout", "stderr"):
            # A task can have put any object in place of the stream.
            with suppress(Exception):
                getattr(sys, name).flush()
        # Dropping a task's wrapper may close the stream under it, which the flush that follows then finds.
        sys.stdin, sys.stdout, sys.stderr = self._stdin, self._stdout, self._stderr

    def _reopen(self) -> None:
        for name, descriptor in (("stdout", 1), ("stderr", 2)):
            try:
                getattr(sys, name).flush()
            except (OSError, ValueError):
                vars(sys)[name] = vars(sys)[f"__{name}__"] = _open_output(descriptor)
        vars(sys)["stdin"] = vars(sys)["__stdin__"] = open(os.devnull)  # noqa: SIM115
        self._stdin, self._stdout, self._stderr = sys.stdin, sys.stdout, sys.stderr
