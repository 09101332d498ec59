"""A trainer with two workers. Alone, it gets a group of its own. Under a tuner, the same line finds the trial's group."""

import billet


def work(rate: float, shard: range) -> float:
    """Fits y = 3x on a shard by gradient descent."""
    weight = 0.0
    for x in shard:
        weight -= rate * (weight - 3) * x / len(shard)
    return weight


def train(rate: float) -> float:
    """Returns the loss."""
    with billet.connect() as cluster, cluster.placement_group([{"CPU": 1}] * 2, strategy="SPREAD") as group:
        print(f"rate {rate}: {group.outcome} {group.id}")
        weights = list(cluster.options(group=group).map(work, [rate] * 2, [range(0, 100, 2), range(1, 100, 2)]))
    return (sum(weights) / len(weights) - 3) ** 2


if __name__ == "__main__":
    print(f"loss {train(0.01):.3g}")
