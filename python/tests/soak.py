"""Runs mixed work under random kills for the given minutes, checks every result, and prints what each process holds.

One server and one agent are never killed, since a leak can only show in a process that lives on. So there are two
clusters: in the first the agents, workers and clients are killed, and in the second the server.
"""

import itertools
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import BILLET, Cluster

done, counts = threading.Event(), Counter()


def square(number):
    if number == 13 and os.environ["BILLET_ATTEMPT"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    return number * number


def work(lasting):
    dice = random.Random(0)
    for turn in itertools.takewhile(lambda _: not done.wait(0.3), itertools.count()):
        patient = lasting.options(retries=100)
        assert list(patient.map(square, range(2000))) == [number * number for number in range(2000)]
        assert [patient.submit(lambda n=n: n).result() for n in range(turn, turn + 5)] == list(range(turn, turn + 5))
        blob = dice.randbytes(dice.choice([10, 100_000, 3_000_000]))
        assert patient.submit(bytes, blob).result() == blob
        patient.submit(time.sleep, 600).cancel()
        for _ in range(10):
            lasting.placement_group([{"CPU": 0.1}] * 2, name=f"group-{dice.random()}").remove()
        with lasting.placement_group([{"CPU": 0.5}] * 2, strategy="SPREAD") as group:
            gang = patient.options(group=group, resources={"CPU": 0.5}).gang(2)
            ranks = gang.submit(lambda: os.environ["RANK"])
            if "could not start again" in str(ranks.exception()):
                counts["gangs whose node died just as their results were collected"] += 1
            else:
                assert ranks.result() == ["0", "1"]
        counts["tasks"] += 2009
        counts["groups"] += 11


def kill(first, second):
    dice, victim = random.Random(1), first.add_agent("victim")
    while not done.wait(dice.uniform(1, 5)):
        kind = dice.choice(["server", "agent", "client"])
        if kind == "server":
            second.start_server()
        elif kind == "agent":
            victim.send_signal(dice.choice([signal.SIGKILL, signal.SIGTERM]))
            victim.wait()
            victim = first.add_agent("victim")
        else:
            client = first.spawn(BILLET, "run", "--array", "1-1000", "--", "sleep", "0.05")
            done.wait(0.5)
            client.kill()
        counts[f"kills of {kind}s"] += 1


def holdings(pid):
    anonymous = next(line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if "RssAnon" in line)
    return f"{int(anonymous.split()[1]) / 1024:5.1f} MiB {len(os.listdir(f'/proc/{pid}/fd')):3} fds"


def main(minutes, home):
    homes = [Path(tempfile.mkdtemp(dir=home)) for _ in range(2)]
    with Cluster(homes[0]) as first, Cluster(homes[1]) as second, ThreadPoolExecutor(3) as threads:
        for cluster in (first, second):
            cluster.env["RUST_LOG"] = "error"
        first.start_server("--owner-timeout", "5s")
        agents = [cluster.add_agent("lasting", resources="CPU=2") for cluster in (first, second)]
        watched = {"server": first.server.pid, "agent": agents[0].pid, "other agent": agents[1].pid, "client": "self"}
        with first.connect() as one, second.connect() as other:
            parts = [threads.submit(work, one), threads.submit(work, other)]
            parts.append(threads.submit(kill, first, second))
            for minute in range(1, minutes + 1):
                time.sleep(60)
                stores = [(each / ".local/state/billet/server/store.redb").stat().st_size / 2**20 for each in homes]
                held = " | ".join(f"{name} {holdings(pid)}" for name, pid in watched.items())
                print(
                    f"{minute:2} min | {held} | stores {stores[0]:.1f} and {stores[1]:.1f} MiB | {counts['tasks']} tasks",
                    flush=True,
                )
                if any(part.done() for part in parts):
                    break
            done.set()
            for part in parts:
                part.result(timeout=120)
        first.until_idle()
        second.until_idle()
    print(f"Every result was right: {dict(counts)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(int(sys.argv[1]), directory)
