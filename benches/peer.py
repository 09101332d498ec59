"""One system's side of the benchmark, in Python.

`peer.py SYSTEM` starts the system on 2 CPUs and prints its address. It then answers each line, which names a measure
and a count, with one number. Every result is checked.
"""

import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import redirect_stderr, suppress
from functools import cache
from io import StringIO
from pathlib import Path
from typing import Any, cast

import peer_actors
import peer_sklearn
import peer_values
import psutil
from measuring import CPUS, check, timed
from network import Network
from peer_actors import BilletActors, RayActors
from peer_values import BilletValues, RayValues

PR_SET_THP_DISABLE = 41

os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="disabled")


def echo(payload: object) -> object:
    return payload


def sleep(seconds: float) -> float:
    time.sleep(seconds)
    return seconds


def run_true(_: object) -> int:
    return subprocess.call(["/bin/true"])


@cache
def load_model() -> None:
    time.sleep(2)


def infer(item: object) -> object:
    load_model()
    time.sleep(0.05)
    return item


def constant(value: int) -> Callable[[int], int]:
    return lambda _: value


class System:
    address = "-"

    def __init__(self, executor: Executor) -> None:
        self.executor = executor

    def submit_each(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        return [future.result() for future in [self.executor.submit(function, item) for item in items]]

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        return list(self.executor.map(function, items))

    def call_each(self, functions: Iterable[Callable[[int], int]]) -> list[Any]:
        return [future.result() for future in [self.executor.submit(function, 0) for function in functions]]

    def warm_up(self) -> None:
        check(self.submit_each(sleep, [0.05] * 4 * CPUS), [0.05] * 4 * CPUS)

    def groups(self, count: int, at_once: int) -> None:
        raise NotImplementedError

    def resident_bytes(self) -> int:
        raise NotImplementedError

    def actors(self) -> BilletActors:
        return BilletActors(self.executor)

    def values(self) -> BilletValues:
        return BilletValues(self.executor)

    def joblib_backend(self) -> str:
        if isinstance(self.executor, ProcessPoolExecutor):
            return "loky"
        import billet

        billet.joblib.register(cast(billet.Executor, self.executor))
        return "billet"

    def cpu_seconds(self) -> float:
        """Of all processes in this network namespace, which has only the benchmark and the system that it measures."""
        own, total = os.readlink("/proc/self/ns/net"), 0
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.readlink(process / "ns/net") == own:
                    total += sum(int(it.read_text().split()[0]) for it in process.glob("task/*/schedstat"))
        return total / 1e9

    def start_one(self, payload: bytes) -> Any:
        return self.executor.submit(echo, payload)

    def results(self, started: list[Any]) -> list[Any]:
        return [future.result() for future in started]

    def stop(self) -> None:
        self.executor.shutdown()


class BilletOnNodes(System):
    def __init__(self, agents: int, rate: str | None) -> None:
        import billet

        self.network = Network(agents, rate)
        super().__init__(billet.connect())

    def resident_bytes(self) -> int:
        """The most that the server has had."""
        status = Path(f"/proc/{self.network.server.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10

    def stop(self) -> None:
        super().stop()
        self.network.stop()


class Dask(System):
    def __init__(self) -> None:
        from distributed import Client

        self.client = Client(n_workers=CPUS, threads_per_worker=1, dashboard_address=None, silence_logs=50)

    def submit_each(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        return list(self.client.gather([self.client.submit(function, item, pure=False) for item in items]))

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        return list(self.client.gather(self.client.map(function, items, pure=False)))

    def stop(self) -> None:
        self.client.shutdown()


class Ray(System):
    def __init__(self, has_two_nodes: bool = False) -> None:
        import ray
        from ray.cluster_utils import Cluster

        self.ray = ray
        # Ray's workers could not import these modules.
        ray.cloudpickle.register_pickle_by_value(peer_actors)
        ray.cloudpickle.register_pickle_by_value(peer_values)
        self.cluster = Cluster()
        for node in range(2 if has_two_nodes else 0):
            self.cluster.add_node(num_cpus=1, resources={f"node{node}": 1}, include_dashboard=False)
        alone = {"address": "local", "num_cpus": CPUS, "include_dashboard": False}
        where = {"address": self.cluster.address} if has_two_nodes else alone
        context = ray.init(**where, log_to_driver=False, logging_level="ERROR")
        self.address = context.address_info["gcs_address"]
        self.remote: dict[object, Any] = {function: ray.remote(function) for function in (echo, sleep, run_true)}

    def submit_each(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        return list(self.ray.get([self.remote[function].remote(item) for item in items]))

    map = submit_each

    def call_each(self, functions: Iterable[Callable[[int], int]]) -> list[Any]:
        return list(self.ray.get([self.ray.remote(function).remote(0) for function in functions]))

    def groups(self, count: int, at_once: int) -> None:
        for _ in range(count // at_once):
            batch = [self.ray.util.placement_group([{"CPU": 0.01}]) for _ in range(at_once)]
            check([group.wait(60) for group in batch], [True] * at_once)
            for group in batch:
                self.ray.util.remove_placement_group(group)

    def resident_bytes(self) -> int:
        children = psutil.Process().children(recursive=True)
        return sum(child.memory_info().rss for child in children if not " ".join(child.cmdline()).startswith("ray::"))

    def actors(self) -> BilletActors:
        return RayActors(self.ray)

    def values(self) -> BilletValues:
        return RayValues(self.ray)

    def joblib_backend(self) -> str:
        from ray.util.joblib import register_ray

        register_ray()
        return "ray"

    def start_one(self, payload: bytes) -> Any:
        return self.remote[echo].remote(payload)

    def results(self, started: list[Any]) -> list[Any]:
        return list(self.ray.get(started))

    def stop(self) -> None:
        self.ray.shutdown()
        self.cluster.shutdown()


class HyperQueue(System):
    """Runs only commands. Its wheel has no command of its own, so its server and worker are threads of this process."""

    def __init__(self) -> None:
        from hyperqueue.cluster import LocalCluster, WorkerConfig

        self.cluster = LocalCluster(worker_config=WorkerConfig(cores=CPUS))
        self.client = self.cluster.client()

    def submit_each(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        from hyperqueue import Job

        job = Job()
        tasks = [job.program(["/bin/true"], stdout=None, stderr=None) for _ in items]
        # It raises if any has failed.
        with redirect_stderr(StringIO()):
            self.client.wait_for_jobs([self.client.submit(job)])
        return [0] * len(tasks)

    def warm_up(self) -> None:
        pass

    def resident_bytes(self) -> int:
        return int(psutil.Process().memory_info().rss)

    def stop(self) -> None:
        self.cluster.stop()


def start(name: str) -> System:
    if name in ("billet", "billet-local"):
        import billet

        return System(billet.local({"CPU": CPUS}) if name == "billet-local" else billet.connect())
    if name == "pool":
        return System(ProcessPoolExecutor(CPUS))
    systems: dict[str, Callable[[], System]] = {
        "billet-two-nodes": lambda: BilletOnNodes(2, None),
        "billet-slow-links": lambda: BilletOnNodes(9, "500mbit"),
        "dask": Dask,
        "ray": Ray,
        "ray-two-nodes": lambda: Ray(True),
        "hyperqueue": HyperQueue,
    }
    return systems[name]()


def model_calls(resource: str, count: int) -> float:
    """A new program calls a model, one task at a time."""
    import billet

    with billet.connect() as cluster:
        executor, items = cluster.options(resources={resource: 1}), range(count)
        return timed(lambda: check([executor.submit(infer, item).result() for item in items], list(items)))


def shared_gpus(count: int) -> float:
    """Three programs each map a model over their items."""
    import billet

    with billet.connect() as one, billet.connect() as two, billet.connect() as three:
        started = time.perf_counter()
        maps = [it.options(resources={"GPU": 1}).map(infer, range(count)) for it in (one, two, three)]
        check([list(results) for results in maps], [list(range(count))] * 3)
        return time.perf_counter() - started


def steady_cpu(system: System, payloads: list[bytes]) -> float:
    """The microseconds of CPU for each task, when one is submitted each millisecond."""
    before, start = system.cpu_seconds(), time.perf_counter()
    started = []
    for index, payload in enumerate(payloads):
        time.sleep(max(0, start + index / 1000 - time.perf_counter()))
        started.append(system.start_one(payload))
    check(system.results(started), payloads)
    return (system.cpu_seconds() - before) * 1e6 / len(payloads)


def measure(system: System, name: str, count: int) -> float:
    if name.startswith("value-"):
        return peer_values.measure(system.values(), name.removeprefix("value-"), count)
    if name.startswith("search-"):
        return peer_sklearn.measure(system.joblib_backend(), name.removeprefix("search-"))
    payloads = [index.to_bytes(32, "little") for index in range(count)]
    if name.startswith("actor-"):
        return peer_actors.measure(system.actors(), name.removeprefix("actor-"), payloads)
    match name:
        case "submit":
            return count / timed(lambda: check(system.submit_each(echo, payloads), payloads))
        case "map":
            return count / timed(lambda: check(system.map(echo, payloads), payloads))
        case "single":
            return (
                1e6 / count * timed(lambda: check([system.submit_each(echo, [one])[0] for one in payloads], payloads))
            )
        case "steady":
            return steady_cpu(system, payloads)
        case "sleep":
            naps = [0.001] * count
            return sum(naps) / CPUS / timed(lambda: check(system.submit_each(sleep, naps), naps))
        case "straggler":
            naps = [0.002] * count + [1.0] + [0.002] * count
            return timed(lambda: check(system.submit_each(sleep, naps), naps)) / (sum(naps) / CPUS)
        case "functions":
            return count / timed(lambda: check(system.call_each(map(constant, range(count))), list(range(count))))
        case "model-CPU" | "model-GPU":
            return model_calls(name.removeprefix("model-"), count)
        case "shared-gpus":
            return shared_gpus(count)
        case "commands":
            return count / timed(lambda: check(system.submit_each(run_true, payloads), [0] * count))
        case "memory":
            return system.resident_bytes() / (1 << 20)
        case "groups-100" | "groups-1":
            return count / timed(lambda: system.groups(count, int(name.removeprefix("groups-"))))
    raise ValueError(f"there is no measure {name}")


def main() -> None:
    # The benchmark's allocator turns huge pages off, and every system that is started from here would inherit that.
    ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0)
    # HyperQueue prints on standard output too.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    # The time from start to first result leaves out the import, which favours the peers.
    name = sys.argv[1]
    __import__(
        {"billet": "billet._connect", "dask": "distributed", "pool": "os"}.get(family := name.split("-")[0], family)
    )
    started = time.perf_counter()
    system = start(name)
    system.submit_each(echo, [1])
    first_result = (time.perf_counter() - started) * 1e3
    system.warm_up()
    print(system.address, file=answers)
    for line in sys.stdin:
        name, count = line.split()
        print(first_result if name == "start" else measure(system, name, int(count)), file=answers)
    system.stop()


if __name__ == "__main__":
    main()
