"""Generated programs give the same results on Billet as on `ProcessPoolExecutor`.

`BILLET_SEEDS=0..200` tries more of them.
"""

import os
import random
import sys

import pytest

SEEDS = range(*map(int, os.environ.get("BILLET_SEEDS", "0..6").split("..")))

# Both the script and a module of the package define these.
DEFINITIONS = """
import dataclasses, functools
RATE, COUNT, LOG, TABLE = 1, 0, [], {"scale": 1, "rows": [1]}
ROWS = TABLE["rows"]

@dataclasses.dataclass
class Model:
    rows: list
    bias = 0
    def fit(self, rows):
        self.rows += rows
        return sum(self.rows) * RATE + Model.bias
    def __call__(self, rows):
        return Model(self.rows + [self.fit(rows)])

class Rejected(Exception):
    pass

def pure(rows, extra=0): return sum(rows) * RATE * TABLE["scale"] + extra + len(ROWS)
def consume(rows, out): out += rows; rows.clear(); return out
def reject(rows):
    if sum(rows) % 2: raise Rejected(rows, RATE)
    return 1 // (len(rows) - 1)
def count(rows):
    global COUNT
    COUNT += sum(rows)
    return COUNT
def log(rows): LOG.append(cached(len(rows))); return len(LOG), cached.cache_info().misses, COUNT
@functools.cache
def cached(size): return size
def adder(start):
    def add(rows):
        nonlocal start
        start += sum(rows)
        return start * RATE
    return add
"""

RUNNER = """
import concurrent.futures, copy, multiprocessing, sys
import billet
from pkg import tools

def outcome(get):
    try: return get()
    except Exception as error: return type(error).__module__, type(error).__name__, error.args

def submit(function, items):
    futures = [executor.submit(function, item) for item in items]
    print([outcome(future.result) for future in futures])

def map_(function, items):
    print(outcome(lambda: list(executor.map(function, items))))

def closure(run, make, items):
    # The pool cannot pickle these, so each call is compared with that of a new one in this process.
    if sys.argv[1] == "billet": return run(make(), items)
    print([make()(copy.deepcopy(item)) for item in items])

def restart():
    # The pool's worker sees the program's changes by being forked after them.
    global executor
    if sys.argv[1] == "pool":
        executor.shutdown()
        executor = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))

executor = billet.local({"CPU": 1}) if sys.argv[1] == "billet" else concurrent.futures.ThreadPoolExecutor()
"""


def generate(seed):
    pick = random.Random(seed)

    def rows():
        return [pick.randrange(9) for _ in range(pick.randint(1, 3))]

    def change(at):
        number = pick.randrange(2, 99)
        changes = ["RATE = {}", "TABLE['scale'] = {}", "ROWS.append({})", "TABLE['rows'].append({})", "Model.bias = {}"]
        return at + pick.choice(changes).format(number)

    def call(at, has_state):
        run, items = pick.choice(["submit", "map_"]), [rows() for _ in range(pick.randint(1, 5))]
        if pick.random() < 0.25:
            closures = [f"{at}adder({rows()[0]})", f"(lambda kept: lambda rows: {at}consume(rows, kept))({rows()})"]
            return f"closure({run}, lambda: {pick.choice(closures)}, {items})"
        functions = [
            f"{at}pure",
            f"{at}reject",
            f"{at}Model({rows()})",
            f"{at}Model({rows()}).fit",
            f"functools.partial({at}consume, out={rows()})",
            f"functools.partial({at}Model.fit, {at}Model({rows()}))",
            f"functools.partial({at}pure, extra=2)",
            "model",
            "model.fit",
        ]
        # A new fork has none of the last worker's state, so these come only after the last change.
        stateful = [f"{at}count", f"{at}log"] * 3 * has_state
        return f"{run}({pick.choice(functions + stateful)}, {items})"

    lines = [f"model = Model({rows()})"]
    for is_last in (False, False, False, True):
        lines += [change(pick.choice(["", "tools."])) for _ in range(pick.randint(1, 3))]
        lines += [f"model.rows.append({pick.randrange(9)})", "restart()"]
        lines += [call(pick.choice(["", "tools."]), is_last) for _ in range(30 if is_last else 10)]
    return DEFINITIONS + RUNNER + "\n".join([*lines, "executor.shutdown()"])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_program_gives_what_the_process_pool_gives(shared, tmp_path, seed):
    shared.write(tmp_path / "pkg/__init__.py", "")
    shared.write(tmp_path / "pkg/tools.py", DEFINITIONS)
    script = shared.write(tmp_path / "main.py", generate(seed))
    expected = shared.run(sys.executable, script, "pool").splitlines()
    assert len(expected) == 60
    assert shared.run(sys.executable, script, "billet").splitlines() == expected
