"""Futures as arguments."""

import asyncio
import concurrent.futures
import dataclasses
import operator
import pickle
import sys
from functools import partial

import billet
import numpy
import pytest
from harness import hold, holder

LARGE = 1 << 17


@dataclasses.dataclass
class Box:
    content: object


class Log:
    def __init__(self, *first):
        self.items = list(first)

    def add(self, item):
        self.items.append(item)
        return self.items

    def echo(self, item):
        return item

    def repeat(self, item, count):
        for _ in range(count):
            yield item


def after(path, result):
    hold(path)
    return result


@pytest.mark.parametrize("size", [1, LARGE])
def test_a_future_anywhere_in_the_arguments_arrives_as_its_result(executor, tmp_path, size):
    data = numpy.arange(size)
    finished = executor.submit(numpy.arange, size)
    finished.result()
    futures = [executor.submit(after, tmp_path / "held", data), finished, executor.put(data)]

    def last(a, b, *, c):
        assert b["key"][0].content is b["key"][1]
        return a[-1] + b["key"][1][-1] + c[-1]

    results = [executor.submit(last, it, {"key": (Box(it), it)}, c=it) for it in futures]
    results += [executor.submit(partial(last, it, {"key": (Box(it), it)}), c=it) for it in futures]
    mapped = executor.map(partial(numpy.add, futures[0]), futures)
    holder(tmp_path / "held")
    assert not results[0].done()
    (tmp_path / "held").unlink()
    assert [result.result() for result in results] == [3 * (size - 1)] * 6
    assert [array[-1] for array in mapped] == [2 * (size - 1)] * 3
    assert all((future.result() == data).all() for future in futures)
    assert executor.gang(2).submit(len, futures[0]).result() == [size] * 2


def test_a_task_that_waits_holds_up_neither_later_tasks_nor_a_cpu(executor, tmp_path, capsys):
    def shout(text):
        print(text)
        return text.upper()

    waiting = executor.submit(shout, executor.submit(after, tmp_path / "held", "first"))
    assert executor.submit(shout, "second").result() == "SECOND"
    holder(tmp_path / "held")
    (tmp_path / "held").unlink()
    assert (waiting.result(), capsys.readouterr().out) == ("FIRST", "second\nfirst\n")


def test_the_failure_or_the_cancel_of_an_input_is_that_of_the_task(executor, tmp_path):
    failing = executor.submit(operator.truediv, 1, executor.submit(after, tmp_path / "held", 0))
    early = executor.submit(abs, executor.submit(abs, failing))
    cancelled = executor.submit(abs, failing)
    behind = executor.submit(abs, executor.submit(abs, cancelled))
    holder(tmp_path / "held")
    assert cancelled.cancel()
    concurrent.futures.wait([behind])
    (tmp_path / "held").unlink()
    assert isinstance(early.exception(), ZeroDivisionError) and behind.cancelled()
    assert isinstance(executor.submit(abs, failing).exception(), ZeroDivisionError)
    with pytest.raises(concurrent.futures.CancelledError):
        executor.submit(abs, cancelled).result()
    crashed = executor.options(retries=0).submit(lambda: __import__("os")._exit(1))
    assert executor.submit(abs, crashed).exception().kind == executor.submit(abs, crashed).exception().kind == "Crashed"


def test_cancelling_a_task_that_had_waited_ends_its_process(executor, tmp_path):
    future = executor.submit(hold, executor.submit(lambda: tmp_path / "held"))
    holder(tmp_path / "held")
    assert future.cancel()
    assert executor.options(resources={"CPU": 1}).gang(2, strategy="SPREAD").submit(int).result() == [0, 0]


def test_calls_take_futures_and_keep_their_order(executor, tmp_path):
    large, small = numpy.ones(LARGE), executor.options(resources={"CPU": 0.1})
    with executor.actor(Log, executor.submit(abs, -1)) as log:
        log.add(executor.submit(after, tmp_path / "held", 2))
        failed = log.add(executor.submit(operator.truediv, 1, 0))
        last = log.add(3)
        holder(tmp_path / "held")
        (tmp_path / "held").unlink()
        assert last.result() == [1, 2, 3] and isinstance(failed.exception(), ZeroDivisionError)
        assert executor.submit(numpy.sum, log.echo(log.echo(large))).result() == LARGE
        assert [item.sum() for item in log.repeat.stream(executor.put(large), 5)] == [LARGE] * 5
    with small.gang(2).actor(Log) as ranks:
        assert ranks.echo.each([executor.submit(abs, -1), 2]).result() == [1, 2]
        assert executor.submit(numpy.sum, ranks.echo(large)).result() == 2 * LARGE
        assert executor.submit(numpy.sum, ranks[1].echo(large)).result() == LARGE
    with small.pool(2).actor(Log) as pool:
        assert [it.sum() for it in pool.echo.map([pool.echo(large), large])] == [LARGE] * 2


def test_a_long_chain_and_many_inputs_need_no_recursion(single):
    future = single.put(0)
    for _ in range(sys.getrecursionlimit() * 2):
        future = single.submit(operator.add, future, 1)
    assert future.result() == sys.getrecursionlimit() * 2
    # Together, these are more than passes through the server.
    assert (
        single.submit(lambda parts: sum(map(len, parts)), [single.submit(bytes, 200) for _ in range(10_000)]).result()
        == 2_000_000
    )


def test_futures_from_elsewhere_work_or_say_what_to_do(executor, single):
    plain = concurrent.futures.Future()
    total = executor.submit(lambda *parts: sum(map(len, parts)), plain, single.submit(bytes, LARGE), single.put("ab"))
    plain.set_result([1])
    assert total.result() == LARGE + 3

    async def pass_task():
        task = asyncio.ensure_future(asyncio.sleep(0))
        with pytest.raises(TypeError, match="await it"):
            executor.submit(abs, task)
        await task

    asyncio.run(pass_task())
    with pytest.raises(TypeError, match="only as an argument"):
        pickle.dumps(total)


def test_a_task_gets_the_class_of_a_result_that_it_never_names(shared):
    script = """
        import billet, dataclasses, os, time

        @dataclasses.dataclass
        class Point:
            x: int

        def make():
            return Point(3)

        def use(point):
            return point.x

        with billet.connect() as cluster:
            elsewhere = cluster.options(env={"WORKER": "another"})
            print(elsewhere.submit(use, cluster.submit(make)).result())
    """
    assert shared.run(sys.executable, shared.write("points.py", script)) == "3\n"


def test_a_result_that_stayed_on_its_node_is_gone_with_the_connection(tmp_path):
    with billet.local({"CPU": 1}) as cluster:
        kept = cluster.submit(after, tmp_path / "held", bytes(LARGE))
        length, plain = cluster.submit(len, kept), cluster.submit(bytes, LARGE)
        holder(tmp_path / "held")
        (tmp_path / "held").unlink()
        mapped = cluster.map(numpy.ones, [LARGE])
    assert length.result() == len(plain.result()) == next(mapped).sum() == LARGE
    with pytest.raises(billet.TaskError, match="before closing") as raised:
        kept.result()
    assert raised.value.kind == "ValueLost"


def test_asyncio_gets_a_result_that_is_on_a_node_or_its_error():
    async def read(future):
        return await asyncio.gather(future, asyncio.wrap_future(future), return_exceptions=True)

    with billet.local({"CPU": 1}) as cluster:
        assert asyncio.run(read(cluster.put(bytes(LARGE)))) == [bytes(LARGE)] * 2
        assert cluster.put(bytes(LARGE)).result(timeout=0) == bytes(LARGE)
        unread = cluster.put(bytes(LARGE))
    assert [error.kind for error in asyncio.run(read(unread))] == ["ValueLost"] * 2
