"""Module-level things exist once in each worker, everything else is a fresh copy, and the caller's settings travel."""

import os
import sys
from functools import partial

import pytest
from harness import hold, holder, until


@pytest.fixture
def run(cluster):
    """Runs a script, with the given modules beside it, on a cluster of one worker."""
    cluster.add_agent("a", env={"DEVICE": "worker"})

    def run(script, **modules):
        for name, text in modules.items():
            cluster.write(f"{name}.py", text)
        return cluster.run(sys.executable, cluster.write("main.py", script))

    return run


class Stats:
    def __init__(self):
        self.rows = []

    def fit(self, rows):
        self.rows += rows
        return sum(self.rows)

    __call__ = fit


def append(rows, out):
    out += rows
    return sum(out)


def closures():
    rows, total = [], 0

    def count(new):
        nonlocal total
        total += sum(new)
        return total

    def with_default(new, out=[]):  # noqa: B006
        return append(new, out)

    def with_attribute(new):
        with_attribute.total = getattr(with_attribute, "total", 0) + sum(new)
        return with_attribute.total

    class Local:
        rows = []  # noqa: RUF012

    return [lambda new: append(new, rows), count, with_default, with_attribute, lambda new: append(new, Local.rows)]


@pytest.mark.parametrize("function", [Stats().fit, Stats(), partial(append, out=[]), *closures()])
def test_each_task_gets_a_fresh_copy_of_its_callable(single, function):
    items = [[number] for number in range(1, 9)]
    assert [future.result() for future in [single.submit(function, item) for item in items]] == list(range(1, 9))
    assert list(single.map(function, items)) == list(range(1, 9))


def test_the_scripts_globals_and_caches_exist_once_in_a_worker_until_the_caller_changes_them(run):
    script = """
        import functools, billet
        MODEL, RATE, loads = None, 1, []
        ALIAS = {"loads": loads}
        def load():
            global MODEL, CREATED
            MODEL = CREATED = "loaded"
        @functools.cache
        def cached(): loads.append(RATE)
        def use(): return MODEL, CREATED, RATE
        with billet.connect() as cluster:
            call = lambda function: cluster.submit(function).result()
            call(load), call(cached), call(lambda: cached())
            RATE = 2
            import later
            print(call(use), call(cached), call(lambda: ALIAS), call(lambda: ALIAS["loads"] is loads))
            MODEL, loads = "mine", []
            print(call(use), call(lambda: (loads, ALIAS["loads"] is loads)))
            del MODEL
            print(repr(cluster.submit(use).exception()))
    """
    assert run(script, later="").splitlines() == [
        "('loaded', 'loaded', 2) None {'loads': [1]} True",
        "('mine', 'loaded', 2) ([], False)",
        """NameError("name 'MODEL' is not defined")""",
    ]


CONFIG = """
    import argparse, dataclasses, enum, os, pathlib
    class Mode(enum.Enum):
        FAST = 1
        SLOW = 2
    @dataclasses.dataclass
    class Options:
        depth: int = 1
        device: str = os.environ.get("DEVICE", "caller")
    class Limits:
        most = 1
    DEVICE = os.environ.get("DEVICE", "caller")
    LR, GONE = 1e-3, 1
    STEPS = 2 * 5
    SETTINGS = {"lr": 1, "layers": [1]}
    OPTIONS, MODE, ARGS, OUT = Options(), Mode.FAST, None, pathlib.Path("a")
    def read(settings=SETTINGS):
        return LR, STEPS, settings, OPTIONS.depth, Limits.most, MODE.name, vars(ARGS), str(OUT), NEW
"""
CHANGES = """
        config.LR, config.STEPS, config.NEW = 0.5, 20, "new"
        config.SETTINGS["layers"].append(2)
        config.OPTIONS.depth = config.Limits.most = 2
        config.MODE, config.ARGS, config.OUT = config.Mode.SLOW, argparse.Namespace(a=1), pathlib.Path("b")
"""


@pytest.mark.parametrize("before, after", [("import billet", ""), ("", "import billet")])
def test_what_the_program_has_set_in_its_modules_travels_and_the_rest_is_the_workers_own(run, before, after):
    script = f"""
        import argparse, pathlib, config
        {before}
        {CHANGES}
        {after}
        with billet.connect() as cluster:
            assert cluster.submit(config.read).result() == config.read()
            assert cluster.submit(lambda: (config.DEVICE, config.OPTIONS.device)).result() == ("worker", "worker")
            def nested():
                with billet.connect() as inner: return inner.submit(config.read).result()
            assert cluster.submit(nested).result() == config.read()
            futures = []
            for config.SETTINGS["lr"] in range(5):
                futures.append(cluster.submit(config.read))
            assert [future.result()[2]["lr"] for future in futures] == list(range(5))
            del config.GONE
            assert not cluster.submit(hasattr, config, "GONE").result()
    """
    run(script, config=CONFIG)


def test_a_setting_is_taken_once_and_given_up_when_the_caller_restores_it(run):
    script = """
        import billet, config
        from config import SEEN
        def note(): SEEN.append(config.LR); return config.SEEN
        with billet.connect() as cluster:
            original, config.LR = config.LR, 0.5
            SEEN.append("mine")
            cluster.submit(note).result()
            config.LR = original
            print(cluster.submit(note).result())
    """
    assert run(script, config="LR, SEEN = 0.1, []") == "['mine', 0.5, 0.1]\n"


def test_imports_on_a_worker_see_the_settings_that_they_saw_in_the_caller(run):
    script = """
        import billet, config, first
        config.LR = 0.5
        import second
        def look():
            import second, first
            return first.LR, second.LR, config.LR, config.PLUGINS
        with billet.connect() as cluster:
            assert cluster.submit(look).result() == look() == (0.1, 0.5, 0.5, ["first", "second"])
    """
    plugin = "from config import LR, PLUGINS\nPLUGINS.append(__name__)"
    run(script, config="LR, PLUGINS = 0.1, []", first=plugin, second=plugin)


def test_what_a_module_has_cached_in_the_caller_stays_there_if_it_cannot_travel(run):
    helper = """
        import os, socket, numpy
        _connection = _model = MEAN = None
        def use():
            global _connection, _model
            if _connection is None: _connection, _model = socket.socket(), numpy.full(1 << 20, os.getpid())
            return _model[0] == os.getpid(), MEAN.sum()
    """
    script = """
        import billet, helper, numpy
        helper.MEAN = numpy.ones(3)
        helper.use()
        with billet.connect() as cluster:
            assert cluster.submit(helper.use).result() == (True, 3)
            helper.MEAN[0] = 2
            assert cluster.submit(helper.use).result() == (True, 4)
    """
    run(script, helper=helper)


def test_a_global_that_cannot_be_pickled_is_named_at_the_submit(run):
    script = """
        import socket, billet
        CONNECTION = socket.socket()
        with billet.connect() as cluster:
            try: cluster.submit(lambda: CONNECTION)
            except Exception as error: print(error)
    """
    assert "the task uses __main__.CONNECTION, which cannot be pickled" in run(script)


def test_ordinary_code_of_the_script_works_as_it_does_in_the_caller(run):
    script = """
        import dataclasses, datetime, enum, pickle, socket, typing, billet
        class Point(typing.NamedTuple):
            x: int
            y: int = 2
        class Colour(enum.Enum):
            GREY = GRAY = 1
        @dataclasses.dataclass(frozen=True)
        class Failure(Exception):
            code: int
        @dataclasses.dataclass
        class Saved:
            x: int
        def fail(): raise Failure(3)
        saved = pickle.dumps(Saved(1))
        functions = [
            lambda: datetime.datetime.strptime("2020", "%Y"),
            lambda: Point(1)._replace(x=3),
            lambda: (Colour.GRAY, Colour["GRAY"], list(Colour)),
            lambda: pickle.loads(saved),
        ]
        with billet.connect() as cluster:
            assert [cluster.submit(function).result() for function in functions] == [it() for it in functions]
            assert cluster.submit(fail).exception() == Failure(3)
    """
    run(script)


def test_a_script_run_as_a_module_has_relative_imports_in_its_tasks(cluster):
    cluster.add_agent("a")
    cluster.write("package/__init__.py", "")
    cluster.write("package/util.py", "X = 7")
    script = """
        import billet
        def task():
            from .util import X
            return X
        with billet.connect() as cluster: print(cluster.submit(task).result())
    """
    cluster.write("package/main.py", script)
    assert cluster.run(sys.executable, "-m", "package.main") == "7\n"


def test_what_the_script_registers_in_its_modules_arrives_with_all_that_it_uses(run):
    plugins = """
        CLASSES, HOOKS = {}, []
        class Base:
            def __init_subclass__(cls): CLASSES[cls.name] = cls
        def run(): return [hook() for hook in HOOKS], {name: kind().go() for name, kind in CLASSES.items()}
    """
    script = """
        import billet, numpy, plugins
        TABLE = numpy.ones(1 << 20)
        class A(plugins.Base):
            name = "a"
            def go(self): return 1
        plugins.HOOKS.append(lambda: TABLE.sum())
        with billet.connect() as cluster:
            assert cluster.submit(A().go).result() == 1
            assert cluster.submit(plugins.run).result() == plugins.run()
    """
    run(script, plugins=plugins)


def test_a_flag_of_lazy_state_stays_with_what_it_stands_for(run):
    helper = """
        import socket
        _is_open, _connection = False, None
        def use():
            global _is_open, _connection
            if not _is_open: _connection, _is_open = socket.socket(), True
            return _connection.fileno() > 0 and STORE.use()
        class Store:
            def __init__(self): self.is_open, self.connection, self.size = False, None, 1
            def use(self):
                if not self.is_open: self.connection, self.is_open = socket.socket(), True
                return self.connection.fileno() > 0 and self.size
        STORE = Store()
    """
    script = """
        import billet, helper
        helper.use()
        helper.STORE.size = 2
        with billet.connect() as cluster: print(cluster.submit(helper.use).result())
    """
    assert run(script, helper=helper) == "2\n"


def test_settings_travel_from_nested_classes_slots_arrays_and_beside_an_open_file(run):
    config = """
        import dataclasses, os, numpy
        class Config:
            class Train:
                lr = 1
        @dataclasses.dataclass(slots=True)
        class Slim:
            depth: int = 1
        SLIM, WEIGHTS, DATA, LARGE = Slim(), numpy.zeros(3), None, numpy.zeros((1 << 16, 8))
        SETTINGS = {"lr": 1, "log": {"file": open(os.devnull, "w")}}
    """
    user = """
        import config
        from config import SETTINGS, SLIM, WEIGHTS
        def read():
            SETTINGS["log"]["file"].write("x")
            return config.Config.Train.lr, SLIM.depth, WEIGHTS.sum(), config.DATA.sum(), SETTINGS["lr"], config.LARGE.sum()
    """
    script = """
        import billet, config, numpy, user
        config.Config.Train.lr = config.SLIM.depth = config.WEIGHTS[0] = config.SETTINGS["lr"] = 2
        config.DATA = numpy.ones(1 << 20)
        with billet.connect() as cluster:
            for column in range(3):
                assert cluster.submit(user.read).result() == user.read()
                config.LARGE[:, column] = 1
    """
    run(script, config=config, user=user)


@pytest.mark.parametrize("in_config", ["", "import billet"])
def test_settings_travel_that_were_made_indirectly_before_billet_could_record_them(run, in_config):
    config = f"""
        {in_config}
        import dataclasses, os
        @dataclasses.dataclass
        class Options:
            depth: int = 1
        DEVICE = os.environ.get("DEVICE", "caller")
        OUT, SEED, BATCH, OPTIONS = os.path.join("a", "b"), int("1"), dict(size=1), Options()
        def set_out(out):
            global OUT
            OUT = out
        def read(): return DEVICE, OUT, SEED, BATCH, OPTIONS.depth
    """
    script = """
        import config
        config.set_out("c")
        setattr(config, "SEED", 2)
        vars(config)["batch".upper()]["size"] = vars(config.OPTIONS)["DEPTH".lower()] = 2
        import billet
        with billet.connect() as cluster: print(cluster.submit(config.read).result())
    """
    assert run(script, config=config) == "('worker', 'c', 2, {'size': 2}, 2)\n"


def fail_or_hold(path):
    return hold(path) if path else 1 / 0


def test_an_exception_in_a_map_lets_the_running_task_finish_and_keeps_its_worker(single, tmp_path):
    results = single.map(fail_or_hold, [None, tmp_path / "held", tmp_path / "never"])
    worker = holder(tmp_path / "held")
    with pytest.raises(ZeroDivisionError):
        next(results)
    single.options(resources={"CPU": 0}).submit(int).result()
    (tmp_path / "held").unlink()
    until(lambda: worker in {future.result() for future in [single.submit(os.getpid) for _ in range(3)]})
    assert not (tmp_path / "never").exists()
