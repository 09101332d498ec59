"""What becomes of an actor and its calls when connections, servers, processes and nodes fail."""

import os
import socket
import threading
import time
from contextlib import suppress

import billet
import pytest
from harness import BILLET, hold, holder, is_running, new_address, until
from test_actors import Counter, kind_of


class Proxy:
    """Passes connections on to a server, and can break them."""

    def __init__(self, target):
        self.address, self._target, self._sockets, self.accepted = new_address(), target, [], 0
        host, port = self.address.split(":")
        self._listener = socket.create_server((host, int(port)))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        host, port = self._target.split(":")
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                far = socket.create_connection((host, int(port)))
                self._sockets += [near, far]
                self.accepted += 1
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    @staticmethod
    def _copy(source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)

    def cut(self):
        while self._sockets:
            with self._sockets.pop() as broken, suppress(OSError):
                broken.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()


def test_each_of_100_000_calls_runs_once_and_in_order_through_broken_connections_and_crashes(cluster):
    with Proxy(cluster.address) as callers, Proxy(cluster.address) as agents:
        cluster.add_agent("a", "--address", agents.address)
        with billet.connect(callers.address, token_file=cluster.token_file) as executor:
            counter = executor.actor(Counter)
            replies, futures = [], []
            for round in range(20):
                for _ in range(5000):
                    futures.append(counter.add())
                    futures[-1].add_done_callback(lambda future: replies.append(future.result()))
                futures[-4000].result()
                [callers.cut, callers.cut, agents.cut, callers.cut, agents.cut][round % 5]()
            futures[-1].result()
            assert replies == list(range(1, 100_001)) and callers.accepted > 10 and agents.accepted > 5


def test_an_actor_keeps_its_state_while_the_server_restarts(cluster):
    cluster.add_agent("a", resources="CPU=3")
    with cluster.connect() as executor:
        counter, ranks = executor.options(name="total").actor(Counter), executor.gang(2).actor(Counter)
        pool = executor.pool(1).actor(Counter)
        for round in range(3):
            futures = [actor.add() for _ in range(1000) for actor in (counter, ranks, pool)]
            futures[300].result()
            cluster.start_server()
            total = 1000 * (round + 1)
            assert [future.result() for future in futures[-3:-1]] == [total, [total, total]]
            assert max(future.result() for future in futures[2::3]) == total
        cluster.start_server()
        assert executor.get_actor("total").add().result() == 3001
        assert cluster.json("status")["freeResources"].get("CPU", 0) == 0


def test_a_killed_process_fails_the_running_call_and_the_waiting_ones_say_that_they_never_started(executor, tmp_path):
    counter = executor.actor(Counter)
    running, waiting = counter.hold(tmp_path / "gate"), [counter.add() for _ in range(10)]
    os.kill(holder(tmp_path / "gate"), 9)
    assert kind_of(running) == "Crashed" and "may have run" in str(running.exception())
    for future in waiting:
        assert kind_of(future) == "ActorEnded" and "never started" in str(future.exception())
        assert "its process died: ended by signal: 9" in str(future.exception())


def test_no_call_hangs_on_a_lost_node_and_a_blocked_loop_is_not_taken_for_one(cluster, tmp_path):
    class Blocker(Counter):
        async def block(self, seconds):
            time.sleep(seconds)  # noqa: ASYNC251

    cluster.start_server("--node-timeout", "2s")
    agent = cluster.add_agent("a")
    with cluster.connect() as executor:
        counter = executor.actor(Blocker)
        assert counter.block(3).result() is None
        calls = [counter.hold(tmp_path / "gate"), *(counter.add() for _ in range(10))]
        pid = holder(tmp_path / "gate")
        agent.kill()
        assert {kind_of(call) for call in calls} == {"NodeLost"} and "may have run" in str(calls[0].exception())
        assert kind_of(counter.add()) == "ActorEnded"
        until(lambda: not is_running(pid))


class SlowToRestart(Counter):
    def __init__(self, path):
        super().__init__()
        if path.with_name("restart").exists():
            hold(path)


def test_calls_wait_in_order_for_a_restart_and_restarts_run_out(executor, tmp_path):
    counter = executor.options(restarts=1).actor(SlowToRestart, tmp_path / "constructor")
    running, early = counter.hold(tmp_path / "gate"), [counter.add() for _ in range(3)]
    pid = holder(tmp_path / "gate")
    (tmp_path / "restart").touch()
    os.kill(pid, 9)
    holder(tmp_path / "constructor")
    late = [counter.add() for _ in range(3)]
    until(lambda: "waiting for its constructor" in (late[0].waiting_reason or ""))
    assert billet.info(counter).state == "RESTARTING"
    (tmp_path / "constructor").unlink()
    assert kind_of(running) == "Crashed" and [future.result() for future in early + late] == [1, 2, 3, 4, 5, 6]
    assert billet.info(counter).restarts == 1
    assert kind_of(billet.apply(counter, lambda _: os._exit(7))) == "Crashed"
    assert billet.ended(counter).result() == "its process died: exit status 7"


def test_with_nowhere_to_restart_calls_say_why_they_wait_and_time_out(cluster):
    cluster.start_server("--node-timeout", "1s")
    agent = cluster.add_agent("a", resources="CPU=1,disk=1")
    cluster.add_agent("b")
    with cluster.connect() as executor:
        counter = executor.options(resources={"disk": 1}, restarts=1, timeout=3).actor(Counter)
        until(lambda: billet.info(counter).state == "READY")
        agent.kill()
        until(lambda: billet.info(counter).state == "RESTARTING")
        with pytest.raises(billet.TaskError, match="timed out after 3 s.*cannot fit: the actor needs 1 disk"):
            counter.add(100).result()
        cluster.add_agent("c", resources="CPU=1,disk=1")
        until(lambda: billet.info(counter).state == "READY")
        assert counter.add().result() == 1


def test_a_drain_moves_an_actor_with_restarts_uncounted_and_ends_one_without(cluster):
    agent = cluster.add_agent("a")
    with cluster.connect() as executor:
        movable, fixed = executor.options(restarts=1).actor(Counter), executor.actor(Counter)
        assert movable.add().result() == fixed.add().result() == 1
        cluster.add_agent("b")
        cluster.run(BILLET, "node", "drain", "a")
        assert billet.ended(fixed).result() == "node a was drained" and agent.wait() == 0
        assert movable.add().result() == 1
        assert (billet.info(movable).restarts, billet.info(movable).members[0].node) == (0, "b")


def test_an_actor_ends_with_its_group(executor):
    with executor.placement_group([{"CPU": 1}]) as group:
        counter = executor.options(group=group, resources={"CPU": 1}, restarts=5).actor(Counter)
        assert counter.add().result() == 1
    assert billet.ended(counter).result() == f"its group, {group.id}, was removed"
