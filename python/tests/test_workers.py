"""A worker serves one program, gives each task a clean start, and stays warm on its GPU."""

import io
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import billet
import pytest
from harness import hold, holder, is_running, until


def test_a_new_program_gets_new_workers_with_the_present_files_and_packages(cluster):
    cluster.env["PYTHONPATH"] = str(cluster.home / "site-packages")
    cluster.env["PYTHONDONTWRITEBYTECODE"] = "1"
    cluster.add_agent("a")
    cluster.write("helper.py", "import functools\n@functools.cache\ndef model(path): return open(path).read()")
    script = """
        import os, billet, helper, installed
        def look():
            seen = helper.model("weights"), installed.VERSION, os.environ.get("LEFT")
            os.environ["LEFT"] = "over"
            return seen
        with billet.connect() as cluster:
            print(*cluster.submit(look).result())
    """
    for version in "12":
        cluster.write("weights", version)
        cluster.write("site-packages/installed.py", f"VERSION = {version}")
        assert cluster.run(sys.executable, cluster.write("main.py", script)) == f"{version} {version} None\n"


def test_workers_are_forked_from_an_interpreter_that_is_replaced_when_it_dies(cluster):
    agent = cluster.add_agent("a")

    def parent_of_new_worker():
        with cluster.connect() as executor:
            assert executor.submit(os.getenv, "OMP_NUM_THREADS").result() == "1"
            assert executor.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result() == ""
            return executor.submit(os.getppid).result()

    def fork_server():
        return until(lambda: (parent := parent_of_new_worker()) != agent.pid and parent)

    first = fork_server()
    assert parent_of_new_worker() == first
    with cluster.connect() as executor:
        worker = executor.submit(os.getpid).result()
        os.kill(first, signal.SIGKILL)
        assert executor.submit(os.getpid).result() == worker
        assert executor.options(retries=0).submit(os._exit, 1).exception().kind == "Crashed"
    assert fork_server() != first and not is_running(worker)


@pytest.mark.parametrize("start", ["connect", "local"])
def test_a_worker_flushes_its_files_and_runs_atexit_before_the_program_goes_on(shared, tmp_path, start):
    script = f"""
        import atexit, pathlib, billet
        def write():
            global LOG
            LOG = open("log", "w")
            LOG.write("rows")
            atexit.register(pathlib.Path("exited").write_text, "yes")
        with billet.{start}() as cluster:
            cluster.submit(write).result()
        print(open("log").read(), open("exited").read())
    """
    assert shared.run(sys.executable, shared.write(tmp_path / "main.py", script), cwd=tmp_path) == "rows yes\n"


def test_a_worker_keeps_its_state_through_a_restart_of_the_server_and_still_ends_with_its_program(cluster):
    cluster.add_agent("a")
    with cluster.connect() as executor:
        worker = executor.submit(os.getpid).result()
        cluster.start_server()
        assert executor.submit(os.getpid).result() == worker
    until(lambda: not is_running(worker))


def test_each_task_starts_in_the_jobs_directory(single, tmp_path, monkeypatch):
    (tmp_path / "out/out").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert set(single.map(lambda _: os.chdir("out") or os.getcwd(), range(3))) == {str(tmp_path / "out")}


def detach():
    sys.stdout = io.TextIOWrapper(sys.stdout.detach())
    print("wrapped", end=" ")


def wrap():
    sys.stdout = io.TextIOWrapper(sys.stdout.buffer)
    print("wrapped", end=" ")


@pytest.mark.parametrize(
    "spoil",
    [
        detach,
        wrap,
        lambda: sys.stdout.close(),
        lambda: os.close(1),
        lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), 1),
        lambda: setattr(sys, "stdout", None),
    ],
)
def test_each_task_has_working_streams_whatever_the_last_did(executor, capsys, spoil):
    once = executor.options(retries=0)
    for _ in range(2):
        once.submit(spoil).result()
        once.submit(print, "next").result()
        assert capsys.readouterr().out == "wrapped " * (spoil in (detach, wrap)) + "next\n"


def test_each_task_and_its_children_have_its_own_variables_whatever_the_last_did(single, tmp_path):
    def look(_):
        with mock.patch.dict(os.environ, clear=True):
            pass
        os.system(f"echo $BILLET_TASK > {tmp_path}/seen")
        with billet.connect() as inner:
            assert inner.submit(abs, -1).result() == 1
        seen = subprocess.getoutput("echo $BILLET_TASK"), (tmp_path / "seen").read_text().strip()
        del os.environ["BILLET_ADDRESS"], os.environ["BILLET_TASK"]
        return seen

    assert list(single.map(look, range(3))) == [(str(index), str(index)) for index in range(3)]


def test_a_variable_can_have_any_name(single):
    assert single.options(env={"a.b": "1"}).submit(os.getenv, "a.b").result() == "1"


@pytest.mark.parametrize("second_line", ["whole\n", ""])
def test_the_line_that_a_crash_cut_off_is_not_joined_to_the_next(single, capsys, second_line):
    def crash_once():
        if os.environ["BILLET_ATTEMPT"] == "1":
            print("half", end="", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        print(second_line, end="")

    single.submit(crash_once).result()
    assert capsys.readouterr().out == f"half\n{second_line}"


def place():
    return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]


def test_gpu_workers_stay_warm_and_keep_their_devices_while_there_are_enough(cluster):
    cluster.add_agent("a", resources="CPU=1,GPU=2")
    cluster.add_agent("b", resources="CPU=1,GPU=1")
    with cluster.connect() as one, cluster.connect() as two, cluster.connect() as three:
        programs = [executor.options(resources={"GPU": 1}) for executor in (one, two, three)]
        rounds = [[program.submit(place).result() for program in programs] for _ in range(3)]
        assert rounds == [rounds[0]] * 3


def test_a_warm_worker_is_gone_before_other_work_gets_its_share_of_the_gpu(cluster):
    cluster.add_agent("a", resources="CPU=1,GPU=1")
    with cluster.connect() as executor:
        halves = [executor.options(resources={"GPU": 0.5}, env={"MODEL": name}) for name in "abc"]
        first, second = [half.submit(os.getpid).result() for half in halves[:2]]
        assert halves[2].submit(lambda: (is_running(first), is_running(second))).result() == (False, True)
        command = f"test ! -e /proc/{second}"
        cluster.run("billet", "run", "--resources", "GPU=1", "--", "sh", "-c", command)


def test_a_time_out_does_not_count_the_wait_for_a_worker_that_is_slow_to_leave_the_gpu():
    def linger():
        import atexit

        atexit.register(time.sleep, 3)

    with billet.local({"CPU": 1, "GPU": 1}) as executor:
        gpu = executor.options(resources={"GPU": 1})
        gpu.submit(linger).result()
        assert gpu.options(timeout=2, env={"OTHER": "1"}).submit(abs, -1).result() == 1


def test_programs_that_share_a_gpu_do_not_take_turns_faster_than_they_load(cluster):
    loading = cluster.home / "loading"

    def infer(_):
        if "LOADED" not in os.environ:
            if os.environ["BILLET_TASK"] == "0":
                hold(loading)
            os.environ["LOADED"] = "1"
        time.sleep(0.02)
        return os.getpid()

    cluster.add_agent("a", resources="CPU=1,GPU=1")
    with cluster.connect() as one, cluster.connect() as two:
        results = one.options(resources={"GPU": 1}).map(infer, range(20))
        holder(loading)
        rival = two.options(resources={"GPU": 1}).submit(os.getpid)
        # The reason comes a quarter of a second after the submit, so the load takes at least that.
        until(lambda: rival.waiting_reason)
        loading.unlink()
        assert len(set(results)) == 1
