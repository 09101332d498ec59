"""What all of the Python measures share."""

import time
from collections.abc import Callable, Sequence

CPUS = 2


def check(results: Sequence[object], expected: Sequence[object]) -> None:
    if results != expected:
        raise RuntimeError("a task gave the wrong result")


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
