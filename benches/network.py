"""A Billet cluster whose agents share no memory: each is in a network namespace of its own, on one bridge."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BILLET = str(Path(sys.executable).with_name("billet"))
ADDRESS = "10.0.0.1:7380"


def shell(script: str, *prefix: str) -> None:
    subprocess.run([*prefix, "sh", "-ec", script], check=True)


class Network:
    """`rate` limits what each agent sends, as `tc` writes it. The agent with the number N offers the resource `nodeN`."""

    def __init__(self, agents: int, rate: str | None) -> None:
        self._home = tempfile.TemporaryDirectory()
        os.environ.update(HOME=self._home.name, BILLET_ADDRESS=ADDRESS, BILLET_ALLOW_PLAINTEXT="1", RUST_LOG="warn")
        shell("ip link add lan type bridge; ip address add 10.0.0.1/24 dev lan; ip link set lan up")
        self.server = subprocess.Popen([BILLET, "serve", "--listen", ADDRESS])
        while subprocess.run([BILLET, "status"], capture_output=True, check=False).returncode:
            time.sleep(0.05)
        self._agents = [self._add_agent(number, rate) for number in range(agents)]

    def _add_agent(self, number: int, rate: str | None) -> "subprocess.Popen[bytes]":
        command = [BILLET, "agent", f"--name={number}", f"--resources=CPU=1,node{number}=1"]
        agent = subprocess.Popen(["unshare", "--net", *command])
        while os.readlink(f"/proc/{agent.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
            time.sleep(0.01)
        shell(
            f"ip link add to{agent.pid} type veth peer eth netns {agent.pid}; ip link set to{agent.pid} master lan up"
        )
        script = f"ip link set lo up; ip address add 10.0.0.{number + 2}/24 dev eth; ip link set eth up"
        if rate:
            script += f"; tc qdisc add dev eth root tbf rate {rate} burst 256kb latency 50ms"
        shell(script, "nsenter", f"--target={agent.pid}", "--net")
        return agent

    def stop(self) -> None:
        for process in [*self._agents, self.server]:
            process.terminate()
            process.wait()
        shell("ip link delete lan")
        self._home.cleanup()
