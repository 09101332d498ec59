"""Finding out what runs, where it is stuck, what it prints and what has happened."""

import asyncio
import ctypes
import getpass
import json
import os
import pty
import re
import signal
import socket
import sys
import threading
from contextlib import suppress

import billet
import pytest
from harness import BILLET, hold, holder, until

ESCAPE = "\x1b[2J"


def hold_the_gil(path):
    path.touch()
    re.fullmatch("(a+)+b", "a" * 60)


def wait_in_c(path):
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    path.touch()
    libc.pthread_mutex_lock(mutex)


@pytest.mark.parametrize("hang", [hold_the_gil, wait_in_c])
def test_the_one_item_that_hangs_is_found_with_its_line(shared, executor, tmp_path, hang):
    def convert(item):
        return hang(tmp_path / "hung") if item == 4321 else item

    results = executor.map(convert, range(9000))
    until((tmp_path / "hung").exists)
    until(lambda: [job.succeeded for job in executor.jobs() if job.state == "RUNNING"] == [8999])
    until(lambda: [(task.index, task.memory > 0) for task in executor.tasks("convert")] == [(4321, True)])
    (task,) = until(lambda: [task for task in executor.tasks(stacks=True) if task.stack])
    assert (task.kind, task.name, task.attempt) == ("TASK", "convert", 1) and task.node in "ab" and task.age > 0
    assert re.search(rf'test_inspecting.py", line \d+ in {hang.__name__}\n.* in convert', task.stack)
    assert "_worker.py" not in task.stack

    until(lambda: re.search(rf"task +{task.id} +convert +4321 +{task.node} +{task.pid} +1 ", shared.run(BILLET, "ps")))
    assert f"in {hang.__name__}" in shared.run(BILLET, "stack", task.id, "--task", "4321")
    until(lambda: [it["index"] for it in shared.json("ps", "convert").get("tasks", [])] == ["4321"])
    assert executor.tasks(task.id, index=5) == []
    assert next(results) == 0


class Model:
    def __init__(self):
        print("loaded")

    def predict(self, path):
        print("predicting", file=sys.stderr)
        hold(path)

    def fail(self):
        raise KeyError("odd")


class Server:
    async def serve(self, path):
        print(path.name)
        await asyncio.to_thread(hold, path)


def printed(executor, of, **options):
    return b"".join(piece.data for piece in executor.logs(of, **options)).decode()


def test_actors_show_their_calls_stacks_and_output(shared, executor, tmp_path):
    model = executor.options(name="model", namespace="vision").actor(Model)
    error = model.fail().exception()
    assert re.match(r"\ncall 0 to actor-\w+ on node [ab], attempt 1:\nTraceback", str(error.__cause__))
    until(lambda: [(task.kind, task.name) for task in executor.tasks(model)] == [("ACTOR", "model")])

    calls = [model.predict(tmp_path / "first"), model.predict(tmp_path / "second")]
    pid = holder(tmp_path / "first")
    until(lambda: [(task.kind, task.item, task.pid) for task in executor.tasks("model")] == [("CALL", "predict", pid)])
    assert "in predict" in shared.run(BILLET, "stack", "model")
    assert 'the namespace "vision" has one' in shared.background(BILLET, "actor", "get", "model").communicate()[1]
    until(lambda: printed(executor, model) == "loaded\npredicting\n")
    billet.kill(model)
    assert printed(executor, model, follow=True) == "loaded\npredicting\n" and all(call.exception() for call in calls)

    server, pool = executor.actor(Server), executor.pool(1).actor(Model)
    calls = [server.serve(tmp_path / "x"), server.serve(tmp_path / "y"), pool.predict(tmp_path / "z")]
    for name in "xyz":
        holder(tmp_path / name)
    until(lambda: sorted(task.item for task in executor.tasks()) == ["predict of item 0", "serve", "serve"])
    until(lambda: sorted(printed(executor, server).split()) == ["x", "y"])


def test_a_detached_run_is_followed_through_a_restart_of_the_server(cluster, tmp_path):
    cluster.add_agent("a")
    script = "import os, time\nprint('epoch 1')\nwhile not os.path.exists('go'): time.sleep(0.01)\nprint('epoch 2')"
    cluster.run(BILLET, "run", "--detach", "--name", "train", "--", sys.executable, "-c", script)
    follower = cluster.background(BILLET, "logs", "--follow", "train")
    assert follower.stdout.readline() == "epoch 1\n"
    cluster.start_server()
    until(lambda: cluster.nodes()[0].get("connected"))
    stack = cluster.background(BILLET, "stack", "train")
    assert "does not run in a Python worker" in stack.communicate()[0] and stack.returncode == 1
    (tmp_path / "go").touch()
    assert follower.stdout.read() == "epoch 2\n" and follower.wait() == 0
    assert cluster.run(BILLET, "logs", "train") == "epoch 1\nepoch 2\n"
    unknown = cluster.background(BILLET, "logs", "trian")
    assert 'no job or actor has the id or the name "trian"' in unknown.communicate()[1]


def test_a_task_that_prints_much_loses_only_its_own_earlier_output(shared):
    script = 'if [ "$BILLET_ITEM" = 0 ]; then echo quiet; else seq 300000; fi'
    job = shared.run(BILLET, "run", "--detach", "--array", "0-1", "--", "sh", "-c", script).strip()
    shared.run(BILLET, "job", "wait", job)
    stdout, stderr = shared.background(BILLET, "logs", job).communicate()
    assert {"0: quiet", "1: 300000"} <= set(stdout.splitlines()) and len(stdout) < 300_000
    assert "some output of task 1 is left out" in stderr
    assert json.loads(shared.run(BILLET, "logs", job, "--task", "0", "--json"))["data"] == "cXVpZXQK"


def test_a_frozen_node_is_named_and_holds_up_nothing(cluster, tmp_path):
    cluster.start_server("--node-timeout", "10m")
    frozen = cluster.add_agent("frozen")
    cluster.add_agent("fine")
    with cluster.connect() as executor:
        for name in "xy":
            executor.submit(hold, tmp_path / name)
            holder(tmp_path / name)
        frozen.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, frozen.pid, os.WSTOPPED)
        listed = until(lambda: (it := cluster.json("ps")).get("tasks") and it)
        assert [task["nodeName"] for task in listed["tasks"]] == ["fine"] and listed["silentNodes"] == ["frozen"]
        until(lambda: "no answer from node frozen," in cluster.background(BILLET, "stack", "hold").communicate()[1])
        frozen.send_signal(signal.SIGCONT)
        executor.kill_workers()


def crash():
    ctypes.string_at(0)


def test_errors_name_their_item_node_and_attempt_and_crashes_have_the_stack(executor, tmp_path):
    with pytest.raises(ZeroDivisionError) as raised:
        list(executor.options(retries=1, retry_failed=True).map(lambda number: 1 / number, [2, 1, 0]))
    cause = raised.value.__cause__
    assert (cause.index, cause.attempt) == (2, 2) and cause.node in "ab"
    assert re.match(rf"\nitem 2 of job-\w+ on node {cause.node}, attempt 2:\nTraceback", str(cause))

    error = executor.options(retries=0).submit(crash).exception()
    assert error.kind == "Crashed" and re.search(rf"on node {error.node}, attempt 1\)\n(?s:.*) in crash", str(error))
    error = executor.options(timeout=3).submit(wait_in_c, tmp_path / "hung").exception()
    assert error.kind == "TimedOut" and "in wait_in_c" in str(error)
    error = billet.apply(executor.actor(Model), lambda _: crash()).exception()
    assert error.kind == "Crashed" and "in crash" in str(error)


def take_memory(path):
    taken = b"x" * (50 << 20)
    hold(path)
    raise ValueError(f"{len(taken)} bytes {ESCAPE}")


def test_finished_jobs_and_events_survive_a_crash(cluster, tmp_path):
    cluster.start_server("--node-timeout", "10m")
    doomed = cluster.add_agent("a", resources="CPU=2")
    with billet.connect(cluster.address, token_file=cluster.token_file, name="sweep") as executor:
        executor.placement_group([{"CPU": 1}], name="held", detached=True)
        failing = executor.submit(take_memory, tmp_path / "gate")
        holder(tmp_path / "gate")
        until(lambda: executor.jobs()[0].peak_memory > 50 << 20)
        (tmp_path / "gate").unlink()
        assert failing.exception() and sum(executor.options(name="sums").map(abs, range(5))) == 10
        assert billet.ended(executor.actor(Model, "too many")).result()
    # What has been shown is stored.
    assert "sweep/sums" in cluster.run(BILLET, "job", "list", "--all")
    doomed.kill()
    doomed.wait()
    cluster.add_agent("b")
    cluster.start_server("--node-timeout", "3s")
    until(lambda: "GROUP_REPAIRED" in cluster.run(BILLET, "events"))
    assert [loss["nodeName"] for loss in cluster.json("status")["losses"] if loss["nodeName"] == "a"] == ["a"]

    cluster.start_server()
    with cluster.connect() as executor:
        failed = next(job for job in executor.jobs(all=True) if job.name == "sweep/take_memory")
        assert (failed.state, failed.user, failed.host) == ("FAILED", getpass.getuser(), socket.gethostname())
        assert failed.peak_memory > 50 << 20 and failed.submitted <= failed.ended
        assert [(it.index, it.node, it.kind) for it in failed.first_failures] == [(0, "a", "Failed")]
        assert executor.jobs() == []
        events = [(event.kind, event.node, event.message) for event in executor.events()]
    assert ("ACTOR_FAILED", "a") in [event[:2] for event in events] and "raised TypeError" in events[0][2]
    assert any(event[:2] == ("NODE_LOST", "a") and 'it had group "held"' in event[2] for event in events)
    assert re.search(
        r"SUCCEEDED +5/5 .* sweep/sums", cluster.run(BILLET, "job", "list", "--all", "--user", failed.user)
    )
    assert "sweep" not in cluster.run(BILLET, "job", "list", "--all", "--user", "nobody else")
    described = cluster.run(BILLET, "job", "get", failed.name)
    assert "ValueError: 52428800 bytes" in described and ESCAPE not in described

    cluster.add_agent("a")
    assert all(loss["nodeName"] != "a" for loss in cluster.json("status").get("losses", []))


def test_an_item_sends_nothing_to_the_terminal_through_a_table(shared):
    items = shared.write("items", f"{ESCAPE}\tx\n")
    job = shared.run(BILLET, "run", "--detach", "--each-line", items, "--", "sh", "-c", "sleep 600", ESCAPE).strip()
    table = until(lambda: job in (text := shared.run(BILLET, "ps", job)) and text)
    assert r"\u{1b}[2J\tx" in table and ESCAPE not in table + shared.run(BILLET, "job", "list")
    shared.run(BILLET, "job", "cancel", job)
    shared.until_idle()


def test_a_run_that_reads_its_items_bit_by_bit_shows_their_total(cluster):
    cluster.write("items", "x\n" * 70_000)
    cluster.background(BILLET, "run", "--array", "1-400000:2", "--", "true")
    cluster.background(BILLET, "run", "--each-line", "items", "--", "true")
    until(lambda: sorted(job["tasks"] for job in cluster.json("job", "list").get("jobs", [])) == ["200000", "70000"])


MAP = """
import billet, os, time
def work(item):
    while item and not os.path.exists("seen"):
        time.sleep(0.01)
with billet.connect() as cluster:
    print(len(list(cluster.map(work, range(2)))))
"""


def test_a_map_shows_progress_on_a_terminal_and_nowhere_else(cluster, tmp_path):
    cluster.add_agent("a")
    ours, theirs = pty.openpty()
    shown = []

    def read():
        with suppress(OSError):
            while data := os.read(ours, 4096):
                shown.append(data.decode())

    reader = threading.Thread(target=read)
    reader.start()
    piped = cluster.background(sys.executable, "-c", MAP)
    # The map with the pipes waits for longer than the one that shows its line.
    until(lambda: cluster.json("ps").get("tasks", [{}])[0].get("index"))
    cluster.add_agent("b")
    on_terminal = cluster.spawn(sys.executable, "-c", MAP, stdout=theirs, stderr=theirs)
    os.close(theirs)
    until(lambda: re.search(r"1/2 done, 0:00:\d\d, about .* left", "".join(shown)))
    (tmp_path / "seen").touch()
    assert piped.communicate() == ("2\n", "") and on_terminal.wait() == 0
    reader.join()
    os.close(ours)
    assert "".join(shown).endswith("\x1b[K2\r\n")
