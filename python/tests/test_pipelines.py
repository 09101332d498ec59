"""Recall, cancels and blame stay exact for tasks that a worker process already has."""

import os
import signal
import sys
import threading
import time
from collections import Counter
from concurrent import futures

import pytest
from harness import hold, holder, is_running, until


def step(log, name):
    if name is None:
        return None
    with log.open("a") as file:
        file.write(f"{name}\n")
    if name == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if name == "hold":
        hold(log.with_name("held"))
    if name == "spin":
        log.with_name("held").write_text(str(os.getpid()))
        # One call that never lets go of the GIL.
        sum(range(10**15))
    return os.getpid()


def behind_short_tasks(executor, log, names):
    """The short ones open the window, so that the named ones are sent to the process together."""
    submitted = [executor.submit(step, log, name) for name in [None] * 3000 + names]
    return submitted[3000:]


def test_a_task_that_kills_its_worker_fails_alone_and_the_error_names_the_signal(single, tmp_path):
    results = behind_short_tasks(single, tmp_path / "log", [*range(50), "crash", *range(50, 100)])
    futures.wait(results)
    assert [index for index, future in enumerate(results) if future.exception()] == [50]
    assert results[50].exception().kind == "Crashed" and "SIGSEGV" in str(results[50].exception())
    assert Counter((tmp_path / "log").read_text().split()) == {"crash": 4} | {str(name): 1 for name in range(100)}


def test_tasks_behind_one_that_holds_the_gil_move_to_the_other_worker_and_run_once(executor, tmp_path):
    long, *short = behind_short_tasks(executor, tmp_path / "log", ["spin", *range(300)])
    assert not futures.wait(short, timeout=60).not_done and not long.done()
    assert Counter((tmp_path / "log").read_text().split()) == {"spin": 1} | {str(name): 1 for name in range(300)}
    worker = int(until(lambda: (tmp_path / "held").exists() and (tmp_path / "held").read_text()))
    assert long.cancel() and futures.wait([long]).done
    until(lambda: not is_running(worker))


def test_cancelling_tasks_in_a_pipeline_harms_no_other(cluster, tmp_path):
    # With no recalls, the tasks stay in the process until they are cancelled.
    cluster.start_server("--fixed-window")
    cluster.add_agent("a")
    with cluster.connect() as executor:
        held, skipped, last = behind_short_tasks(executor, tmp_path / "log", ["hold", "skipped", "last"])
        worker = holder(tmp_path / "held")
        skipped.cancel()
        until(lambda: cluster.json("status")["tasksInFlight"] == "2")
        assert is_running(worker)
        held.cancel()
        assert last.result() != worker and not is_running(worker)
    assert (tmp_path / "log").read_text().split() == ["hold", "last"]


def test_a_time_out_ends_only_its_own_task(single, tmp_path):
    held, after = behind_short_tasks(single.options(timeout=1), tmp_path / "log", ["hold", "after"])
    assert held.exception().kind == "TimedOut" and after.result() != holder(tmp_path / "held")


def test_at_most_once_is_not_retried_and_exceptions_are_only_if_asked(single, tmp_path):
    assert single.options(retries=0).submit(step, tmp_path / "log", "crash").exception().kind == "Crashed"
    assert (tmp_path / "log").read_text() == "crash\n"

    def flaky():
        return 1 // (int(os.environ["BILLET_ATTEMPT"]) // 3)

    assert isinstance(single.submit(flaky).exception(), ZeroDivisionError)
    assert single.options(retry_failed=True).submit(flaky).result() == 1


def test_new_functions_share_one_interpreter_and_other_environments_do_not(single):
    assert len({single.submit(lambda n=n: os.getpid()).result() for n in range(300)}) == 1
    assert single.options(env={"A": "1"}).submit(os.getpid).result() != single.submit(os.getpid).result()


def test_a_worker_that_died_while_idle_costs_no_task_a_retry(single):
    worker = single.submit(os.getpid).result()
    os.kill(worker, signal.SIGKILL)
    until(lambda: not is_running(worker))
    assert single.options(retries=0).submit(os.getpid).result() != worker


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_an_agent_that_ends_leaves_no_worker_and_loses_no_task(cluster, ending):
    first = cluster.add_agent("a")
    with cluster.connect() as executor:
        worker = executor.submit(os.getpid).result()
        results = executor.map(lambda number: time.sleep(0.0002) or number, range(5000))
        assert [next(results) for _ in range(500)] == list(range(500))
        first.send_signal(ending)
        first.wait()
        cluster.add_agent("a")
        assert list(results) == list(range(500, 5000))
    until(lambda: not is_running(worker))


def test_a_child_that_a_task_forks_never_answers_for_it(single):
    def fork(ending):
        if os.fork() == 0:
            return ending()
        return os.waitstatus_to_exitcode(os.wait()[1])

    assert list(single.map(fork, [lambda: sys.exit(3), lambda: None, lambda: 1 // 0])) == [3, 0, 1]
    assert list(single.map(abs, range(5))) == list(range(5))


def test_a_time_out_does_not_count_the_wait_for_a_slow_owner(single):
    timed, release = single.options(timeout=2), threading.Event()
    first = timed.submit(time.sleep, 0.2)
    first.add_done_callback(lambda _: release.wait())
    results = [timed.submit(bytes, 1 << 20) for _ in range(250)]
    # For twice the time-out, no result is read.
    threading.Timer(4, release.set).start()
    assert all(len(future.result()) == 1 << 20 for future in results)
