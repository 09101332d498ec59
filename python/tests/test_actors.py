"""One object: its calls, its life and its handles."""

import asyncio
import concurrent.futures
import fcntl
import gc
import json
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import billet
import pytest
from harness import BILLET, hold, holder, is_running, until


class Counter:
    def __init__(self, start=0):
        self.value = start

    def add(self, amount=1):
        self.value += amount
        return self.value

    def echo(self, value):
        return value

    def hold(self, path):
        hold(path)

    def fail(self):
        raise KeyError("missing")

    def count(self, stop):
        for self.value in range(stop):
            yield self.value

    def say(self, text):
        print(text)
        print(text.upper(), end="", file=sys.stderr)

    def __call__(self):
        return "called"


def kind_of(future):
    return future.exception().kind


def test_calls_run_in_order_on_one_object_and_an_exception_costs_no_state(executor):
    with executor.actor(Counter, start=5) as counter:
        futures = [counter.add(1) for _ in range(5000)]
        with pytest.raises(KeyError, match="missing") as caught:
            counter.fail().result()
        assert "in fail" in str(caught.value.__cause__)
        assert [future.result() for future in futures] == list(range(6, 5006))
        assert billet.apply(counter, lambda it, scale: it.value * scale, 2).result() == 10010
        assert list(counter.add.map([1, 2], buffersize=1)) == [5006, 5008]
        assert counter().result() == "called"
        assert counter.echo(b"x" * 5_000_000).result() == b"x" * 5_000_000
        about = billet.info(counter)
        assert (about.outcome, about.state, about.restarts) == ("CREATED", "READY", 0)
        assert about.members[0].pid == billet.apply(counter, lambda _: os.getpid()).result()
        ending = billet.ended(counter)
    assert not is_running(about.members[0].pid)
    assert ending.result() == "it was closed"
    assert kind_of(counter.add()) == "ActorEnded"


def test_bad_input_fails_the_call_that_caused_it(executor):
    with executor.actor(Counter) as counter:
        with pytest.raises(AttributeError, match="Counter, has no method 'value'"):
            counter.value()
        with pytest.raises(TypeError, match="cannot pickle"):
            counter.add(threading.Lock())
        with pytest.raises(TypeError, match="unexpected keyword"):
            counter.add(by=1).result()
        with pytest.raises(TypeError, match=r"count.stream\("):
            counter.count(3).result()
        with pytest.raises(billet.TaskError, match="cannot be pickled"):
            billet.apply(counter, lambda _: threading.Lock()).result()
        with pytest.raises(TypeError, match="only a gang has ranks"):
            counter[0]
        assert counter.add().result() == 1
    with pytest.raises(TypeError, match="from a class"):
        executor.actor(Counter())
    with pytest.raises(ValueError, match="the limit is 67108864"):
        executor.actor(Counter, b"x" * (64 << 20))
    with pytest.raises(ValueError, match="concurrency must be from 1"):
        executor.options(concurrency=0)
    with pytest.raises(billet.Error, match="the actor needs 1 GPU"):
        executor.options(resources={"GPU": 1}, fail_if_infeasible=True).actor(Counter)
    with pytest.raises(billet.Error, match='there is no actor "nobody"'):
        executor.get_actor("nobody")


class Broken(Counter):
    def __init__(self):
        raise FileNotFoundError(2, "no such model", "model.pt")


def test_a_constructors_exception_reaches_every_caller_as_itself(executor):
    for maker in (executor.options(restarts=3), executor.pool(2), executor.gang(2)):
        broken = maker.actor(Broken)
        errors = [broken.add().exception(), executor.submit(lambda it: it.add().result(), broken).exception()]
        assert [(type(error), error.filename) for error in errors] == [(FileNotFoundError, "model.pt")] * 2
        assert "its constructor failed" in billet.ended(broken).result()


def test_a_name_gives_one_actor_and_another_shape_is_refused_with_the_difference(executor):
    named = executor.options(name="total", namespace="team")
    with named.actor(Counter, {"a", "b", "c"}) as first:
        with named.actor(Counter, {"c", "b", "a"}) as second:
            assert second == first == named.get_actor("total") and billet.info(second).outcome == "EXISTING"
        assert billet.info(first).state != "ENDED"
        with pytest.raises(billet.Error, match="its number of restarts is 0, and the request's is 2") as caught:
            named.options(restarts=2).actor(Counter, {"a", "b", "c"})
        assert caught.value.kind == "ShapeMismatch"
        with pytest.raises(billet.Error, match="other arguments"):
            named.actor(Counter, {"a"})
        with pytest.raises(billet.Error, match="its class is Counter, and the request's is Broken"):
            named.actor(Broken)


def test_many_callers_create_or_get_one_name_while_it_is_being_closed(executor):
    named = executor.options(name="contested")
    closed = set()

    def take(turn):
        dying = set(closed)
        about = billet.info(actor := named.actor(Counter))
        assert about.id not in dying
        if turn % 16 == 15:
            executor._session.client.remove_actor(about.id, False)
            closed.add(about.id)
        return about.id, about.outcome, actor

    with concurrent.futures.ThreadPoolExecutor(64) as threads:
        answers = list(threads.map(take, range(128)))
    assert sorted(id for id, outcome, _ in answers if outcome == "CREATED") == sorted({id for id, *_ in answers})
    assert len({id for id, *_ in answers}) > 1


def test_a_handle_can_be_passed_returned_and_dropped(executor):
    counter = executor.options(name="passed").actor(Counter)
    returned = executor.submit(lambda it: (it.add(10).result(), it)[1], counter).result()
    assert list(executor.map(lambda add: add(1).result() > 10, [counter.add] * 20)) == [True] * 20
    assert len(pickle.dumps(counter)) < 100
    del counter, returned
    gc.collect()
    assert executor.get_actor("passed").add().result() == 31


def test_handles_and_groups_come_back_to_a_local_cluster(single):
    counter, group = single.actor(Counter), single.placement_group([{"memory": 1}])
    counter, group = single.submit(lambda *both: both, counter, group).result()
    assert counter.add().result() == 1 and group.bundles[0].address == billet.info(counter).members[0].address != ""


def test_cancels_and_time_outs_never_cost_the_state(executor, tmp_path):
    with executor.options(timeout=3).actor(Counter) as counter:
        # A call's time includes any wait for the actor's start.
        until(lambda: billet.info(counter).state == "READY")
        executor.submit(int).result()
        running, dropped, waiting = counter.hold(tmp_path / "gate"), counter.add(100), counter.add(1000)
        holder(tmp_path / "gate")
        assert dropped.cancel() and dropped.cancelled()
        assert not running.cancel()
        assert kind_of(running) == kind_of(waiting) == "TimedOut"
        assert "busy with a call of hold, which has run for" in str(waiting.exception())
        # A task's round trip makes sure that the call has been sent, so that the actor itself answers its cancel. That
        # answer shows that the earlier cancel has arrived too.
        later = counter.add(10_000)
        executor.submit(int).result()
        assert later.cancel()
        (tmp_path / "gate").unlink()
        assert counter.add().result() == 1


class Waiter:
    def __init__(self):
        self.loop, self.event, self.log = asyncio.get_running_loop(), asyncio.Event(), []

    async def wait(self, name):
        self.log.append(name)
        try:
            await self.event.wait()
        except asyncio.CancelledError:
            self.log.append(f"{name} cancelled")
            raise
        print(name)
        return asyncio.get_running_loop() is self.loop

    def release(self):
        self.event.set()

    def seen(self):
        return self.log

    async def leave(self):
        sys.exit(3)

    async def ticks(self):
        try:
            while True:
                self.log.append("tick")
                yield len(self.log)
        finally:
            self.log.append("stopped")


def test_async_methods_share_one_loop_and_can_be_cancelled(executor):
    with executor.actor(Waiter) as waiter:
        first, second = waiter.wait("a"), waiter.wait("b")
        assert waiter.seen().result() == ["a", "b"]
        assert second.cancel()
        waiter.release()
        assert first.result() is True
        assert waiter.leave().exception().code == 3
        assert waiter.seen().result() == ["a", "b", "b cancelled"]


def test_threads_run_as_many_calls_at_once_as_asked_for(executor):
    class Meeting:
        def __init__(self):
            self.barrier = threading.Barrier(3)

        def meet(self):
            self.barrier.wait(60)
            return threading.get_ident()

    with executor.options(concurrency=3).actor(Meeting) as meeting:
        assert len({future.result() for future in [meeting.meet() for _ in range(30)]}) == 3


def test_a_stream_comes_as_it_is_made_and_waits_for_its_reader(executor):
    with executor.actor(Counter) as counter:
        assert list(counter.count.stream(20_000)) == list(range(20_000))
        endless = counter.count.stream(10**12)
        assert next(endless) == 0
        behind = counter.add(0)
        until(lambda: "busy with a call of count" in (behind.waiting_reason or ""))
        del endless
        assert behind.result() < 2000

    with executor.actor(Waiter) as waiter:
        ticks = waiter.ticks.stream()
        assert [next(ticks) for _ in range(3000)] == list(range(1, 3001))
        ticks.close()
        until(lambda: waiter.seen().result()[-1] == "stopped")
        assert len(waiter.seen().result()) < 5000


def test_a_stream_ends_with_its_generators_exception_after_its_items(executor):
    class Source:
        def read(self):
            yield b"x" * 3_000_000
            yield b"y"
            raise EOFError

    with executor.actor(Source) as source:
        items = source.read.stream()
        assert [len(next(items)), next(items)] == [3_000_000, b"y"]
        with pytest.raises(EOFError):
            next(items)


def test_what_an_actor_prints_goes_to_the_caller_of_that_call(shared, executor, capsys):
    with executor.actor(Counter) as counter:
        counter.say("hello").result()
        assert capsys.readouterr() == ("hello\n", "HELLO")

    with executor.options(name="printer").actor(Waiter) as waiter:
        # The command would say so if it had to wait for the constructor.
        waiter.seen().result()
        ours = waiter.wait("ours")
        theirs = shared.background(BILLET, "actor", "call", "printer", "--method", "wait", '["theirs"]')
        until(lambda: len(waiter.seen().result()) == 2)
        waiter.release()
        assert ours.result() and capsys.readouterr().out == "ours\n"
        assert theirs.communicate() == ("theirs\ntrue\n", "")


def test_close_finishes_the_calls_and_runs_the_objects_own_close_before_the_tree_ends(executor, tmp_path):
    class Tidy:
        def __init__(self, path):
            self.path, self.child = path, subprocess.Popen(["sleep", "600"])
            path.touch()

        def write(self, text):
            self.path.write_text(text)
            return self.child.pid

        def close(self):
            assert self.child.poll() is None
            self.path.rename(self.path.with_suffix(".closed"))

    tidy = executor.actor(Tidy, tmp_path / "file")
    written = tidy.write("last words")
    billet.close(tidy)
    assert (tmp_path / "file.closed").read_text() == "last words" and not is_running(written.result())

    untidy = executor.actor(Tidy, tmp_path / "other")
    untidy.write("").result()
    (tmp_path / "other").unlink()
    with pytest.raises(billet.TaskError, match="(?s)did not close cleanly.*FileNotFoundError"):
        billet.close(untidy)


def test_an_actor_that_waits_for_a_call_to_itself_is_named_in_the_waiting_reason(executor):
    class Selfish(Counter):
        def ask(self, me):
            return me.add().result()

    selfish = executor.actor(Selfish)
    stuck, behind = selfish.ask(selfish), selfish.add()
    until(lambda: "busy with a call of ask, which has run for" in (behind.waiting_reason or ""))
    billet.kill(selfish)
    assert (kind_of(stuck), kind_of(behind)) == ("Crashed", "ActorEnded")


def test_the_actors_that_an_actor_makes_last_as_long_as_it_does(executor):
    class Boss:
        def __init__(self):
            self.cluster = billet.connect()
            self.helper = self.cluster.actor(Counter)

        def work(self):
            return self.helper, self.helper.add(self.cluster.submit(abs, -2).result()).result()

    boss = executor.actor(Boss)
    helper = boss.work().result()[0]
    assert [boss.work().result()[1] for _ in range(3)] == [4, 6, 8]
    os.kill(billet.info(boss).members[0].pid, 9)
    assert billet.ended(helper).result() == "its owner ended"


def test_a_detached_actor_outlives_its_program_and_takes_code_from_the_next(cluster):
    cluster.add_agent("a")
    start = """
        import billet
        class Store:
            def __init__(self): self.items = []
            def add(self, item): self.items.append(item); return len(self.items)
        with billet.connect() as cluster:
            cluster.options(name="store", detached=True).actor(Store).add(1).result()
            cluster.options(name="owned").actor(Store).add(1).result()
    """
    cluster.run(sys.executable, cluster.write("first/start.py", start))
    cluster.write("second/shapes.py", "class Square: side = 3")
    later = """
        import billet, dataclasses, shapes, shutil
        shutil.rmtree("second")
        @dataclasses.dataclass
        class Point: x: int
        SCALE = 10
        def total(store): return (store.items[1].x + store.items[2].side) * SCALE
        with billet.connect() as cluster:
            store = cluster.get_actor("store")
            store.add(Point(4)); store.add(shapes.Square())
            print(billet.apply(store, total).result())
            SCALE = 100
            print(billet.apply(store, total).result())
    """
    assert cluster.run(sys.executable, cluster.write("second/later.py", later)) == "70\n700\n"
    until(lambda: [actor["spec"]["name"] for actor in cluster.json("actor", "list")["actors"]] == ["store"])
    assert json.loads(cluster.run(BILLET, "actor", "call", "store", "-m", "add", '{"item": 5}')) == 4


def test_an_idle_time_out_closes_only_an_idle_actor(executor, tmp_path):
    busy, idle = (executor.options(idle_timeout=1).actor(Counter) for _ in range(2))
    call, only = busy.hold(tmp_path / "gate"), idle.add()
    holder(tmp_path / "gate")
    assert only.result() == 1
    assert billet.ended(idle).result() == "it was idle for too long"
    assert billet.info(busy).state == "READY"
    (tmp_path / "gate").unlink()
    assert call.result() is None and billet.ended(busy).result() == "it was idle for too long"


def count_descendants(pid):
    children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")).split()
    return sum(1 + count_descendants(child) for child in children)


def test_many_actors_start_side_by_side_with_one_process_each(cluster, tmp_path):
    class Meeting:
        def __init__(self, folder):
            (folder / str(os.getpid())).touch()
            with open(folder.with_name("gate")) as gate:
                fcntl.flock(gate, fcntl.LOCK_SH)

        def pid(self):
            return os.getpid()

    agents = [cluster.add_agent(name) for name in "ab"]
    (folder := tmp_path / "pids").mkdir()
    with cluster.connect() as executor, open(tmp_path / "gate", "w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        calls = [executor.actor(Meeting, folder).pid() for _ in range(200)]
        until(lambda: len(os.listdir(folder)) == 200)
        until(lambda: "waiting for its constructor" in (calls[0].waiting_reason or ""))
        fcntl.flock(gate, fcntl.LOCK_UN)
        assert len({call.result() for call in calls}) == 200
        # Each agent also has a guardian and a fork server.
        assert [count_descendants(agent.pid) for agent in agents] == [102, 102]


def test_a_call_brings_only_the_globals_that_it_uses_and_a_result_brings_its_class(cluster):
    cluster.add_agent("a")
    cluster.write("config.py", "LR = 0")
    script = """
        import billet, config, dataclasses, subprocess, sys
        SCALE = 10
        @dataclasses.dataclass
        class Batch: size: int
        class Empty(Exception): pass
        class Trainer:
            close = "a price"
            def step(self, batch): return config.LR
            def next(self): return Batch(SCALE)
            def fail(self): raise Empty
        def scaled(trainer): return SCALE
        def read(trainer): return trainer.next().result().size, type(trainer.fail().exception()).__name__
        with billet.connect() as cluster:
            if sys.argv[1:]:
                SCALE = 100
                del Batch
                other = cluster.get_actor("0.1")
                sys.exit(print(billet.apply(other, scaled).result(), other.next().result()))
            trainers = []
            for config.LR in (0.1, 0.01):
                trainers.append(cluster.options(name=str(config.LR)).actor(Trainer))
            print([trainer.step(Batch(1)).result() for trainer in trainers])
            print(cluster.submit(read, trainers[0]).result(), flush=True)
            subprocess.run([sys.executable, __file__, "other"], check=True)
            print(billet.apply(trainers[0], scaled).result())
            billet.close(trainers[0])
    """
    output = cluster.run(sys.executable, cluster.write("script.py", script))
    assert output == "[0.1, 0.01]\n(10, 'Empty')\n100 Batch(size=100)\n10\n"


def test_an_async_actor_drops_a_queued_call_while_its_loop_is_blocked_and_is_cancelled_only_once(executor, tmp_path):
    class Mixed(Counter):
        async def ticks(self):
            try:
                yield 1
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.2)
                self.value += 10

    with executor.actor(Mixed) as mixed:
        blocking, queued = mixed.hold(tmp_path / "gate"), mixed.add()
        holder(tmp_path / "gate")
        assert queued.cancel()
        (tmp_path / "gate").unlink()
        blocking.result()
        ticks = mixed.ticks.stream()
        next(ticks)
        ticks.close()
        mixed.add(0).result()
        del ticks
        until(lambda: mixed.add(0).result() == 10)


def test_a_handle_says_that_its_connection_is_closed_and_reaches_no_other_cluster(single):
    with billet.local({"CPU": 1}) as other, other.actor(Counter) as counter:
        assert single.actor(Counter, 100).add().result() == 101 and counter.add().result() == 1
        other.shutdown()
        with pytest.raises(RuntimeError, match="after shutdown"):
            counter.add()


def test_a_call_has_no_waiting_reason_once_its_actor_is_ready(executor, tmp_path):
    class Slow:
        def __init__(self):
            hold(tmp_path / "constructor")

        def work(self):
            hold(tmp_path / "work")

    with executor.actor(Slow) as slow:
        call = slow.work()
        until(lambda: "constructor" in (call.waiting_reason or ""))
        holder(tmp_path / "constructor")
        (tmp_path / "constructor").unlink()
        holder(tmp_path / "work")
        until(lambda: call.waiting_reason is None)
        assert not call.done()
        (tmp_path / "work").unlink()


def test_an_exception_leaves_the_with_of_an_actor_that_has_no_place(executor):
    with pytest.raises(concurrent.futures.TimeoutError), executor.options(resources={"TPU": 1}).actor(Counter) as never:
        (call := never.add()).result(timeout=0.01)
    assert kind_of(call) == "ActorEnded"


def test_habits_from_elsewhere_work_or_say_what_to_do(executor):
    async def add():
        return await counter.add()

    with executor.options(name="habits").actor(Counter) as counter:
        assert asyncio.run(add()) == 1
        with pytest.raises(AttributeError, match=r"add\(...\) itself makes the call"):
            counter.add.remote()
        with pytest.raises(AttributeError, match="cannot set 'value'"):
            counter.value = 5
        assert counter.add(counter.add()).result() == 4
        with pytest.raises(billet.Error, match="it ends with its owner"):
            executor.options(name="habits", detached=True).actor(Counter)


def test_a_failed_call_that_nobody_reads_is_logged_once(shared):
    script = """
import billet
with billet.connect() as cluster:
    read, unread = cluster.actor(dict), cluster.actor(dict)
    assert read.pop("read").exception()
    for _ in range(3):
        unread.pop("unread")
    unread.clear().result()
"""
    process = shared.background(sys.executable, "-c", script)
    [line] = process.communicate()[1].splitlines()
    assert "nobody read its future: KeyError('unread')" in line
