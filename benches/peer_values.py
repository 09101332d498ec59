"""The measures of values, on Billet and on Ray."""

import statistics
from collections.abc import Callable
from typing import Any

import numpy
from measuring import check, timed

ARRAY_BYTES = 100_000_000


def echo(data: object) -> object:
    return data


def make(size: int) -> Any:
    return numpy.ones(size // 8)


def total(array: Any) -> float:
    return float(array.sum())


def element(array: Any, index: int) -> float:
    return float(array[index])


def add(a: int, b: int) -> int:
    return a + b


class BilletValues:
    def __init__(self, executor: Any) -> None:
        self._executor = executor

    def remote(self, function: Callable[..., object], node: int | None = None) -> Callable[..., Any]:
        executor = self._executor if node is None else self._executor.options(resources={f"node{node}": 1})
        return lambda *args: executor.submit(function, *args)

    def put(self, data: object) -> Any:
        return self._executor.put(data)

    def get(self, futures: list[Any]) -> list[Any]:
        return [future.result() for future in futures]


class RayValues(BilletValues):
    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._functions: dict[tuple[object, int | None], Any] = {}

    def remote(self, function: Callable[..., object], node: int | None = None) -> Callable[..., Any]:
        if (function, node) not in self._functions:
            resources = {} if node is None else {f"node{node}": 1}
            self._functions[function, node] = self._ray.remote(num_cpus=1, resources=resources)(function)
        return lambda *args: self._functions[function, node].remote(*args)

    def put(self, data: object) -> Any:
        return self._ray.put(data)

    def get(self, futures: list[Any]) -> list[Any]:
        return list(self._ray.get(futures))


def milliseconds(rounds: int, work: Callable[[], object]) -> float:
    return 1e3 * statistics.median(timed(work) for _ in range(rounds))


def round_trips(system: BilletValues, kind: str, size: int) -> float:
    """Results are compared outside the timing."""
    numbers = numpy.arange(size // 8, dtype=float)
    data: Any = numbers.tobytes() if kind == "bytes" else numbers
    if kind == "frame":
        import pandas

        data = pandas.DataFrame(numbers.reshape(-1, 5), columns=list("abcde"))
    call = system.remote(echo)

    def once() -> float:
        results: list[Any] = []
        seconds = timed(lambda: results.extend(system.get([call(data)])))
        check([results[0] == data if kind == "bytes" else numpy.array_equal(results[0], data)], [True])
        return seconds

    return 1e3 * statistics.median(once() for _ in range(max(3, min(200, 1_000_000_000 // size))))


def hand_over(system: BilletValues, maker: int | None, user: int | None) -> float:
    """One task makes an array, and another sums it."""
    first, then = system.remote(make, maker), system.remote(total, user)
    return milliseconds(9, lambda: check(system.get([then(first(ARRAY_BYTES))]), [ARRAY_BYTES // 8]))


def broadcast(system: BilletValues, count: int) -> float:
    """An array that is on node 0 already goes to this many others."""
    made = system.remote(make, 0)(ARRAY_BYTES)
    # This is the first use of the array, so it stays on its node.
    system.get([system.remote(total, 0)(made), *(system.remote(make, node + 1)(8) for node in range(count))])
    calls = [system.remote(element, node + 1) for node in range(count)]
    return milliseconds(1, lambda: check(system.get([call(made, -1) for call in calls]), [1] * count))


def shared(system: BilletValues, count: int) -> float:
    array, call = system.put(numpy.arange(ARRAY_BYTES // 8, dtype=float)), system.remote(element)
    indexes = [index * 7919 % (ARRAY_BYTES // 8) for index in range(count)]
    return count / timed(lambda: check(system.get([call(array, index) for index in indexes]), indexes))


def chain(system: BilletValues, count: int) -> float:
    call = system.remote(add)

    def work() -> None:
        last = call(0, 1)
        for _ in range(count - 1):
            last = call(last, 1)
        check(system.get([last]), [count])

    return count / timed(work)


def tree(system: BilletValues, leaves: int) -> float:
    call = system.remote(add)

    def work() -> None:
        level = [call(leaf, 0) for leaf in range(leaves)]
        while len(level) > 1:
            level = list(map(call, level[::2], level[1::2]))
        check(system.get(level), [sum(range(leaves))])

    return (2 * leaves - 1) / timed(work)


def measure(system: BilletValues, name: str, count: int) -> float:
    match name:
        case "array" | "frame" | "bytes":
            return round_trips(system, name, count)
        case "one-node":
            return hand_over(system, None, None)
        case "two-nodes":
            return hand_over(system, 0, 1)
    return {"shared": shared, "chain": chain, "tree": tree, "broadcast": broadcast}[name](system, count)
