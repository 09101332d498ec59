"""The measures of actors, for Billet and Ray."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from measuring import CPUS, check, timed

RANKS = 8


class Echo:
    def echo(self, payload: object) -> object:
        return payload

    def count(self, stop: int) -> Iterator[int]:
        # Ray cannot take `yield from` here.
        for number in range(stop):  # noqa: UP028
            yield number


class AsyncEcho:
    async def echo(self, payload: object) -> object:
        return payload


class BilletActors:
    """The few things that the measures of actors need. `RayActors` has the same."""

    def __init__(self, cluster: Any) -> None:
        self.cluster = cluster

    def make(self, cls: type) -> Any:
        return self.cluster.actor(cls)

    def make_ranks(self, count: int) -> Any:
        return self.cluster.options(resources={"CPU": CPUS / count}).gang(count).actor(Echo)

    def echo(self, calls: Iterable[tuple[Any, object]]) -> list[Any]:
        return [future.result() for future in [actor.echo(payload) for actor, payload in calls]]

    def echo_ranks(self, ranks: Any, payload: object) -> Any:
        return ranks.echo(payload).result()

    def count(self, actor: Any, stop: int) -> list[int]:
        return list(actor.count.stream(stop))

    def kill(self, actor: Any) -> None:
        import billet

        billet.kill(actor)


class RayActors(BilletActors):
    def __init__(self, ray: Any) -> None:
        self.ray = ray
        self.classes: dict[type, Any] = {cls: ray.remote(cls) for cls in (Echo, AsyncEcho)}

    def make(self, cls: type) -> Any:
        return self.classes[cls].remote()

    def make_ranks(self, count: int) -> Any:
        return [self.classes[Echo].options(num_cpus=CPUS / count).remote() for _ in range(count)]

    def echo(self, calls: Iterable[tuple[Any, object]]) -> list[Any]:
        return list(self.ray.get([actor.echo.remote(payload) for actor, payload in calls]))

    def echo_ranks(self, ranks: Any, payload: object) -> Any:
        return self.echo((rank, payload) for rank in ranks)

    def count(self, actor: Any, stop: int) -> list[int]:
        return list(self.ray.get(list(actor.count.remote(stop))))

    def kill(self, actor: Any) -> None:
        for each in actor if isinstance(actor, list) else [actor]:
            self.ray.kill(each)


def measure(actors: BilletActors, name: str, payloads: list[bytes]) -> float:
    count = len(payloads)
    if name in ("create", "create-many"):
        return count / create(actors, count) if name == "create-many" else 1e3 * create(actors, 1)
    if name == "ranks":
        ranks = actors.make_ranks(RANKS)
        actors.echo_ranks(ranks, b"")
        expected = [[payload] * RANKS for payload in payloads]
        seconds = timed(lambda: check([actors.echo_ranks(ranks, payload) for payload in payloads], expected))
        actors.kill(ranks)
        return 1e6 * seconds / count
    if name == "pool":
        with actors.cluster.pool(CPUS).actor(Echo) as pool:
            check(list(pool.echo.map(payloads[:20_000])), payloads[:20_000])
            return count / timed(lambda: check(list(pool.echo.map(payloads)), payloads))
    actor = actors.make(AsyncEcho if name == "async" else Echo)
    actors.echo([(actor, b"")])
    if name == "single":
        figure = 1e6 / count * timed(lambda: check([actors.echo([(actor, it)])[0] for it in payloads], payloads))
    elif name == "stream":
        figure = count / timed(lambda: check(actors.count(actor, count), list(range(count))))
    else:
        figure = count / timed(lambda: check(actors.echo((actor, it) for it in payloads), payloads))
    actors.kill(actor)
    return figure


def create(actors: BilletActors, count: int) -> float:
    """Returns the seconds from making the actors until each has replied."""
    # Each system gets time to clean up after the last round, and to start any spare workers.
    time.sleep(2)
    started = time.perf_counter()
    made = [actors.make(Echo) for _ in range(count)]
    check(actors.echo(zip(made, range(count), strict=True)), list(range(count)))
    seconds = time.perf_counter() - started
    for actor in made:
        actors.kill(actor)
    return seconds
