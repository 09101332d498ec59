"""A cluster of real processes, in a home directory of its own."""

import itertools
import json
import os
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import billet

ROOT = Path(__file__).parents[2]
BILLET = Path(sys.executable).with_name("billet")
_ports = itertools.count(21_000)


def new_address():
    """On a loopback address of this process's own, so that it stays free over a restart."""
    _, high, middle, low = os.getpid().to_bytes(4, "big")
    return f"127.{high + 1}.{middle}.{low}:{next(_ports)}"


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return value


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def hold(path):
    """A task that writes its process id, and then waits until the file is removed."""
    path.with_suffix(".new").write_text(str(os.getpid()))
    path.with_suffix(".new").rename(path)
    while path.exists():
        time.sleep(0.01)


def holder(path):
    until(path.exists)
    return int(path.read_text())


def is_mapped(address):
    """Whether the address lies in a value, and not in a copy."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(number, 16) for number in line.split()[0].split("-"))
        if start <= address < end:
            return "billet-value" in line


def values_held_by(process, least_bytes=4 << 20):
    count = 0
    for path in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            count += "billet-value" in os.readlink(path) and path.stat().st_size >= least_bytes
    return count


def namespace(cluster, *prefix):
    """Returns the id of a process that keeps a new network namespace alive."""
    process = cluster.background(*prefix, "sh", "-c", "ip link set lo up && echo && exec sleep 600")
    assert process.stdout.readline() == "\n", process.stderr.read()
    return process.pid


def enter(pid):
    return ["nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"]


class Cluster:
    def __init__(self, home):
        self.home, self.address, self.server, self.processes = home, new_address(), None, []
        self.token_file = home / ".local/state/billet/token"
        self.env = {
            "PATH": f"{BILLET.parent}:{os.environ['PATH']}",
            "HOME": str(home),
            "BILLET_ADDRESS": self.address,
            "CUDA_VISIBLE_DEVICES": "",
            "RUST_LOG": "warn",
        }

    def __enter__(self):
        self.start_server()
        return self

    def __exit__(self, *_):
        for process in reversed(self.processes):
            process.kill()
            process.communicate()

    def spawn(self, *args, env=(), **options):
        options = {"cwd": self.home, "stdin": subprocess.DEVNULL, "text": True, **options}
        self.processes.append(subprocess.Popen(args, env=self.env | dict(env), **options))
        return self.processes[-1]

    def background(self, *args, **options):
        return self.spawn(*args, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)

    def run(self, *args, **options):
        process = self.background(*args, **options)
        stdout, stderr = process.communicate(timeout=120)
        assert process.returncode == 0, stderr
        return stdout

    def write(self, name, text):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def json(self, *args):
        return json.loads(self.run(BILLET, "--json", *args))

    def is_alive(self):
        try:
            return billet.check_alive(self.address)
        except billet.Error:
            return False

    def start_server(self, *options):
        """Kills the one before."""
        if self.server:
            self.server.kill()
            self.server.wait()
        self.server = self.spawn(BILLET, "serve", "--listen", self.address, *options)
        until(self.is_alive)

    def add_agent(self, name, *args, resources="CPU=1", prefix=(), **options):
        agent = self.spawn(*prefix, BILLET, "agent", "--name", name, "--resources", resources, *args, **options)
        until(lambda: any(node["name"] == name and node.get("connected") for node in self.nodes()))
        return agent

    def nodes(self):
        return self.json("node", "list").get("nodes", [])

    def connect(self):
        return billet.connect(self.address, token_file=self.token_file)

    def until_idle(self):
        def is_idle():
            status = self.json("status")
            return (
                status["freeResources"] == status["totalResources"] and not {"jobs", "owners", "actors"} & status.keys()
            )

        until(is_idle)
