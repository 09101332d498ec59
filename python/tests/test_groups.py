"""Placement groups, gangs and nested tasks."""

import os
import sys

import billet
import pytest
from harness import ROOT, hold


def where():
    return os.environ["BILLET_NODE"], billet.current_placement_group()


def test_tasks_run_in_their_bundles_and_only_the_creator_removes_the_group(executor):
    with executor.placement_group([{"CPU": 1}] * 2, name="pair", strategy="STRICT_SPREAD") as group:
        with executor.placement_group([{"CPU": 1}] * 2, name="pair", strategy="STRICT_SPREAD") as same:
            assert (group.outcome, same.outcome, same, same.name) == ("CREATED", "EXISTING", group, "pair")
        for index, bundle in enumerate(group.bundles):
            assert executor.options(group="pair", bundle_index=index).submit(where).result() == (bundle.node, group)
        assert executor.options(group=group).submit(lambda passed: passed.state, group).result() == "READY"
        with pytest.raises(billet.Error, match="another shape"):
            executor.placement_group([{"CPU": 1}], name="pair")
        assert executor.options(group=group, resources={"CPU": 2}).submit(where).exception().kind == "Refused"
    assert group.state == "REMOVED"
    assert executor.options(group=group).submit(where).exception().kind == "GroupRemoved"
    assert executor.submit(where).result()[1] is None


def test_a_group_that_waits_says_why_and_can_grow(executor):
    large = executor.placement_group([{"CPU": 2}])
    assert not large.wait(0) and "the largest has 1" in large.waiting_reason
    with executor.placement_group([billet.Bundle({"CPU": 0.5}, selector="!spot")]) as group:
        group.add_bundles([{"CPU": 100}])
        group.withdraw_bundles()
        group.add_bundles([{"CPU": 1}])
        assert group.wait() and [bundle.resources for bundle in group.bundles] == [{"CPU": 0.5}, {"CPU": 1}]


def test_a_gang_starts_together_and_its_future_has_the_culprits_exception(executor, tmp_path):
    def rank(failing):
        if os.environ["RANK"] == failing:
            raise KeyError("rank 1")
        if failing:
            hold(tmp_path / "held")
        return os.environ["RANK"], os.environ["WORLD_SIZE"], os.environ["MASTER_PORT"]

    (first, second) = executor.gang(2, strategy="SPREAD").submit(rank, None).result()
    assert (first[:2], second[:2], first[2]) == (("0", "2"), ("1", "2"), second[2])
    assert executor.gang(2).submit(rank, "1").exception().args == ("rank 1",)


def fibonacci(n):
    if n < 2:
        return n
    with billet.connect() as cluster:
        return sum(cluster.map(fibonacci, [n - 1, n - 2]))


def test_parents_that_wait_for_children_finish_on_one_cpu(single):
    assert single.submit(fibonacci, 5).result() == 5


def test_the_trainer_creates_a_group_alone_and_inherits_one_under_the_tuner(shared):
    assert "rate 0.01: CREATED" in shared.run(sys.executable, ROOT / "examples/trainer.py")
    lines = shared.run(sys.executable, ROOT / "examples/tuner.py").splitlines()
    assert [line.split()[2] for line in lines[:3]] == ["INHERITED"] * 3 and lines[3:] == ["best rate 0.1"]
    shared.until_idle()
