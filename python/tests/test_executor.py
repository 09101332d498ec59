"""The executor keeps the promises of concurrent.futures."""

import asyncio
import itertools
import os
import socket
import subprocess
import sys
import threading
import time
import types
import weakref
from concurrent import futures
from urllib.error import HTTPError

import billet
import pytest
from harness import hold, holder, is_running, until


def test_futures_work_with_wait_as_completed_and_asyncio(executor):
    assert isinstance(executor, futures.Executor)
    squares = [executor.submit(pow, number, exp=2) for number in range(200)]
    assert sorted(future.result() for future in futures.as_completed(squares)) == [n * n for n in range(200)]
    assert futures.wait(squares).not_done == set()

    async def main():
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(executor, divmod, 7, by) for by in (2, 3)))

    assert asyncio.run(main()) == [(3, 1), (2, 1)]


def test_map_keeps_the_order_and_raises_in_its_place(executor):
    assert list(executor.map(lambda a, b: a - b, range(20_000), itertools.repeat(1))) == list(range(-1, 19_999))
    assert list(executor.map(abs, [])) == []
    results = executor.map(lambda by: 6 // by, [1, 2, 0, 3])
    assert (next(results), next(results)) == (6, 3)
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_map_with_a_buffer_takes_an_endless_iterator(executor):
    items = itertools.count()
    assert list(itertools.islice(executor.map(str, items, buffersize=4), 10)) == [str(n) for n in range(10)]
    assert next(items) == 14
    for count, size in itertools.product(range(4), (1, 2)):
        assert list(executor.map(abs, range(count), buffersize=size)) == list(range(count))


def test_a_map_that_times_out_ends_its_tasks(executor, tmp_path):
    results = executor.map(hold, [tmp_path / "held"], timeout=0)
    worker = holder(tmp_path / "held")
    with pytest.raises(futures.TimeoutError):
        next(results)
    until(lambda: not is_running(worker))


def test_leaving_waits_for_the_tasks_and_refuses_more(shared):
    with shared.connect() as executor:
        future, results = executor.submit(time.sleep, 0.1), executor.map(abs, [-1, -2])
        with executor.options(priority=1) as view:
            inner = view.submit(abs, -3)
        assert inner.done() and executor.submit(abs, -4).result() == 4
    assert future.done() and list(results) == [1, 2]
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)


def test_a_shutdown_that_does_not_wait_still_finishes_the_tasks(shared, tmp_path):
    executor = shared.connect()
    future = executor.submit(hold, tmp_path / "held")
    executor.shutdown(wait=False)
    holder(tmp_path / "held")
    (tmp_path / "held").unlink()
    assert future.result() is None
    shared.until_idle()


def test_cancel_futures_lets_running_tasks_finish_and_starts_no_other(cluster, tmp_path):
    # With no recalls, the later tasks are already in the worker process.
    cluster.start_server("--fixed-window")
    cluster.add_agent("a")
    executor = cluster.connect()
    running, *pipelined = [executor.submit(hold, tmp_path / f"held{number}") for number in range(20)]
    holder(tmp_path / "held0")
    mapped, gang = executor.map(hold, [tmp_path / "mapped"]), executor.gang(1).submit(hold, tmp_path / "rank")
    executor.shutdown(wait=False, cancel_futures=True)
    until(lambda: all(future.cancelled() for future in [*pipelined, gang]))
    with pytest.raises(futures.CancelledError):
        next(mapped)
    (tmp_path / "held0").unlink()
    assert running.result() is None and not list(tmp_path.glob("held*"))


class Formats(Exception):
    def __init__(self, item):
        super().__init__(f"bad item {item}")
        self.item = item


class Empty(Exception):
    def __len__(self):
        return 0


class Missing(FileNotFoundError):
    def __init__(self, *, path):
        super().__init__(2, "no such thing", path)


def http_error():
    return HTTPError("http://example.invalid/", 404, "Not Found", None, socket.socket().makefile("rb"))


@pytest.mark.parametrize(
    "make", [lambda: Formats(7), lambda: NeedsTwo("a", "b"), lambda: Missing(path="p"), Empty, http_error]
)
def test_an_exception_keeps_its_type_message_and_attributes_whatever_its_constructor_takes(executor, make):
    expected = make()
    for wait in (executor.submit(fail_with, make).result, lambda: list(executor.map(fail_with, [make]))):
        with pytest.raises(type(expected)) as raised:
            wait()
        assert str(raised.value) == str(expected) and raised.value.args == expected.args
        for name in ("item", "code", "errno", "filename"):
            assert getattr(raised.value, name, None) == getattr(expected, name, None)


def test_an_exception_comes_back_as_itself_with_the_remote_traceback(executor):
    class Rejected(Exception):
        pass

    def deep_inside(size):
        raise Rejected("x" * size, 7)

    for size in (1, 1_000_000):
        error = executor.submit(deep_inside, size).exception()
        assert type(error) is Rejected and error.args == ("x" * size, 7)
        assert __file__ in str(error.__cause__) and "in deep_inside\n    raise Rejected(" in str(error.__cause__)
    assert executor.submit(sys.exit, 3).exception().code == 3


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(first + second)


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def fail_with(make):
    raise make()


@pytest.mark.parametrize(
    ("task", "texts"),
    [
        (threading.Lock, ["result cannot be pickled", "_thread.lock"]),
        (Unloadable, ["result cannot be unpickled", "Traceback", "not a number"]),
        (lambda: fail_with(lambda: ValueError(threading.Lock())), ["exception cannot be pickled", "in fail_with"]),
        (lambda: fail_with(lambda: ValueError(Unloadable())), ["exception cannot be unpickled", "in fail_with"]),
    ],
)
def test_what_cannot_travel_fails_its_task_with_the_traceback_as_text(executor, task, texts):
    errors = [executor.submit(lambda: task()).exception()]
    errors.append(pytest.raises(billet.TaskError, list, executor.map(lambda _: task(), [0])).value)
    for error in errors:
        assert type(error) is billet.TaskError and all(text in str(error) for text in texts), error
    assert executor.submit(abs, -1).result() == 1


def test_prints_reach_the_owner_before_the_result(executor, capsys):
    def chatty(number):
        print(f"out {number} é")
        print(f"err {number}", file=sys.stderr)

    list(executor.map(chatty, range(500)))
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == sorted(f"out {number} é" for number in range(500))
    assert sorted(err.splitlines()) == sorted(f"err {number}" for number in range(500))
    executor.submit(lambda: (subprocess.call(["echo", "child"]), print("no newline", end=""))).result()
    assert capsys.readouterr().out == "child\nno newline"


def test_prints_reach_any_object_that_stands_in_for_stdout(executor, monkeypatch):
    written = []
    monkeypatch.setattr(sys, "stdout", types.SimpleNamespace(write=written.append))
    executor.submit(print, "remote").result()
    assert "".join(written) == "remote\n"


def test_an_option_of_the_wrong_type_is_named(executor):
    with pytest.raises(TypeError, match="the option timeout cannot be '5s': must be real number"):
        executor.options(timeout="5s")
    with pytest.raises(TypeError, match="the option bundle_index cannot be -1"):
        executor.options(bundle_index=-1)


def test_the_object_of_a_submitted_method_is_not_kept_alive(executor):
    class Model:
        def predict(self):
            return 1

    model = Model()
    reference = weakref.ref(model)
    assert executor.submit(model.predict).result() == 1
    del model
    assert reference() is None


def test_a_gang_is_refused_after_shutdown(executor):
    derived = executor.options(priority=1)
    derived.shutdown()
    with pytest.raises(RuntimeError, match="after shutdown"):
        derived.gang(1).submit(int)


def test_an_exception_that_is_too_large_to_send_says_so(executor):
    def fail():
        error = ValueError("small text")
        error.data = bytes(257 << 20)
        raise error

    with pytest.raises(billet.TaskError, match=r"exception has \d+ bytes, and the limit is(?s:.*)small text"):
        executor.submit(fail).result()


def test_each_task_and_its_children_see_its_own_variables(executor):
    def variables(_):
        child = subprocess.check_output(["sh", "-c", "echo $BILLET_TASK $BILLET_PARENT"], text=True).split()
        assert child == [os.environ["BILLET_TASK"], os.environ["BILLET_PARENT"]]
        return child[0], child[1].rpartition("/")[2], os.environ["RATE"]

    results = executor.options(env={"RATE": "1"}).map(variables, range(12))
    assert list(results) == [(str(index), str(index), "1") for index in range(12)]


@pytest.mark.parametrize(
    "options", [{"resources": {"CPU": -1}}, {"timeout": float("nan")}, {"bundle_index": 0}, {"selector": "a b"}]
)
def test_bad_options_are_refused_where_they_are_given(executor, options):
    with pytest.raises(ValueError):
        executor.options(**options)


def test_the_health_check_needs_no_token_and_says_what_is_wrong(shared):
    assert billet.check_alive(shared.address) == billet.__version__
    with pytest.raises(billet.Error, match="connection refused"):
        billet.check_alive(shared.address.replace(":2", ":1"))
    with pytest.raises(ValueError, match="no port"):
        billet.check_alive("localhost")
    with pytest.raises(billet.Error, match="another token"):
        billet.connect(shared.address, token="wrong")


def test_an_executor_from_options_shuts_down_only_its_own_work(executor, tmp_path):
    first, second = executor.options(priority=1), executor.options(priority=1)
    kept, dropped = first.submit(hold, tmp_path / "kept"), second.submit(hold, tmp_path / "dropped")
    results = second.map(hold, [tmp_path / "mapped"])
    second.kill_workers()
    assert dropped.cancelled() and not kept.done()
    holder(tmp_path / "kept")
    (tmp_path / "kept").unlink()
    assert kept.result() is None
    with pytest.raises(futures.CancelledError):
        next(results)


def test_callbacks_that_shut_down_or_exit_strand_no_future(shared, tmp_path):
    executor = shared.connect()
    held = executor.submit(hold, tmp_path / "held")
    held.add_done_callback(lambda _: executor.shutdown())
    others = [executor.submit(time.sleep, 0.001) for _ in range(50)]
    exits = executor.submit(hold, tmp_path / "exits")
    exits.add_done_callback(sys.exit)
    for name in ("held", "exits"):
        holder(tmp_path / name)
        (tmp_path / name).unlink()
    assert not futures.wait([*others, held, exits], timeout=60).not_done
    shared.until_idle()


def test_a_buffered_map_that_is_never_read_leaves_no_job(executor, shared):
    executor.map(abs, itertools.count(), buffersize=2)
    until(lambda: "jobs" not in shared.json("status"))


def test_tasks_follow_the_callers_directory(executor, tmp_path, monkeypatch):
    assert executor.submit(os.getcwd).result() == os.getcwd()
    monkeypatch.chdir(tmp_path)
    assert executor.submit(os.getcwd).result() == str(tmp_path)


def test_map_gives_results_as_they_finish_and_exceptions_as_results(executor, tmp_path):
    def wait_or_divide(number):
        while number == 1 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return 6 // number

    class Divider:
        def divide(self, number):
            return wait_or_divide(number)

    one_object = executor.options(concurrency=2).actor(Divider).divide.map
    for run in (lambda *args, **options: executor.map(wait_or_divide, *args, **options), one_object):
        results = run([1, 0, 2], ordered=False, return_exceptions=True)
        assert sorted(type(next(results)).__name__ for _ in range(2)) == ["ZeroDivisionError", "int"]
        (tmp_path / "go").touch()
        assert list(results) == [6]
        assert [type(it) for it in run([0, 3], return_exceptions=True, buffersize=1)] == [ZeroDivisionError, int]
        (tmp_path / "go").unlink()


def test_an_initializer_runs_once_in_each_worker_of_its_own_executor(shared):
    script = """
import billet, os
MODEL, CALLS = None, []

def load(name):
    global MODEL, FRESH
    MODEL, FRESH = name, 1
    CALLS.append(name)

def use(_):
    return MODEL, len(CALLS), FRESH

class User:
    def use(self):
        return use(0)

with billet.connect() as cluster:
    first, second = (cluster.options(initializer=load, initargs=[name]) for name in "ab")
    for executor in (first, second, first.options(retries=1)):
        print({*executor.map(use, range(50)), executor.submit(use, 0).result()})
    print(first.actor(User).use().result(), cluster.submit(lambda: MODEL).result())
    named = first.options(name="user")
    assert billet.info(named.actor(User)).id == billet.info(second.options(name="user").actor(User)).id
    print(repr(cluster.options(initializer=int, initargs=["x"]).submit(abs, 1).exception())[:10])
"""
    expected = ["{('a', 1, 1)}", "{('b', 1, 1)}", "{('a', 1, 1)}", "('a', 1, 1) None", "ValueError"]
    assert shared.run(sys.executable, "-c", script).splitlines() == expected
