"""Partitions between network namespaces, where packets vanish and no connection is closed."""

import os
import sys
from pathlib import Path

from harness import BILLET, enter, holder, is_running, namespace, until


def test_a_short_partition_costs_a_pause_and_a_long_one_only_the_node(cluster):
    head = namespace(cluster, "unshare", "--map-root-user", "--net")
    far = namespace(cluster, *enter(head), "unshare", "--net")
    cluster.run(*enter(head), "ip", "link", "add", "near", "type", "veth", "peer", "far", "netns", str(far))
    for pid, link, address in [(head, "near", "10.0.0.1/24"), (far, "far", "10.0.0.2/24")]:
        cluster.run(*enter(pid), "sh", "-c", f"ip address add {address} dev {link} && ip link set {link} up")
    cluster.env |= {"BILLET_ADDRESS": "10.0.0.1:7380", "BILLET_ALLOW_PLAINTEXT": "1", "RUST_LOG": "error"}
    server = cluster.background(
        *enter(head), BILLET, "serve", "--listen=10.0.0.1:7380", "--node-timeout=6s", "--data-dir=head"
    )
    assert "To add a machine" in server.stdout.readline()
    cluster.spawn(*enter(far), BILLET, "agent", "--name=far", "--resources=CPU=1")

    def connect(is_connected):
        # The link stays up, so the far side is told nothing.
        cluster.run(*enter(head), "ip", "route", "add" if not is_connected else "delete", "blackhole", "10.0.0.2/32")

    def nodes():
        return cluster.run(*enter(head), BILLET, "node", "list")

    def start_task(name):
        script = (
            f"import billet, harness, pathlib; billet.connect().submit(harness.hold, pathlib.Path({name!r})).result()"
        )
        return cluster.spawn(*enter(head), sys.executable, "-c", script, env={"PYTHONPATH": str(Path(__file__).parent)})

    task = start_task("first")
    holder(cluster.home / "first")
    before = nodes()
    connect(False)
    os.unlink(cluster.home / "first")
    until(lambda: "ESTAB 0 0 " not in " ".join(cluster.run(*enter(far), "ss", "-tn").split()))
    connect(True)
    assert task.wait() == 0 and nodes().split()[-1] == before.split()[-1] and not (cluster.home / "first").exists()

    task = start_task("second")
    worker = holder(cluster.home / "second")
    connect(False)
    until(lambda: "far" not in nodes())
    assert is_running(worker)
    connect(True)
    until(lambda: holder(cluster.home / "second") != worker)
    assert not is_running(worker) and nodes().split()[-1] != before.split()[-1]
    os.unlink(cluster.home / "second")
    assert task.wait() == 0
