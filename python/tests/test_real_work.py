"""Other people's libraries run unchanged on two agents, and give the answers that they give locally."""

import os
import sys

import dask.array
import numpy
from harness import ROOT
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import KFold, cross_val_score


def test_a_dask_graph_with_the_executor_as_its_scheduler(executor):
    x = dask.array.random.default_rng(0).normal(size=(2000, 400), chunks=(250, 200))
    graph = ((x - x.mean(axis=0)).T @ x).std(axis=1)
    numpy.testing.assert_allclose(graph.compute(scheduler=executor), graph.compute(scheduler="synchronous"))


def test_a_cross_validation_over_arrays_of_50_mb(executor):
    random = numpy.random.default_rng(0)
    x = random.normal(size=(125_000, 50))
    y = x @ random.normal(size=50) + random.normal(size=len(x)) > 0
    assert x.nbytes == 50_000_000

    def score(x, split):
        train, test = split
        return RidgeClassifier().fit(x[train], y[train]).score(x[test], y[test]), os.environ["BILLET_NODE"]

    scores, nodes = zip(*executor.map(score, [x] * 4, KFold(4).split(x)), strict=True)
    assert list(scores) == list(cross_val_score(RidgeClassifier(), x, y, cv=KFold(4)))
    assert set(nodes) == {"a", "b"}


def test_the_reinforcement_learning_example_learns_on_two_agents(shared):
    *_, last_step, rollouts, trainers = shared.run(sys.executable, ROOT / "examples/reinforcement.py").splitlines()
    # Guessing earns 0.25.
    assert float(last_step.removeprefix("step 60: reward ")) > 0.8
    assert rollouts.split()[2:] == trainers.split()[2:] and set(rollouts.split()[2:]) == {"a", "b"}
