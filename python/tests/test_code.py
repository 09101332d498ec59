"""Each run gets the caller's own code, as it is when the task is submitted."""

import os
import sys

import billet
from harness import BILLET, until

MAIN = """
    import os, billet, helper
    from shapes.square import Square

    class Point:
        def __init__(self, x): self.x = x

    def late():
        import lazy
        return lazy.VALUE

    def nested():
        with billet.connect() as inner:
            return inner.submit(late).result()

    with billet.connect() as cluster:
        offset = 10
        print(cluster.submit(helper.answer).result(), cluster.submit(lambda x: x + offset, 1).result())
        print(cluster.submit(lambda p: Point(p.x + 1), Point(1)).result().__class__ is Point)
        print(cluster.submit(Square.area, Square(3)).result(), cluster.submit(nested).result())
        print(cluster.submit(os.getcwd).result())
"""


def checkout(cluster, name, answer):
    cluster.write(f"{name}/helper.py", f"def answer(): return {answer}")
    cluster.write(f"{name}/lazy.py", "from shapes import NAME as VALUE")
    cluster.write(f"{name}/shapes/__init__.py", "NAME = 'shapes'")
    square = (
        "import dataclasses\n@dataclasses.dataclass\nclass Square:\n side: int\n def area(self): return self.side**2"
    )
    cluster.write(f"{name}/shapes/square.py", square)
    return cluster.write(f"{name}/main.py", MAIN)


def test_an_edit_and_another_checkout_each_get_their_own_code(cluster):
    cluster.add_agent("a")
    for name, answer in [("one", 1), ("one", 22), ("two", 333), ("one", 22)]:
        script = checkout(cluster, name, answer)
        assert (
            cluster.run(sys.executable, script, cwd=script.parent) == f"{answer} 11\nTrue\n9 shapes\n{script.parent}\n"
        )


def test_an_agent_that_cannot_see_the_callers_files_runs_its_code_in_its_own_directory(cluster):
    script = checkout(cluster, "hidden/project", 1)
    hide = ["unshare", "--mount", "--map-root-user", "sh", "-c", 'mount -t tmpfs none hidden && exec "$@"', "sh"]
    cluster.add_agent("a", prefix=hide)
    assert cluster.run(sys.executable, script, cwd=script.parent) == f"1 11\nTrue\n9 shapes\n{cluster.home}\n"


def test_changed_globals_and_reloaded_modules_take_effect(cluster):
    cluster.add_agent("a")
    cluster.write("helper.py", "def answer(): return 1")
    script = """
        import importlib, pathlib, billet, helper
        SCALE, items = 1, []
        def scale(): return SCALE
        def indirect(): return scale()
        def count(): return len(items)
        def through_module(): return helper.answer()
        with billet.connect() as cluster:
            for SCALE in (1, 22):
                items.append(0)
                pathlib.Path("helper.py").write_text(f"def answer(): return {SCALE}")
                importlib.reload(helper)
                print([cluster.submit(f).result() for f in (indirect, count, helper.answer, through_module)])
    """
    assert cluster.run(sys.executable, cluster.write("main.py", script)) == "[1, 1, 1, 1]\n[22, 2, 22, 22]\n"


def test_cached_functions_of_the_script_travel_even_if_they_call_themselves(cluster):
    cluster.add_agent("a")
    script = """
        import functools, billet
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        fib.offset = 10
        with billet.connect() as cluster:
            print(cluster.submit(fib, 80).result(), *cluster.map(lambda n: fib(n + fib.offset), [80]))
    """
    assert cluster.run(sys.executable, cluster.write("main.py", script)) == "23416728348467685 2880067194370816120\n"


def test_each_task_sees_the_scripts_classes_as_they_were_when_it_was_submitted(cluster):
    cluster.add_agent("a")
    script = """
        import billet
        class Config:
            def scaled(self): return SCALE
        def read(_): return Config.rate, Config().scaled(), hasattr(Config, "extra")
        with billet.connect() as cluster:
            for rate in (1, 2, 1):
                Config.rate = SCALE = rate
                assert cluster.submit(read, 0).result() == (rate, rate, False)
                Config.extra = True
                assert cluster.submit(lambda config: config.extra, Config()).result()
                del Config.extra
            maps = []
            for rate in range(4):
                Config.rate = SCALE = rate
                maps.append(cluster.map(read, range(2000)))
            assert [set(results) for results in maps] == [{(rate, rate, False)} for rate in range(4)]
    """
    cluster.run(sys.executable, cluster.write("main.py", script))


def test_results_and_exceptions_leave_the_callers_classes_as_they_are(cluster):
    cluster.add_agent("a")
    script = """
        import billet
        class Problem(Exception):
            rate = 1
            def scaled(self): return SCALE
        def fail(): raise Problem
        def new_class():
            class Inner:
                answer = 42
            return Inner()
        def nested():
            with billet.connect() as inner:
                future = inner.submit(Problem)
                Problem.rate = 3
                return future.result().rate
        SCALE = 1
        with billet.connect() as cluster:
            futures = cluster.submit(Problem), cluster.submit(fail)
            Problem.rate = SCALE = 2
            for problem in futures[0].result(), futures[1].exception():
                assert (type(problem), problem.rate, problem.scaled()) == (Problem, 2, 2)
            assert (cluster.submit(new_class).result().answer, cluster.submit(nested).result()) == (42, 3)
    """
    cluster.run(sys.executable, cluster.write("main.py", script))


def test_enums_dataclasses_and_cached_properties_of_the_script_arrive_whole(cluster):
    cluster.add_agent("a")
    script = """
        import abc, dataclasses, enum, functools, typing, billet
        class Planet(enum.Enum):
            EARTH = TERRA = (5, 6)
            def __init__(self, mass, radius): self.mass = mass
        class Shape(abc.ABC, typing.Generic[typing.AnyStr]):
            __slots__ = ("_name",)
            @functools.cached_property
            def area(self): return self.side**2
        @dataclasses.dataclass
        class Square(Shape):
            side: int
        def look(planet, square):
            return planet.mass, square.area, dataclasses.fields(square)[0].default is dataclasses.MISSING, planet
        with billet.connect() as cluster:
            assert list(cluster.map(look, [Planet.TERRA] * 3, [Square(3)] * 3)) == [(5, 9, True, Planet.EARTH)] * 3
    """
    cluster.run(sys.executable, cluster.write("main.py", script))


def test_an_exception_with_a_large_argument_comes_back_with_a_short_traceback(executor):
    def fail(size):
        raise ValueError("bad", bytes(size))

    error = executor.submit(fail, 1 << 20).exception()
    assert error.args[1] == bytes(1 << 20) and "ValueError: ('bad'" in str(error.__cause__)[:1000]
    assert len(str(error.__cause__)) < 1 << 20


def test_a_time_out_leaves_out_imports_and_counts_the_rest_of_the_first_task(cluster):
    cluster.add_agent("a")
    cluster.write(
        "heavy.py", "import os, time\nif 'BILLET_TASK' in os.environ: time.sleep(3)\ndef nap(n): time.sleep(n)"
    )
    script = """
        import billet, heavy
        with billet.connect() as cluster:
            timed = cluster.options(timeout=2)
            print(timed.submit(heavy.nap, 0).result(), timed.submit(lambda: heavy.nap(600)).exception().kind)
    """
    assert cluster.run(sys.executable, cluster.write("main.py", script)) == "None TimedOut\n"


class CountsArrivals:
    arrivals = 0

    def __getstate__(self):
        return True

    def __setstate__(self, _):
        CountsArrivals.arrivals += 1

    def __call__(self):
        return CountsArrivals.arrivals


def test_a_function_travels_once_for_each_worker(single):
    function = CountsArrivals()
    results = [(single.submit(function), single.submit(abs, 1))[0] for _ in range(100)]
    assert {future.result() for future in results} == {1}


def test_a_node_with_another_python_is_never_used_and_the_reason_says_so(cluster, caplog):
    other = cluster.write("other-python", "#!/bin/sh\necho python3.99")
    other.chmod(0o755)
    cluster.add_agent("other", "--python", other)
    with cluster.connect() as executor:
        future = executor.submit(lambda: os.environ["BILLET_NODE"])
        reason = until(lambda: future.waiting_reason)
        assert f"no node has Python 3.{sys.version_info.minor}, only 3.99" in reason
        until(lambda: reason in caplog.text)
        cluster.add_agent("same")
        assert future.result() == "same"


def test_an_agent_uses_the_python_that_it_was_installed_in_and_refuses_one_without_billet(cluster):
    with billet.local() as executor:
        assert executor.submit(lambda: sys.prefix).result() == sys.prefix
    bare = cluster.write("bare-python", f'#!/bin/sh\nexec {sys.executable} -S "$@"')
    bare.chmod(0o755)
    agent = cluster.background(BILLET, "agent", "--python", bare)
    assert "No module named 'billet'" in agent.communicate()[1] and agent.returncode == 2
