"""A program that submits faster than the cluster works waits in its own process."""

import itertools
import resource
import sys
import threading
from functools import partial

import billet
from harness import hold, holder, until


def test_a_generator_of_small_items_is_read_only_as_far_as_the_credit_and_the_backlog_go(cluster):
    read, size = itertools.count(), 900

    def items():
        while True:
            next(read)
            yield bytes(size)

    def flood():
        try:
            executor.map(len, items())
        except Exception as error:
            errors.append(error)

    executor, errors = cluster.connect(), []
    thread = threading.Thread(target=flood)
    thread.start()
    until(lambda: sys._current_frames()[thread.ident].f_code.co_name == "wait_while" and is_full(executor))
    executor.kill_workers()
    thread.join()
    assert errors and next(read) * size < 400 << 20


def is_full(executor):
    return executor._session.owner.has_backlog_of(64 << 20)


def test_large_functions_wait_in_the_caller_while_the_cluster_is_busy(cluster, tmp_path):
    cluster.add_agent("a")
    with cluster.connect() as executor:
        executor.submit(hold, tmp_path / "held")
        holder(tmp_path / "held")
        futures = []
        functions = (partial(len, bytes([number]) * (20 << 20)) for number in range(30))
        thread = threading.Thread(target=lambda: futures.extend(map(executor.submit, functions)))
        thread.start()
        until(lambda: len(futures) >= 16 and is_full(executor))
        assert int(cluster.json("status")["jobs"]) <= 14 and len(futures) <= 18
        (tmp_path / "held").unlink()
        thread.join()
        assert [future.result() for future in futures] == [20 << 20] * 30


def test_a_local_cluster_raises_the_limit_of_descriptors():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    with billet.local({"CPU": 1}):
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == min(hard, 1 << 16)
