"""The examples that need PyTorch, each on two agents and with a fault in the middle."""

import os
import runpy
import sys

import numpy
from harness import ROOT, until


def test_a_pool_embeds_as_one_local_model_does_although_an_agent_is_lost(cluster):
    example = runpy.run_path(str(ROOT / "examples/embedding.py"))
    source = cluster.write("lines.txt", "".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md"))))
    local = example["Embedder"](example["MODEL"])
    expected = numpy.concatenate([local.embed(batch) for batch in example["batches_of"](source)])

    from huggingface_hub.constants import HF_HUB_CACHE

    # The agents load the copy that has just been downloaded.
    cluster.env |= {"HF_HUB_CACHE": HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}
    cluster.start_server("--node-timeout", "5s")
    lost = cluster.add_agent("a")
    cluster.add_agent("b")
    run = cluster.background(sys.executable, ROOT / "examples/embedding.py", source, "vectors.npy")
    assert run.stdout.readline() == "16 lines\n", run.stderr.read()
    until(lambda: any(node["name"] == "a" and node.get("leases") for node in cluster.nodes()))
    lost.kill()
    assert run.wait() == 0, run.stderr.read()
    assert [node["name"] for node in cluster.nodes()] == ["b"]
    numpy.testing.assert_allclose(numpy.load(cluster.home / "vectors.npy"), expected, atol=1e-5)


def test_a_gang_trains_on_from_its_checkpoint_after_a_rank_is_killed(cluster):
    cluster.env["GLOO_SOCKET_IFNAME"] = "lo"
    cluster.add_agent("a")
    cluster.add_agent("b")
    command = sys.executable, ROOT / "examples/data_parallel.py"
    undisturbed = cluster.run(*command, "first.pt").splitlines()
    assert float(undisturbed[-1].split()[-1]) < float(undisturbed[0].split()[-1]) / 5

    run = cluster.background(*command, "second.pt")
    assert run.stdout.readline() == f"{undisturbed[0]}\n", run.stderr.read()
    members = cluster.json("actor", "get", "trainer")["actor"]["members"]
    assert {member["nodeName"] for member in members} == {"a", "b"}
    os.kill(members[1]["pid"], 9)
    later = run.stdout.read().splitlines()
    assert run.wait() == 0 and "trying again after" in run.stderr.read()
    # No epoch is run twice, and each gives exactly the loss of the undisturbed run.
    assert later == [line for line in undisturbed[1:] if line in later] and later[-1] == undisturbed[-1]
