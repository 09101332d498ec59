"""Ctrl-C, exits, forks and crashes of the server."""

import signal
import sys
from collections import Counter

import pytest
from harness import holder, is_running, until

PRELUDE = """
import os, pathlib, time, billet
def hold(*_):
    pathlib.Path("new").write_text(str(os.getpid()))
    os.rename("new", "held")
    time.sleep(600)
"""


@pytest.mark.parametrize(
    "wait",
    [
        "cluster.submit(hold).result()",
        "list(cluster.map(hold, [0]))",
        "cluster.submit(hold); cluster.shutdown()",
        "cluster.gang(1).submit(hold).result()",
    ],
)
def test_ctrl_c_interrupts_a_wait_and_cancels_its_work(shared, tmp_path, wait):
    script = f"{PRELUDE}cluster = billet.connect()\ntry: {wait}\nexcept KeyboardInterrupt: print('caught', flush=True)"
    process = shared.background(sys.executable, "-c", f"{script}\ntime.sleep(600)", cwd=tmp_path)
    worker = holder(tmp_path / "held")
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == "caught\n"
    until(lambda: not is_running(worker))
    process.send_signal(signal.SIGINT)
    process.wait()
    shared.until_idle()


def test_ctrl_c_interrupts_the_wait_for_a_group(shared):
    script = "import billet\nwith billet.connect() as cluster, cluster.placement_group([{'GPU': 1}]): pass"
    process = shared.background(sys.executable, "-c", script)
    assert "cannot fit" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate()[1]
    assert "waitingGroups" not in shared.json("status")


@pytest.mark.parametrize(("start", "end"), [("connect", ""), ("local", ""), ("local", "os.kill(os.getpid(), 9)")])
def test_exiting_leaves_no_process_or_reservation(shared, tmp_path, start, end):
    script = f"""{PRELUDE}
cluster = billet.{start}()
cluster.options(group=cluster.placement_group([{{"CPU": 1}}])).submit(hold)
while not os.path.exists("held"): time.sleep(0.01)
{end}"""
    process = shared.background(sys.executable, "-c", script, cwd=tmp_path, env={"TMPDIR": str(tmp_path)})
    assert ("cancels 1 unfinished" in process.communicate()[1]) == (not end)
    until(lambda: not is_running(holder(tmp_path / "held")))
    assert end or not list(tmp_path.glob("billet-*"))
    shared.until_idle()


def test_a_forked_child_makes_its_own_connection_and_spares_its_parents(shared):
    script = """
import os, sys, billet
with billet.local() as local, billet.connect() as cluster:
    if os.fork() == 0:
        try: cluster.submit(abs, 1)
        except RuntimeError as error: print(error)
        with billet.connect() as own: print(own.submit(abs, -1).result())
        sys.exit()
    print(os.wait()[1], cluster.submit(abs, -2).result(), local.submit(abs, -3).result())
"""
    assert shared.run(sys.executable, "-c", script).endswith("call billet.connect() again\n1\n0 2 3\n")


def test_a_map_survives_kills_of_the_server_and_runs_nothing_twice(cluster):
    cluster.add_agent("a")
    cluster.add_agent("b")
    script = """
import time, billet
def note(number):
    with open("log", "a") as log: log.write(f"{number}\\n")
    time.sleep(0.0001)
    return number
with billet.connect() as cluster:
    print(list(cluster.map(note, range(20_000))) == list(range(20_000)))
"""
    process, log = cluster.background(sys.executable, "-c", script), cluster.home / "log"
    for size in (1_000, 20_000, 40_000):
        until(lambda size=size: log.exists() and log.stat().st_size > size)
        cluster.start_server()
    assert process.communicate()[0] == "True\n"
    assert Counter(log.read_text().split()) == {str(number): 1 for number in range(20_000)}


def test_futures_fail_when_the_server_comes_back_empty(cluster):
    with cluster.connect() as executor:
        future = executor.submit(abs, 1)
        cluster.start_server("--data-dir", "empty")
        assert future.exception().kind == "OwnerEnded"
