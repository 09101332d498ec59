"""A tuner that reserves one group for each trial, and runs the unchanged trainer in it."""

from concurrent.futures import ThreadPoolExecutor

import billet
from trainer import train

RATES = [0.1, 0.01, 0.001]


def trial(cluster: billet.Executor, rate: float) -> float:
    with cluster.placement_group([{"CPU": 1}] * 2) as group:
        # The trainer only coordinates, so it leaves the group's CPUs to its workers.
        coordinator = cluster.options(group=group, inherit_placement_group=True, resources={"CPU": 0})
        return coordinator.submit(train, rate).result()


if __name__ == "__main__":
    # In this order, Ctrl-C cancels the tasks before it waits for the threads.
    with ThreadPoolExecutor(len(RATES)) as threads, billet.connect() as cluster:
        losses = dict(zip(RATES, threads.map(lambda rate: trial(cluster, rate), RATES), strict=True))
    print(f"best rate {min(losses, key=losses.__getitem__)}")
