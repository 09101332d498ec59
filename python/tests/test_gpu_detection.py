"""What an agent makes of NVML's answers, with a small library in the driver's place."""

import subprocess

import pytest
from harness import BILLET

# Two GPUs. With MIG set the second has two slices of three possible, and with BROKEN set the driver is not loaded.
NVML = """
#include <stdio.h>
#include <stdlib.h>
int nvmlInit_v2(void) { return getenv("BROKEN") ? 9 : 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) { *device = index + 1; return 0; }
int nvmlDeviceGetMigMode(long device, unsigned *now, unsigned *next) { *now = getenv("MIG") && device == 2; return 0; }
int nvmlDeviceGetMaxMigDeviceCount(long device, unsigned *count) { *count = 3; return 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(long device, unsigned index, long *slice) {
    *slice = 10 + index;
    return index == 1 ? 6 : 0;
}
int nvmlDeviceGetUUID(long device, char *text, unsigned size) {
    snprintf(text, size, "%s-%ld", device < 10 ? "GPU" : "MIG", device);
    return 0;
}
"""


@pytest.fixture
def driver(cluster):
    subprocess.check_call(
        ["cc", "-shared", "-fPIC", "-o", "libnvidia-ml.so.1", cluster.write("nvml.c", NVML)], cwd=cluster.home
    )
    del cluster.env["CUDA_VISIBLE_DEVICES"]
    return {"LD_LIBRARY_PATH": str(cluster.home)}


@pytest.mark.parametrize(
    ("env", "count", "seen"),
    [
        ({}, 2, "0,1 PCI_BUS_ID -"),
        ({"MIG": "1"}, 3, "GPU-1,MIG-10,MIG-12 - -"),
        ({"CUDA_VISIBLE_DEVICES": "1"}, 1, "1 - -"),
        ({"HIP_VISIBLE_DEVICES": "3,5"}, 2, "3,5 - -"),
    ],
)
def test_tasks_get_names_that_mean_the_same_gpus_to_them(cluster, driver, env, count, seen):
    cluster.add_agent("a", env=driver | env)
    show = "echo $CUDA_VISIBLE_DEVICES ${CUDA_DEVICE_ORDER--} ${HIP_VISIBLE_DEVICES--}"
    assert cluster.run(BILLET, "run", "--resources", f"GPU={count}", "--", "sh", "-c", show) == f"{seen}\n"


def test_an_error_of_the_driver_is_logged(cluster, driver):
    agent = cluster.background(BILLET, "agent", env=driver | {"BROKEN": "1"})
    assert "NVML does not work, so no GPU is offered" in agent.stderr.readline()
