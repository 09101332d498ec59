"""Large data on one machine: it is shared and not copied, stays within budgets, and is freed."""

import os
import signal
import sys

import billet
import numpy
import pandas
import pyarrow
import pytest
from harness import BILLET, ROOT, hold, holder, is_mapped, until, values_held_by

MIB = 1 << 20


def large_values(cluster):
    """Counts in units of 8 MiB. The tests' own code is a small value too."""
    return int(cluster.json("status").get("valueBytes", 0)) // (8 * MIB)


def keep_on_node(executor, function, *args):
    """Returns a finished future that was passed on before it had its result."""
    gate = billet.Future()
    future = executor.submit(lambda _: function(*args), gate)
    used = executor.submit(type, future)
    gate.set_result(None)
    used.result()
    return future


def test_arrays_frames_and_tables_arrive_uncopied_and_a_write_is_seen_by_nobody_else(executor):
    def addresses(array, frame, table):
        return array.ctypes.data, frame["x"].to_numpy().ctypes.data, table["x"].chunk(0).buffers()[1].address

    def change(array, frame, table):
        assert all(map(is_mapped, addresses(array, frame, table)))
        seen = array[0, 1], frame["x"][1], table["x"][1].as_py()
        array[0, 1] = frame.loc[1, "x"] = -1
        return seen, (array, frame, table)

    column = numpy.arange(MIB)
    data = numpy.asfortranarray(column.reshape(1024, -1)), pandas.DataFrame({"x": column}), pyarrow.table({"x": column})
    shared = list(map(executor.put, data))
    for arguments in [data, shared, shared, data]:
        seen, returned = executor.submit(change, *arguments).result()
        assert seen == (1, 1, 1) and returned[0][0, 1] == returned[1]["x"][1] == -1
        assert all(map(is_mapped, addresses(*returned))) and returned[0].flags.writeable


def test_each_task_gets_its_own_uncopied_view_of_an_array_in_the_function(single):
    array = numpy.zeros(MIB)

    def add(number):
        array[0] += number
        return array[0], is_mapped(array.ctypes.data)

    assert list(single.map(add, [1, 2, 3])) == [(1, True), (2, True), (3, True)]


def test_a_gangs_large_argument_is_pickled_once(executor):
    class Counted:
        def __reduce__(self):
            pickles.append(None)
            return numpy.asarray, (numpy.ones(MIB),)

    class Rank:
        def address(self, array):
            return is_mapped(array.ctypes.data)

    pickles = []
    with executor.options(resources={"CPU": 0.5}).gang(4).actor(Rank) as ranks:
        assert (ranks.address(Counted()).result(), len(pickles)) == ([True] * 4, 1)


def test_a_value_outlives_its_maker_and_an_array_that_was_kept_outlives_the_value(cluster):
    class Keeper:
        def make(self, _):
            return numpy.full(MIB, 7)

        def keep(self, array):
            self.array = array
            self.child, self.wake = os.pipe()
            self.pid = os.fork()
            if not self.pid:
                os.read(self.child, 1)
                os._exit(int(array.max()))

        def check(self):
            os.write(self.wake, b"x")
            return self.array.max(), os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    agent = cluster.add_agent("a")
    with cluster.connect() as executor, executor.actor(Keeper) as keeper:
        gate = billet.Future()
        with executor.actor(Keeper) as maker:
            made = maker.make(gate)
            length = executor.submit(len, made)
            gate.set_result(None)
        assert keeper.keep(made).result() is None and length.result() == MIB
        del made
        until(lambda: values_held_by(agent) == 0)
        assert [it[0] for it in executor.map(numpy.full, [MIB] * 5, [9] * 5)] == [9] * 5
        assert keeper.check().result() == (7, 7)


def test_values_are_freed_when_nobody_needs_them(cluster, tmp_path):
    agent = cluster.add_agent("a")
    with cluster.connect() as executor:
        kept = keep_on_node(executor, bytes, 8 * MIB)
        put = executor.put(bytes(8 * MIB))
        assert executor.submit(lambda *all: all[0], put, kept, bytes(8 * MIB)).result() == bytes(8 * MIB)
        until(lambda: large_values(cluster) == 2 and values_held_by(agent) == 2)
        running = executor.submit(lambda *_: hold(tmp_path / "held"), put)
        holder(tmp_path / "held")
        del kept, put
        until(lambda: values_held_by(agent) == 1)
        running.cancel()
        until(lambda: values_held_by(agent) == 0 and large_values(cluster) == 0)


def test_all_values_of_a_killed_owner_are_freed(cluster):
    cluster.start_server("--owner-timeout=2s")
    agents = [cluster.add_agent(name) for name in "ab"]
    script = """
        import billet, sys
        cluster, gate = billet.connect(), billet.Future()
        futures = [cluster.submit(bytes, gate) for _ in range(1000)]
        count = cluster.submit(len, futures)
        gate.set_result(1 << 17)
        print(count.result(), flush=True)
        sys.stdin.read()
    """
    owner = cluster.background(sys.executable, cluster.write("owner.py", script), stdin=-1)
    assert owner.stdout.readline() == "1000\n" and all(values_held_by(it, least_bytes=1) for it in agents)
    owner.kill()
    until(lambda: not any(values_held_by(it, least_bytes=1) for it in agents))


def test_more_values_than_descriptors_or_memory_go_to_disk_and_leave_no_file(cluster):
    limited = ["prlimit", "--nofile=256"]
    agent = cluster.add_agent("a", "--max-value-memory=20MiB", "--data-dir=agent", prefix=limited)
    script = """
        import billet, numpy
        with billet.connect() as cluster:
            gate = billet.Future()
            puts = [cluster.put(numpy.full(1 << 14, number)) for number in range(500)]
            made = [cluster.submit(numpy.add, put, gate) for put in puts]
            sums = [cluster.submit(lambda a, b, _: a[-1] + b[-1], *pair, made[-1]) for pair in zip(puts, made)]
            gate.set_result(1)
            assert [it.result() for it in sums] == list(range(1, 1000, 2))
            print(made[0].result()[0], puts[1].result()[0])
    """
    assert cluster.run(*limited, sys.executable, cluster.write("many.py", script)) == "1 1\n"
    until(lambda: values_held_by(agent, least_bytes=1) == 0)
    assert sum(path.stat().st_size for path in (cluster.home / "agent").rglob("*") if path.is_file()) < MIB


def test_a_full_disk_gives_one_clear_error_and_a_small_dev_shm_none(cluster):
    (cluster.home / "agent").mkdir()
    mounts = 'mount -t tmpfs -o size=32m none agent && mount -t tmpfs -o size=1m none /dev/shm && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounts, "sh"]
    agent = cluster.add_agent("a", "--max-value-memory=10MiB", "--data-dir=agent", prefix=prefix, stderr=-1)
    with cluster.connect() as executor:
        assert len(executor.submit(lambda data: data, bytes(300 * MIB)).result()) == 300 * MIB
        kept = []
        with pytest.raises(billet.TaskError, match=r"node a has no room for a value of 8.0 MiB.* 24.0 MiB on disk"):
            while True:
                kept.append(keep_on_node(executor, bytes, 8 * MIB))
        assert [executor.submit(len, future).result() for future in kept] == [8 * MIB] * 4
        kept.clear()
        until(lambda: large_values(cluster) == 0)
        assert len(keep_on_node(executor, bytes, 8 * MIB).result()) == 8 * MIB
    agent.terminate()
    assert agent.stderr.read() == ""


def test_a_lost_value_is_made_again_and_an_actors_names_its_node(cluster, tmp_path):
    class Maker:
        def make(self, _):
            return bytes(MIB)

    def extend(data):
        with (tmp_path / "runs").open("a") as runs:
            runs.write("x")
        return data + b"!"

    cluster.start_server("--node-timeout=2s")
    doomed = cluster.add_agent("doomed")
    with cluster.connect() as executor:
        gate = billet.Future()
        last = executor.submit(lambda data, _: data, bytes(MIB), gate)
        for _ in range(3):
            last = executor.submit(extend, last)
        of_actor = executor.actor(Maker).make(gate)
        both = executor.submit(len, [last, of_actor])
        gate.set_result(None)
        both.result()
        doomed.kill()
        cluster.add_agent("b")
        assert executor.options(retries=0).submit(lambda data: data[-4:], last).result() == b"\0!!!"
        assert (tmp_path / "runs").read_text() == "x" * 6 and len(last.result()) == MIB + 3
        for future in [of_actor, executor.submit(len, of_actor)]:
            with pytest.raises(billet.TaskError, match="node doomed was lost") as raised:
                future.result()
            assert raised.value.kind == "ValueLost"


def test_a_drain_hands_values_over(cluster):
    leaving = cluster.add_agent("leaving")
    with cluster.connect() as executor:
        kept = [keep_on_node(executor.options(retries=0), numpy.full, MIB, number) for number in range(10)]
        staying = cluster.add_agent("staying")
        leaving.send_signal(signal.SIGTERM)
        assert leaving.wait(20) == 0 and values_held_by(staying) == 10
        assert list(executor.map(numpy.max, kept)) == list(range(10))
        cluster.run(BILLET, "node", "drain", "staying")
        assert staying.wait(20) == 0 and [future.result()[0] for future in kept] == list(range(10))


def test_the_shuffle_example_equals_pandas_though_an_agent_is_killed(cluster):
    cluster.start_server("--node-timeout=2s")
    agents = [cluster.add_agent(name, "--max-value-memory=16MiB") for name in "abc"]
    example = cluster.background(sys.executable, ROOT / "examples/shuffle.py", "--files=24", "--rows=100000", "trips")
    until(lambda: values_held_by(agents[0], least_bytes=1) > 4)
    agents[0].kill()
    assert example.poll() is None
    stdout, stderr = example.communicate()
    assert stdout.splitlines()[-1:] == ["equal to pandas on one machine"], stderr


def test_arrays_that_are_still_held_never_change_while_freed_memory_is_used_again(executor):
    held = []
    for number in range(40):
        array = executor.submit(numpy.add, numpy.full(1_200_000 + number % 3 * 300_000, number), 0).result()
        assert (array == number).all()
        if number % 4 == 0:
            held.append((number, array))
    assert all((array == number).all() for number, array in held)
