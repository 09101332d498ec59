"""Reinforcement learning in the shape of verl's, with NumPy alone.

A gang of rollout workers samples episodes, and a gang of trainers learns from them. The two take turns, so they share
the bundles of one named group. The task is a bandit with context: name the position of the largest of four numbers.

    python examples/reinforcement.py
"""

import os

import billet
import numpy
from numpy.typing import NDArray

Array = NDArray[numpy.float64]
Episodes = tuple[Array, NDArray[numpy.int64], Array]
RANKS, ACTIONS, EPISODES, STEPS = 2, 4, 256, 60


def probabilities(weights: Array, states: Array) -> Array:
    scores = numpy.exp(states @ weights - (states @ weights).max(axis=1, keepdims=True))
    return numpy.asarray(scores / scores.sum(axis=1, keepdims=True))


class Rollout:
    def __init__(self) -> None:
        self.random = numpy.random.default_rng(int(os.environ["RANK"]))
        self.weights = numpy.zeros((ACTIONS, ACTIONS))

    def set_weights(self, weights: Array) -> None:
        self.weights = weights

    def sample(self, count: int) -> Episodes:
        states = self.random.normal(size=(count, ACTIONS))
        actions = self.random.multinomial(1, probabilities(self.weights, states)).argmax(axis=1)
        return states, actions, (actions == states.argmax(axis=1)).astype(float)


class Trainer:
    def __init__(self, rate: float) -> None:
        self.rate = rate
        self.weights = numpy.zeros((ACTIONS, ACTIONS))

    def gradient(self, episodes: Episodes) -> Array:
        states, actions, rewards = episodes
        surprise = numpy.eye(ACTIONS)[actions] - probabilities(self.weights, states)
        return numpy.asarray(states.T @ (surprise * (rewards - rewards.mean())[:, None]) / len(states))

    def step(self, gradient: Array) -> Array:
        self.weights += self.rate * gradient
        return self.weights


def main() -> None:
    with billet.connect() as cluster, cluster.placement_group([{"CPU": 1}] * RANKS, name="policy") as group:
        half = cluster.options(group=group, resources={"CPU": 0.5}).gang(RANKS)
        with half.actor(Rollout) as rollouts, half.actor(Trainer, rate=10) as trainers:
            for step in range(1, STEPS + 1):
                episodes = rollouts.sample(EPISODES).result()
                gradients = trainers.gradient.each(episodes).result()
                weights = trainers.step(numpy.mean(gradients, axis=0)).result()[0]
                # There is no need to wait, since the next `sample` starts after this call.
                rollouts.set_weights(weights)
                if step % 20 == 0:
                    print(f"step {step}: reward {numpy.mean([rewards for *_, rewards in episodes]):.2f}")
            for name, gang in (("rollouts", rollouts), ("trainers", trainers)):
                print(name, "on", *(member.node for member in billet.info(gang).members))


if __name__ == "__main__":
    main()
