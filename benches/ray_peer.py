"""Ray's side of the benchmark. Prints its server's address, then answers each named measure with one number."""

import os
import subprocess
import sys
import time
from collections.abc import Callable

os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="disabled")

import ray
from ray.util.placement_group import placement_group, remove_placement_group


@ray.remote
def echo(payload: bytes) -> bytes:
    return payload


@ray.remote
def run_true() -> int:
    return subprocess.call(["/bin/true"])


def tasks(count: int) -> None:
    payloads = [index.to_bytes(32, "little") for index in range(count)]
    if ray.get([echo.remote(payload) for payload in payloads]) != payloads:
        raise RuntimeError("a task gave the wrong result")


def commands(count: int) -> None:
    if any(ray.get([run_true.remote() for _ in range(count)])):
        raise RuntimeError("a command failed")


def groups(count: int, at_once: int) -> None:
    for _ in range(count // at_once):
        batch = [placement_group([{"CPU": 0.01}]) for _ in range(at_once)]
        if not all(group.wait(60) for group in batch):
            raise RuntimeError("a group did not become ready")
        for group in batch:
            remove_placement_group(group)


MEASURES: dict[str, tuple[int, Callable[[int], None]]] = {
    "tasks": (4000, tasks),
    "commands": (2000, commands),
    "groups-100": (1000, lambda count: groups(count, 100)),
    "groups-1": (500, lambda count: groups(count, 1)),
}


def main() -> None:
    context = ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False, logging_level="ERROR")
    tasks(200)
    print(context.address_info["gcs_address"], flush=True)
    for line in sys.stdin:
        count, work = MEASURES[line.strip()]
        started = time.perf_counter()
        work(count)
        print(count / (time.perf_counter() - started), flush=True)
    ray.shutdown()


if __name__ == "__main__":
    main()
