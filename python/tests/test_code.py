"""Each run gets the caller's own code, as it is when the task is submitted."""

import os
import sys
import zipfile

import billet
import pytest
from harness import BILLET, until

HIDE = ["unshare", "--mount", "--map-root-user", "sh", "-c", 'mount -t tmpfs none hidden && exec "$@"', "sh"]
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
    cluster.add_agent("a", prefix=HIDE)
    assert cluster.run(sys.executable, script, cwd=script.parent) == f"1 11\nTrue\n9 shapes\n{cluster.home}\n"


def test_packages_zip_files_and_second_names_work_on_a_node_without_the_callers_files(cluster):
    for name, text in {"pkg/__init__.py": "", "pkg/util.py": "X = 1", "pkg/more.py": "", "pkg/data/a.txt": "A"}.items():
        cluster.write(f"hidden/{name}", text)
    cluster.write("hidden/pkg/.env", "secret")
    with zipfile.ZipFile(cluster.home / "hidden/lib.zip", "w") as archive:
        archive.writestr("zipped.py", "def answer(): return 42")
    script = """
        import importlib.resources, pathlib, pkgutil, sys, billet
        sys.path += ["pkg", "lib.zip"]
        import pkg.util, util, zipped
        sys.modules["alias"] = util
        def look():
            import alias
            folder = pathlib.Path(pkg.__file__).parent
            data = importlib.resources.files("pkg").joinpath("data/a.txt").read_text(), (folder / "data/a.txt").read_text()
            listed = [module.name for module in pkgutil.iter_modules(pkg.__path__)]
            return listed, data, pkg.util.X, util.__name__, alias is util, zipped.answer(), (folder / ".env").exists()
        with billet.connect() as cluster:
            assert (seen := cluster.submit(look).result()) == (*look()[:-1], False), seen
    """
    script = cluster.write("hidden/main.py", script)
    cluster.add_agent("a", prefix=HIDE)
    cluster.run(sys.executable, script, cwd=script.parent)
    until(lambda: not list(cluster.home.glob(".local/state/billet/agents/a/scratch/*")))


@pytest.mark.parametrize("order", ["import billet, helper; edit()", "import helper; edit(); import billet"])
def test_tasks_run_what_the_caller_imported_although_the_file_has_been_edited(cluster, order):
    cluster.add_agent("a")
    cluster.write("helper.py", "BASE = 1\nclass Box:\n def get(self): return BASE\ndef answer(): return Box().get()")
    script = f"""
        def edit(): open("helper.py", "w").write("BASE = 20\\ndef answer(): return BASE + 1")
        {order}
        with billet.connect() as cluster:
            print(cluster.submit(helper.answer).result())
    """
    assert cluster.run(sys.executable, cluster.write("main.py", script)) == "1\n"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_the_client_can_be_a_child_of_multiprocessing_and_so_can_a_task_have_one(shared, tmp_path, method):
    script = f"""
        import dataclasses, multiprocessing, billet
        SCALE = 1
        @dataclasses.dataclass
        class Point:
            x: int
        def scale(point): return Point(point.x * SCALE)
        def double(x): return 2 * x
        def in_pool():
            with multiprocessing.get_context("{method}").Pool(1) as pool: return pool.map(double, [1])
        def client():
            global SCALE
            SCALE = 3
            with billet.connect() as cluster:
                print(cluster.submit(scale, Point(2)).result() == Point(6), cluster.submit(in_pool).result())
        if __name__ == "__main__":
            child = multiprocessing.get_context("{method}").Process(target=client)
            child.start()
            child.join()
    """
    assert shared.run(sys.executable, shared.write(tmp_path / "main.py", script)) == "True [2]\n"


def test_what_a_script_can_define_works_as_in_the_caller(shared, tmp_path):
    script = """
        import abc, collections, dataclasses, functools, random, sys, threading, typing, xml.dom.minidom, billet
        from random import gauss
        @dataclasses.dataclass(slots=True, frozen=True)
        class Slotted:
            x: int
        Pair, Id = collections.namedtuple("Pair", "a b"), typing.NewType("Id", int)
        @functools.singledispatch
        def describe(value): return "other"
        @describe.register
        def _(value: Slotted): return "slotted"
        class Visitor:
            @functools.singledispatchmethod
            def visit(self, value): return 0
            @visit.register
            def _(self, value: int): return 1
        class Plugin(abc.ABC):
            known = {}
            def __init_subclass__(cls, key): Plugin.known[key + cls.suffix] = cls
        class Csv(Plugin, key="csv"):
            suffix = "!"
        class Nothing:
            def __reduce__(self): return "NOTHING"
        NOTHING, UNSET, LOCK, HIDDEN = Nothing(), object(), threading.Lock(), 5
        def everything(default=UNSET):
            with LOCK:
                kinds = describe(Slotted(1)), describe(1), Visitor().visit(1), Plugin.known["csv!"] is Csv
            others = sys.argv, globals()["HID" + "DEN"], xml.dom.minidom.__name__
            return Slotted(1), Pair(Id(1), 2), NOTHING, default is UNSET, kinds, others
        with billet.connect() as cluster:
            assert cluster.submit(everything).result() == everything()
            assert cluster.submit(lambda default=UNSET: default is UNSET).result()
            assert len(set(cluster.map(lambda _: gauss(0, 1), range(8)))) == 8
            assert len({cluster.submit(random.random).result() for _ in range(8)}) == 8
            assert list(cluster.map(describe, [1, Slotted(1), Pair(1, 2)])) == ["other", "slotted", "other"]
    """
    shared.run(sys.executable, shared.write(tmp_path / "main.py", script), "--flag")


@pytest.mark.skipif(sys.version_info < (3, 15), reason="the syntax is that of Python 3.15")
def test_sentinels_lazy_imports_and_type_parameters_travel(shared, tmp_path):
    shared.write(tmp_path / "helper.py", "lazy import decimal\ndef one(): return decimal.Decimal(1)")
    script = """
        import dataclasses, billet, helper
        lazy import fractions
        lazy from json import dumps
        EMPTY = sentinel("EMPTY")
        type Numbers[T] = list[T]
        class Box[T]:
            content: Unknown
        def look[T](value: Numbers[T] = EMPTY, other: Unknown = dataclasses.MISSING):
            return value, value is EMPTY, other is dataclasses.MISSING, fractions.Fraction(1, 2), dumps(1), Box.__name__
        with billet.connect() as cluster:
            assert cluster.submit(look).result() == look()
            assert helper.one() == cluster.submit(helper.one).result()
    """
    shared.run(sys.executable, shared.write(tmp_path / "main.py", script))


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


def test_a_function_that_cannot_change_is_unpickled_once_for_each_job(single):
    data = tuple(range(10))
    assert len(set(single.map(lambda _: (id(data), kept.append(data)), range(100)))) == 1


kept = []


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
