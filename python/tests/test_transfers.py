"""Values between machines, which are network namespaces on one bridge."""

import json
import re
import socket
import sys
import textwrap
from pathlib import Path

import pytest
from harness import BILLET, enter, namespace, until, values_held_by

MIB = 1 << 20
PRELUDE = """
import billet, numpy, os, sys, zlib
MIB = 1 << 20
cluster = billet.connect()

def on(node, **options):
    return cluster.options(selector=f"name={node}", **options)

def make(size):
    with open("runs", "a") as runs:
        runs.write("x")
    return numpy.random.default_rng(0).bytes(size)

def made_on(executor, size):
    gate = billet.Future()
    future = executor.submit(make, gate)
    cluster.submit(len, [future, billet.Future()]).cancel()
    gate.set_result(size)
    future.exception()
    return future

def check(future, size, nodes):
    sums = [on(node).submit(zlib.crc32, future) for node in nodes]
    assert {it.result() for it in sums} == {zlib.crc32(numpy.random.default_rng(0).bytes(size))}

def pause():
    print(flush=True)
    sys.stdin.readline()
"""


class Network:
    """The server is on the bridge itself, at 10.0.0.1."""

    def __init__(self, cluster, uses_tls=False):
        self.cluster, self.hosts, self.server = cluster, {}, None
        self.head = enter(namespace(cluster, "unshare", "--map-root-user", "--net"))
        self.shell(self.head, "ip link add lan type bridge; ip address add 10.0.0.1/24 dev lan; ip link set lan up")
        cluster.env |= {"BILLET_ADDRESS": "10.0.0.1:7380", "RUST_LOG": "error"}
        if uses_tls:
            cluster.run(BILLET, "credentials", "--host=10.0.0.1", "secrets")
        cluster.env |= {"BILLET_CREDENTIALS": "secrets/client"} if uses_tls else {"BILLET_ALLOW_PLAINTEXT": "1"}
        self.options = ["--credentials=secrets/server"] if uses_tls else []
        self.start_server()

    def shell(self, prefix, script):
        return self.cluster.run(*prefix, "sh", "-ec", script)

    def start_server(self):
        if self.server:
            self.server.kill()
            self.server.wait()
        serve = [BILLET, "serve", "--listen=10.0.0.1:7380", "--data-dir=head", *self.options]
        serve += ["--node-timeout=6s", "--owner-timeout=6s"]
        self.server = self.cluster.background(*self.head, *serve)
        assert "To add a machine" in self.server.stdout.readline()

    def add_host(self, name):
        pid = namespace(self.cluster, *self.head, "unshare", "--net")
        self.hosts[name] = enter(pid)
        self.shell(self.head, f"ip link add to-{name} type veth peer eth netns {pid}")
        self.shell(self.head, f"ip link set to-{name} master lan up")
        self.shell(enter(pid), f"ip address add 10.0.0.{len(self.hosts) + 1}/24 dev eth; ip link set eth up")
        return enter(pid)

    def add_agent(self, name, *options):
        agent = [BILLET, "agent", f"--name={name}", f"--label=name={name}", "--resources=CPU=1", *options]
        return self.cluster.spawn(*self.add_host(name), *agent)

    def start(self, script):
        """Runs a program on a machine of its own, until it first pauses."""
        path = self.cluster.write("program.py", PRELUDE + textwrap.dedent(script))
        program = self.cluster.background(*self.add_host("laptop"), sys.executable, path, stdin=-1)
        assert program.stdout.readline() == "\n", program.stderr.read()
        return program

    def finish(self, program):
        stdout, stderr = program.communicate("\n", timeout=120)
        assert program.returncode == 0, stderr
        return stdout

    def mebibytes(self, name):
        """What a machine has sent and received."""
        prefix, link = (self.head, "lan") if name == "head" else (self.hosts[name], "eth")
        counts = json.loads(self.cluster.run(*prefix, "ip", "-json", "-stats", "link", "show", link))[0]["stats64"]
        return counts["tx"]["bytes"] / MIB, counts["rx"]["bytes"] / MIB

    def slow_down(self, name, rate="40mbit"):
        self.shell(self.hosts[name], f"tc qdisc add dev eth root tbf rate {rate} burst 64kb latency 50ms")

    def runs(self):
        return len((self.cluster.home / "runs").read_text())


@pytest.mark.parametrize("uses_tls", [False, True])
def test_values_go_directly_and_once_to_each_node(cluster, uses_tls):
    network = Network(cluster, uses_tls)
    for name in "ab":
        network.add_agent(name)
    program = network.start("""
        made = made_on(on("a"), 20 * MIB)
        for future in [made, cluster.put(made.result())] * 2:
            check(future, 20 * MIB, "abab")
        pause()
    """)
    traffic = {name: tuple(round(it / 20) for it in network.mebibytes(name)) for name in ["head", "a", "b", "laptop"]}
    assert (traffic["head"], traffic["laptop"], traffic["a"][1], traffic["b"][1]) == ((0, 0), (1, 1), 1, 2)
    network.finish(program)


def test_the_server_relays_between_nodes_without_a_port_and_its_memory_stays_flat(cluster):
    network = Network(cluster)
    for name in "ab":
        network.add_agent(name, "--data-listen=127.0.0.1:0")
    program = network.start("""
        check(cluster.put(make(MIB)), MIB, "a")
        assert len(on("a").submit(make, MIB).result()) == MIB
        pause()
        check(made_on(on("a"), 200 * MIB), 200 * MIB, "b")
    """)

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{network.server.pid}/status").read_text())[1]) >> 10

    before = peak()
    network.finish(program)
    assert network.mebibytes("head")[0] > 200 and peak() - before < 32


def test_eight_nodes_get_a_value_once_each_and_mostly_from_each_other(cluster):
    network = Network(cluster)
    for name in "012345678":
        network.add_agent(name)
    program = network.start("""
        made = made_on(on("0"), 10 * MIB)
        check(cluster.put(make(1)), 1, "12345678")
        pause()
        check(made, 10 * MIB, "12345678")
    """)
    network.slow_down("0")
    network.finish(program)
    assert network.mebibytes("0")[0] < 35 and all(10 < network.mebibytes(name)[1] < 15 for name in "12345678")


@pytest.mark.parametrize("victim", ["server", "holder", "only holder", "owner"])
def test_a_transfer_outlasts_a_death(cluster, victim):
    network = Network(cluster)
    agents = {name: network.add_agent(name) for name in "abc"}
    program = network.start(f"""
        made = made_on(on("a", retries=0), 20 * MIB)
        if {victim == "holder"}:
            check(made, 20 * MIB, "c")
        pause()
        used = on("b").submit(zlib.crc32, made)
        print(used.exception() and used.exception().kind or check(made, 20 * MIB, "b") or "whole")
    """)
    before = {name: network.mebibytes(name)[0] for name in "ac"}
    for name in "ac":
        network.slow_down(name, "4mbit" if victim == "only holder" else "40mbit")
    program.stdin.write("\n")
    program.stdin.flush()
    source = until(lambda: next((name for name in "ac" if network.mebibytes(name)[0] > before[name] + 1), None))
    if victim == "owner":
        program.kill()
        until(lambda: not any(map(values_held_by, agents.values())))
        return
    network.start_server() if victim == "server" else agents[source].kill()
    assert network.finish(program) == ("ValueLost\n" if victim == "only holder" else "whole\n")
    assert network.runs() == 1 and network.mebibytes("b")[1] < 25


def test_a_connection_without_the_key_reads_nothing_and_supplies_nothing(cluster):
    host, port = cluster.address.split(":")[0], 20_999
    cluster.add_agent("a", f"--data-listen={host}:{port}")
    with cluster.connect() as executor:
        secret = executor.put(b"secret" * MIB)
        assert executor.submit(len, secret).result() == 6 * MIB
        # These are a request to read and one to supply, with and without a guess at the proof before them.
        for request in [b"\x1a\x09\x09" + bytes(8), b"\x22\x09\x09" + bytes(8)]:
            for proof in [b"", bytes(48), cluster.token_file.read_bytes()[:48]]:
                with socket.create_connection((host, port)) as stranger:
                    stranger.sendall((proof + len(request).to_bytes(4, "big") + request).ljust(48, b"\0"))
                    answer = b""
                    try:
                        while data := stranger.recv(1000):
                            answer += data
                    except ConnectionResetError:
                        pass
                    # All that it can get is a nonce and the port's own proof.
                    assert len(answer) <= 48
        assert executor.submit(bytes.count, secret, b"secret").result() == MIB
