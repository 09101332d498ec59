"""Calls that are made one at a time, which go straight to their actor's node."""

import os
import signal
import time
from contextlib import contextmanager

import billet
import pytest
from harness import holder, until
from test_actors import Counter, kind_of
from test_transfers import Network


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def until_direct(cluster, actor):
    """Calls the actor until it answers while the server is frozen."""

    def is_direct():
        for _ in range(10):
            actor.echo(0).result()
        with frozen(cluster.server):
            future = actor.echo(0)
            deadline = time.monotonic() + 0.5
            until(lambda: future.done() or time.monotonic() > deadline)
            is_answered = future.done()
        return future.result() == 0 and is_answered

    until(is_direct)


def test_output_exceptions_and_large_results_come_as_they_do_through_the_server(cluster, capsys):
    cluster.add_agent("a")
    with cluster.connect() as executor, executor.actor(Counter) as counter:
        until_direct(cluster, counter)
        for turn in range(50):
            assert counter.add().result() == 3 * turn + 1
            counter.say(f"turn {turn}").result()
            assert capsys.readouterr().out == f"turn {turn}\n"
            assert isinstance(counter.fail().exception(), KeyError)
            size = 2 ** (turn % 21)
            assert billet.apply(counter, lambda _, size: b"x" * size, size).result() == b"x" * size
            assert counter.echo(b"y" * size).result() == b"y" * size
            assert [call.result() for call in [counter.add(), counter.add()]] == [3 * turn + 2, 3 * turn + 3]
        until_direct(cluster, counter)


def test_a_direct_call_fails_with_its_process_and_later_ones_reach_the_next(cluster, tmp_path):
    cluster.add_agent("a")
    with cluster.connect() as executor, executor.options(restarts=1).actor(Counter) as counter:
        assert counter.add().result() == 1
        until_direct(cluster, counter)
        call = counter.hold(tmp_path / "held")
        os.kill(holder(tmp_path / "held"), signal.SIGKILL)
        assert kind_of(call) == "Crashed"
        until_direct(cluster, counter)
        assert counter.add().result() == 1
        billet.close(counter)
        assert kind_of(counter.add()) == "ActorEnded"


def test_each_call_runs_once_through_crashes_of_the_server_and_an_idle_connection_is_closed(cluster):
    agent = cluster.add_agent("a")

    def descriptors():
        return len(os.listdir(f"/proc/{agent.pid}/fd"))

    with cluster.connect() as executor, executor.actor(Counter) as counter:
        counter.echo(0).result()
        before = descriptors()
        for turn in range(3):
            until_direct(cluster, counter)
            cluster.server.kill()
            call = counter.add()
            cluster.start_server()
            totals = [call.result(), *(counter.add().result() for _ in range(99))]
            assert totals == list(range(100 * turn + 1, 100 * turn + 101))
        until(lambda: descriptors() <= before)


@pytest.mark.parametrize("uses_tls", [False, True])
def test_calls_skip_the_server_between_machines_and_go_through_it_once_that_way_is_cut(cluster, uses_tls):
    network = Network(cluster, uses_tls)
    network.add_agent("a")
    program = network.start("""
        class Log:
            count = 0

            def add(self, data):
                self.count += 1
                return self.count, data

        log, data = cluster.actor(Log), os.urandom(5000)
        assert [log.add(data).result() for _ in range(2000)] == [(count + 1, data) for count in range(2000)]
        pause()
        assert [log.add(data).result() for _ in range(100)] == [(count + 2001, data) for count in range(100)]
    """)
    assert sum(network.mebibytes("head")) < sum(network.mebibytes("laptop")) / 2
    network.shell(network.hosts["a"], "ip route add blackhole 10.0.0.3/32")
    network.finish(program)
