"""Nodes that run out of memory. The limit is either what the agent offers, or that of a real cgroup around it."""

import os
import re
import time
from pathlib import Path

import billet
import pytest
from harness import BILLET, hold, holder, is_running, until

MIB = 1 << 20
kept = []


def take(mebibytes, step=10):
    for _ in range(mebibytes // step):
        kept.append(b"x" * (step * MIB))
        time.sleep(0.01)


def take_and_hold(mebibytes, path, step=10):
    take(mebibytes, step)
    hold(path)


def take_briefly(mebibytes):
    take(mebibytes)
    time.sleep(0.2)
    kept.clear()
    return mebibytes


def new_cgroup(name, limit):
    """Makes a cgroup below this process's own."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        mount, file = ("memory", "memory.limit_in_bytes") if controllers == "memory" else ("", "memory.max")
        folder = Path("/sys/fs/cgroup", mount, path.lstrip("/"))
        if (folder / file).exists() and os.access(folder, os.W_OK):
            (folder / name).mkdir()
            if (folder / name / file).exists():
                (folder / name / file).write_text(str(limit))
                return folder / name
            (folder / name).rmdir()
    return pytest.skip("this machine gives the tests no cgroup with a memory limit")


@pytest.fixture
def cgroup(cluster):
    """The prefix of a command that runs within 400 MiB."""
    folder = new_cgroup(f"billet-test-{os.getpid()}", 400 * MIB)
    yield ["sh", "-c", f'echo $$ > {folder}/cgroup.procs && exec "$@"', "sh"]
    cluster.__exit__()
    cluster.processes.clear()
    until(lambda: not (folder / "cgroup.procs").read_text())
    folder.rmdir()


@pytest.fixture(params=["offer", "cgroup"])
def small(request, cluster):
    """A connection to one node that has room for 300 MiB of tasks and not for 400. The node must survive."""
    if request.param == "cgroup":
        agent = cluster.add_agent("a", resources="CPU=4", prefix=request.getfixturevalue("cgroup"))
    else:
        agent = cluster.add_agent("a", resources="CPU=4,memory=340Mi")
    with cluster.connect() as executor:
        yield executor
        executor.kill_workers()
    assert agent.poll() is None


def test_the_task_that_is_furthest_over_its_booking_is_ended(small, tmp_path):
    larger = small.options(resources={"memory": 260 * MIB}, retries=0).submit(take_and_hold, 230, tmp_path / "larger")
    holder(tmp_path / "larger")
    # It grows slowly, so that the agent acts before the kernel does, which would pick the larger.
    smaller = small.options(resources={"memory": 10 * MIB}, retries=0)
    error = smaller.submit(take_and_hold, 220, tmp_path / "smaller", step=1).exception(timeout=60)
    assert error.kind == "OutOfMemory"
    assert re.search(r"node a ran out of memory .* booked 10.0 MiB and used \d+.\d MiB", str(error))
    (tmp_path / "larger").unlink()
    larger.result()


def test_a_job_whose_tasks_fit_only_one_at_a_time_finishes(small):
    assert list(small.map(take_briefly, [220] * 6)) == [220] * 6


def test_a_task_that_can_never_fit_fails_for_good(small):
    error = small.submit(take, 2000).exception()
    assert error.kind == "OutOfMemory" and "ran out of memory" in str(error)
    assert small.submit(pow, 2, 3).result() == 8


def test_idle_workers_go_first(small, tmp_path):
    idle = small.options(env={"KIND": "other"}).submit(lambda: take(200) or os.getpid()).result()
    task = small.options(retries=0).submit(take_and_hold, 200, tmp_path / "gate")
    until(lambda: not is_running(idle))
    holder(tmp_path / "gate")
    (tmp_path / "gate").unlink()
    task.result()


def test_the_file_cache_does_not_count_and_a_shared_value_counts_once(small, tmp_path):
    import numpy

    def write_and_sum(array, path):
        with path.open("wb") as file:
            for _ in range(40):
                file.write(array[: 4 * MIB])
                os.fsync(file.fileno())
        return int(array.sum())

    shared = small.put(numpy.ones(120 * MIB, numpy.uint8))
    once = small.options(retries=0)
    sums = [once.submit(write_and_sum, shared, tmp_path / str(number)) for number in range(4)]
    assert [future.result() for future in sums] == [120 * MIB] * 4


def test_an_actor_that_takes_too_much_ends_with_that_cause(small):
    actor = small.actor(list)
    assert billet.apply(actor, lambda _: take(2000)).exception().kind == "OutOfMemory"
    assert "ended this actor" in billet.ended(actor).result()


def test_a_pool_whose_constructor_takes_too_much_ends(small):
    class Greedy:
        def __init__(self):
            take(2000)

    error = billet.apply(small.pool(1).actor(Greedy), id).exception()
    assert error.kind == "ActorEnded" and "memory" in str(error)


def test_a_kill_by_the_kernel_is_reported_as_out_of_memory(cluster, cgroup, tmp_path):
    agent = cluster.add_agent("a", prefix=cgroup)
    # The agent is frozen, so only the kernel can end the task.
    script = "import os, time\nwhile open('/proc/%d/stat').read().split()[2] != 'T': time.sleep(0.01)\nb'x' * (1 << 30)"
    script = f"import os\nopen('new', 'w').write(str(os.getpid())); os.rename('new', 'pid')\n{script % agent.pid}"
    run = cluster.background(BILLET, "--json", "run", "--retries", "0", "--", "python", "-c", script)
    task = holder(tmp_path / "pid")
    cluster.run("sh", "-c", f"kill -STOP {agent.pid}")
    until(lambda: not is_running(task))
    cluster.run("sh", "-c", f"kill -CONT {agent.pid}")
    assert "KIND_OUT_OF_MEMORY" in run.communicate()[0]


def test_a_task_that_names_only_memory_takes_a_cpu_too(cluster, tmp_path):
    cluster.add_agent("a", resources="CPU=2")
    with cluster.connect() as executor:
        executor.options(resources={"memory": MIB}).submit(hold, tmp_path / "gate")
        holder(tmp_path / "gate")
        assert cluster.json("status")["freeResources"]["CPU"] == 1
        (tmp_path / "gate").unlink()
