"""Runs mixed work under random kills and freezes for the given minutes, checks every result, and prints what is held.

One server and three agents are never killed, since a leak can only show in a process that lives on. So there are three
clusters: in the first the agents and clients are killed, and in the others the server, on redb and on etcd.
"""

import itertools
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import billet
import numpy as np
from harness import BILLET, Cluster, new_address

done, counts = threading.Event(), Counter()


def square(number):
    if number == 13 and os.environ["BILLET_ATTEMPT"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    return number * number


def pause(number):
    time.sleep(0.2)
    return number


class Tally:
    total = 0

    def add(self):
        self.total += 1
        return self.total

    def count(self, end):
        yield from range(end)

    def negate(self, number):
        return -number


def run_tasks(executor, turn, dice):
    assert list(executor.map(square, range(2000))) == [number * number for number in range(2000)]
    assert [executor.submit(lambda n=n: n).result() for n in range(turn, turn + 5)] == list(range(turn, turn + 5))
    blob = dice.randbytes(dice.choice([10, 100_000, 3_000_000]))
    assert executor.submit(bytes, blob).result() == blob
    executor.submit(time.sleep, 600).cancel()
    counts["tasks"] += 2007


def run_groups(executor, dice):
    for _ in range(10):
        executor.placement_group([{"CPU": 0.1}] * 2, name=f"group-{dice.random()}").remove()
    with executor.placement_group([{"CPU": 0.5}] * 2, strategy="SPREAD") as group:
        ranks = executor.options(group=group, resources={"CPU": 0.5}).gang(2).submit(lambda: os.environ["RANK"])
        if "could not start again" in str(ranks.exception()):
            counts["gangs whose node died just as their results were collected"] += 1
        else:
            assert ranks.result() == ["0", "1"]
    counts["groups"] += 11


def run_actors(executor, tally, turn):
    """The tally's node is never killed, so each of its calls must run exactly once."""
    lone = [tally.add().result() for _ in range(100)]
    calls = [tally.add() for _ in range(100)]
    assert lone + [call.result() for call in calls] == list(range(turn * 200 + 1, turn * 200 + 201))
    assert list(tally.count.stream(100)) == list(range(100))
    with executor.options(resources={"CPU": 0.1}, restarts=100).pool(2).actor(Tally) as pool:
        assert list(pool.negate.map(range(200))) == [-number for number in range(200)]
    counts["calls"] += 401


def run_values(executor, turn):
    shared, spread = executor.put(np.full(1_100_000, turn)), executor.options(hint="spread")
    parts = [spread.submit(np.add, shared, number) for number in range(4)]
    assert (spread.submit(sum, parts).result() == 4 * turn + 6).all()
    counts["values"] += 6


def run_preemption(executor):
    lasting = executor.options(selector="lasting")
    victims = lasting.options(preemptible=True, grace=0.1).map(pause, range(4))
    done.wait(0.1)
    assert lasting.options(priority=1, resources={"CPU": 2}).submit(abs, -1).result() == 1
    assert list(victims) == list(range(4))


def run_upload(cluster, turn):
    cluster.write("folder/turn", f"{turn}")
    assert cluster.run(BILLET, "run", "--retries=100", "--upload", "folder", "--", "cat", "turn") == f"{turn}"
    cluster.processes[:] = [process for process in cluster.processes if process.returncode is None]


def work(cluster, connection, starting):
    dice, executor = random.Random(0), connection.options(retries=100)
    tally = executor.options(selector="lasting").actor(Tally)
    for turn in itertools.takewhile(lambda _: not done.wait(1), itertools.count()):
        run_tasks(executor, turn, dice)
        run_groups(executor, dice)
        run_actors(executor, tally, turn)
        run_values(executor, turn)
        run_preemption(executor)
        if turn % 5 == 0:
            # A new client does not wait for a server that is away.
            with starting:
                run_upload(cluster, turn)
    billet.close(tally)


def freeze(process, dice):
    process.send_signal(signal.SIGSTOP)
    done.wait(dice.uniform(0.1, 3))
    process.send_signal(signal.SIGCONT)


def disturb(first, others, lasting_agents, starting):
    dice, victim = random.Random(1), first.add_agent("victim")
    while not done.wait(dice.uniform(1, 4)):
        kind, is_freeze = dice.choice(["server", "agent", "client"]), dice.random() < 0.4
        if kind == "server":
            cluster, options = dice.choice(others)
            with starting:
                freeze(cluster.server, dice) if is_freeze else cluster.start_server(*options)
        elif kind == "agent" and is_freeze:
            freeze(dice.choice([victim, *lasting_agents]), dice)
        elif kind == "agent":
            victim.send_signal(dice.choice([signal.SIGKILL, signal.SIGTERM]))
            victim.wait()
            with starting:
                victim = first.add_agent("victim")
        else:
            with starting:
                client = first.spawn(BILLET, "run", "--array", "1-1000", "--", "sleep", "0.05")
            done.wait(0.5)
            if is_freeze:
                freeze(client, dice)
            client.kill()
            client.wait()
        counts[f"{'freezes' if is_freeze else 'kills'} of {kind}s"] += 1


def holdings(pid):
    anonymous = next(line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if "RssAnon" in line)
    return f"{int(anonymous.split()[1]) / 1024:5.1f} MiB {len(os.listdir(f'/proc/{pid}/fd')):3} fds"


def measure_all(home):
    """The processes that have their home in this folder, and the size of its files, apart from etcd's."""
    processes = size = 0
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            processes += f"HOME={home}".encode() in path.read_bytes()
    for folder, _, names in os.walk(home):
        with suppress(OSError):
            size += sum(Path(folder, name).stat().st_size for name in names if "etcd" not in folder)
    return f"{processes} processes, {size / 2**20:.1f} MiB on disk"


def move_to_etcd(cluster):
    """Returns the options of its server."""
    url, peer = f"http://{new_address()}", f"http://{new_address()}"
    urls = [f"--listen-client-urls={url}", f"--advertise-client-urls={url}", f"--listen-peer-urls={peer}"]
    with open(cluster.home / "etcd.log", "w") as log:
        cluster.spawn("etcd", "--data-dir=etcd", *urls, stderr=log)
    options = ["--etcd", url, "--token-file", cluster.token_file]
    cluster.start_server(*options)
    return options


def main(minutes, home):
    # Each eviction would be a warning.
    logging.getLogger("billet").setLevel(logging.ERROR)
    with ExitStack() as stack:
        clusters = [stack.enter_context(Cluster(Path(tempfile.mkdtemp(dir=home)))) for _ in range(3)]
        first, on_redb, on_etcd = clusters
        for cluster in clusters:
            cluster.env["RUST_LOG"] = "error"
        first.start_server("--owner-timeout", "10s")
        others = [(on_redb, []), (on_etcd, move_to_etcd(on_etcd))]
        options = ["--label", "lasting=yes", "--max-environment-disk", "100kB"]
        agents = [cluster.add_agent("lasting", *options, resources="CPU=2") for cluster in clusters]
        watched = {"server": first.server.pid, "client": "self"} | {
            f"agent {at}": it.pid for at, it in enumerate(agents)
        }
        with ExitStack() as working:
            connections = [working.enter_context(cluster.connect()) for cluster in clusters]
            threads, starting = working.enter_context(ThreadPoolExecutor(4)), threading.Lock()
            parts = [threads.submit(work, *pair, starting) for pair in zip(clusters, connections, strict=True)]
            parts.append(threads.submit(disturb, first, others, agents, starting))
            for minute in range(1, minutes + 1):
                time.sleep(60)
                held = " | ".join(f"{name} {holdings(pid)}" for name, pid in watched.items())
                print(f"{minute:2} min | {held} | {measure_all(home)} | {counts['tasks']} tasks", flush=True)
                if any(part.done() for part in parts):
                    break
            done.set()
            for part in parts:
                part.result(timeout=120)
        for cluster in clusters:
            cluster.until_idle()
    print(f"Every result was right: {dict(counts)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(int(sys.argv[1]), directory)
