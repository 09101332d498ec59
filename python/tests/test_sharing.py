"""Namespaces, quotas, caps, preemption and shrinking groups, from Python."""

import os
import signal
import sys
import time

import billet
import pytest
from harness import hold, holder, is_running, until


def train(folder):
    """Goes on from its checkpoint if there is one, and saves one when it gets TERM."""
    if (folder / "checkpoint").exists():
        return f"resumed in attempt {os.environ['BILLET_ATTEMPT']}"

    def save(*_):
        # This is longer than the grace time of any other stop.
        time.sleep(2.5)
        (folder / "checkpoint").touch()
        sys.exit()

    signal.signal(signal.SIGTERM, save)
    hold(folder / "running")


class Trainer:
    def __init__(self, folder):
        self.is_resumed = (folder / "checkpoint").exists()
        signal.signal(signal.SIGTERM, lambda *_: (folder / "checkpoint").touch() or os._exit(0))

    def has_resumed(self):
        return self.is_resumed


def test_a_victim_saves_a_checkpoint_and_runs_again_for_free(single, tmp_path, caplog):
    victim = single.options(preemptible=True, grace=600, retries=1).submit(train, tmp_path)
    holder(tmp_path / "running")
    assert single.options(priority=1).submit((tmp_path / "checkpoint").exists).result(60)
    assert victim.result() == "resumed in attempt 1"
    assert "preempted by job-" in caplog.text


def test_a_victim_that_ignores_term_is_killed_after_its_grace_time(single, tmp_path):
    def stubborn():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        hold(tmp_path / "running")

    victim = single.options(preemptible=True, grace=0.1, retries=0).submit(stubborn)
    pid = holder(tmp_path / "running")
    assert not single.options(priority=1).submit(is_running, pid).result()
    assert victim.exception().kind == "Preempted"


def test_an_evicted_actor_saves_a_checkpoint_and_starts_again(single, tmp_path):
    with single.options(preemptible=True, grace=600, resources={"CPU": 1}).actor(Trainer, tmp_path) as trainer:
        assert not trainer.has_resumed().result()
        with single.placement_group([{"CPU": 1}], name="urgent", priority=1):
            assert 'preempted by group "urgent"' in billet.info(trainer).waiting_reason
            waiting = trainer.has_resumed()
        assert waiting.result() and billet.info(trainer).restarts == 0


def test_a_preemptible_group_is_evicted_and_placed_again(single):
    with single.placement_group([{"CPU": 0.5}] * 2, preemptible=True, grace=1) as group:
        assert single.options(priority=1).submit(lambda: group.state).result() == "PENDING"
        assert group.wait(60)


def test_quotas_are_set_listed_applied_and_refused(cluster, tmp_path):
    cluster.add_agent("a", resources="CPU=4")
    with billet.connect(cluster.address, token_file=cluster.token_file, namespace="vision") as vision:
        vision.set_quota("vision", guarantee={"CPU": 1}, limit={"CPU": 1})
        first = vision.submit(hold, tmp_path / "gate")
        holder(tmp_path / "gate")
        second = vision.submit(os.getenv, "BILLET_NAMESPACE")
        group = vision.placement_group([{"CPU": 1}], name="train")
        assert 'namespace "vision" has CPU=1 of its limit of CPU=1' in group.waiting_reason
        assert vision.quotas() == {"vision": billet.Quota({"CPU": 1}, {"CPU": 1}, {"CPU": 1})}
        assert vision.options(namespace="speech").submit(os.getenv, "BILLET_NAMESPACE").result() == "speech"
        with pytest.raises(billet.Error, match="no group"):
            vision.get_placement_group("train", namespace="speech")

        with pytest.raises(ValueError, match="the guarantee of CPU=2 is above the limit of CPU=1"):
            vision.set_quota("speech", guarantee={"CPU": 2}, limit={"CPU": 1})
        with pytest.raises(billet.Error, match="all guarantees would come to CPU=5, and the nodes offer 4"):
            vision.set_quota("speech", guarantee={"CPU": 4})
        assert not second.done()
        vision.set_quota("vision")
        assert (second.result(), vision.quotas()) == ("vision", {})
        (tmp_path / "gate").unlink()
        first.result()


def test_max_running_caps_all_functions_of_an_executor(cluster, tmp_path):
    cluster.add_agent("a", resources="CPU=4")
    with cluster.connect() as executor:
        capped = executor.options(max_running=1)
        first = capped.submit(hold, tmp_path / "gate")
        holder(tmp_path / "gate")
        second = capped.submit((tmp_path / "gate").exists)
        until(lambda: "max_running=1" in (second.waiting_reason or ""))
        (tmp_path / "gate").unlink()
        assert (first.result(), second.result()) == (None, False)


def test_a_task_moves_when_its_bundle_is_removed(executor, tmp_path):
    with executor.placement_group([{"CPU": 1}] * 2) as group:
        task = executor.options(group=group).submit(lambda: hold(tmp_path / os.environ["BILLET_BUNDLE_INDEX"]))
        holder(tmp_path / "0")
        group.remove_bundles([0])
        holder(tmp_path / "1")
        (tmp_path / "1").unlink()
        task.result()
        assert [(bundle.removed, bundle.node is None) for bundle in group.bundles] == [(True, True), (False, False)]


@pytest.mark.parametrize("options", [{"grace": 1}, {"max_running": 0}, {"preemptible": True, "grace": -1}])
def test_options_that_make_no_sense_are_refused(single, options):
    with pytest.raises(ValueError, match=r"grace|max_running|seconds"):
        single.options(**options)
