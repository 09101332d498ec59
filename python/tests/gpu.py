"""Checks on a machine with an NVIDIA GPU and PyTorch: `python python/tests/gpu.py`."""

import functools
import os
import subprocess
import time

import billet


@functools.cache
def model():
    import torch

    return torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(16))).cuda()


def infer(_=None):
    import torch

    with torch.no_grad():
        assert model()(torch.ones(4096, device="cuda")).isfinite().all()
    return os.getpid(), model.cache_info().misses


def visible():
    import torch

    return torch.cuda.device_count(), os.environ["CUDA_VISIBLE_DEVICES"]


def hoard():
    import torch

    kept = torch.ones(4 << 30, dtype=torch.uint8, device="cuda")
    time.sleep(600)
    return len(kept)


class Model:
    def __init__(self):
        model()

    def infer(self):
        return infer()


def used_mebibytes():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split()))


def until(condition):
    started = time.monotonic()
    while not condition():
        assert time.monotonic() - started < 120, "gave up waiting"
        time.sleep(0.05)
    return time.monotonic() - started


def main():
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    idle = used_mebibytes()
    with billet.local() as cluster:
        gpus = cluster.resources()["GPU"]
        whole, half = cluster.options(resources={"GPU": gpus}), cluster.options(resources={"GPU": 0.5})
        print(f"NVML finds {gpus} GPU(s)")
        assert cluster.submit(visible).result() == (0, "")
        assert whole.submit(visible).result() == (gpus, ",".join(map(str, range(int(gpus)))))

        started = time.monotonic()
        first, loaded = whole.submit(infer).result(), time.monotonic()
        assert {whole.submit(infer).result() for _ in range(200)} == {first} and first[1] == 1
        print(f"one load of {loaded - started:.1f} s, and then {(time.monotonic() - loaded) * 5:.2f} ms a call")

        halves = set(half.map(infer, range(2000)))
        assert all(loads == 1 for _, loads in halves) and not os.path.exists(f"/proc/{first[0]}")
        assert len(halves) == 2 * gpus
        print(f"{len(halves)} workers of half a GPU each loaded once, after the whole one's had gone")

        future = whole.submit(hoard)
        until(lambda: used_mebibytes() > idle + 4096 and not any(os.path.exists(f"/proc/{pid}") for pid, _ in halves))
        held = used_mebibytes()
        future.cancel()
        print(f"{held - idle} MiB were free {until(lambda: used_mebibytes() <= idle + 16):.2f} s after a cancel")

        warm = whole.submit(infer).result()[0]
        with whole.actor(Model) as actor:
            assert len({actor.infer().result() for _ in range(200)}) == 1 and not os.path.exists(f"/proc/{warm}")
            assert billet.info(actor).members[0].gpus == [str(device) for device in range(int(gpus))]
        until(lambda: used_mebibytes() <= idle + 16)
        print("an actor took the GPU from a warm worker, loaded once, and freed it when it was closed")


if __name__ == "__main__":
    main()
