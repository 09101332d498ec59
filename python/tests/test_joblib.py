"""The joblib backend."""

import os
import threading

import billet
import joblib
import numpy as np
import pytest
from harness import is_mapped
from joblib import Parallel, delayed
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import GridSearchCV


@pytest.fixture
def backend(executor):
    billet.joblib.register(executor)
    with joblib.parallel_config(backend="billet"):
        yield


def test_a_grid_search_gives_the_local_scores(backend):
    data = make_classification(1000, 30, random_state=0)
    forest = RandomForestClassifier(5, random_state=0, n_jobs=-1)
    search = GridSearchCV(forest, {"max_depth": [1, 2, 4]}, cv=3, n_jobs=-1)
    scores = search.fit(*data).cv_results_["mean_test_score"]
    with joblib.parallel_config(backend="sequential"):
        assert list(search.fit(*data).cv_results_["mean_test_score"]) == list(scores)


def test_a_large_array_is_one_value_until_the_call_ends(backend):
    def look(arrays):
        address = arrays["x"].ctypes.data
        with open("/proc/self/maps") as maps:
            [inode] = [it.split()[4] for it in maps if int(it.split("-")[0], 16) <= address][-1:]
        return is_mapped(address), os.environ["BILLET_NODE"], inode, arrays["x"][0]

    array = np.zeros(1 << 20)
    with Parallel(n_jobs=-1, batch_size=1) as parallel:
        for number in (1, 2):
            array[0] = number
            seen = set(parallel(delayed(look)({"x": array}) for _ in range(20)))
            assert len(seen) == len({node for _, node, _, _ in seen})
            assert all(mapped and first == number for mapped, _, _, first in seen)


def test_nested_calls_run_in_their_task(backend):
    def place():
        return os.getpid(), threading.get_ident()

    def outer():
        inner = [
            Parallel(n_jobs=-1, **hint)(delayed(place)() for _ in range(4)) for hint in ({}, {"prefer": "threads"})
        ]
        return {*inner[0], *inner[1]} == {place()} and "BILLET_NODE" in os.environ

    assert Parallel(n_jobs=-1)(delayed(outer)() for _ in range(8)) == [True] * 8


def test_errors_reach_the_caller_and_the_backend_goes_on(backend):
    with pytest.raises(ZeroDivisionError):
        Parallel(n_jobs=2)(delayed(divmod)(1, 50 - number) for number in range(100))
    with pytest.raises(TypeError, match="pickle"):
        Parallel(n_jobs=2)(delayed(id)(iter(it for it in ()) if number == 50 else 0) for number in range(100))
    results = Parallel(n_jobs=-1, return_as="generator_unordered")(delayed(abs)(-number) for number in range(1000))
    assert sorted(results) == list(range(1000))
    assert Parallel(n_jobs=1)([delayed(os.getpid)()]) == [os.getpid()]
