"""Runs a manifest's Pods as a kubelet would: each with its own address, arguments, volumes, user and read-only root."""

import shlex
import shutil
import socket
import subprocess
import tempfile
import urllib.request
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from commands import run, start, until
from grpc_health.v1 import health_pb2, health_pb2_grpc
from images import Image

Manifest = dict[str, Any]


@dataclass
class Pod:
    name: str
    address: str
    workload: Manifest

    @property
    def spec(self) -> Manifest:
        return dict(self.workload["spec"]["template"]["spec"])

    @property
    def container(self) -> Manifest:
        return dict(self.spec["containers"][0])

    def is_selected_by(self, service: Manifest) -> bool:
        return bool(
            service["spec"]["selector"].items() <= self.workload["spec"]["template"]["metadata"]["labels"].items()
        )


def passes(address: str, probe: Manifest) -> bool:
    try:
        if target := probe.get("grpc"):
            with grpc.insecure_channel(f"{address}:{target['port']}", [("grpc.enable_http_proxy", 0)]) as channel:
                request = health_pb2.HealthCheckRequest(service=target["service"])
                reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=probe.get("timeoutSeconds", 1))
                return bool(reply.status == reply.SERVING)
        if target := probe.get("httpGet"):
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            opener.open(f"http://{address}:{target['port']}{target['path']}", timeout=5).close()
        else:
            socket.create_connection((address, probe["tcpSocket"]["port"]), timeout=1).close()
        return True
    except (grpc.RpcError, OSError):
        return False


class Pods:
    def __init__(self, manifests: list[Manifest], image: Image, secrets: dict[str, Path], scratch: Path) -> None:
        self.image, self.secrets, self.scratch = image, secrets, Path(tempfile.mkdtemp(dir=scratch))
        workloads = [each for each in manifests if each["kind"] in ("StatefulSet", "Deployment")]
        replicas = [(each, index) for each in workloads for index in range(each["spec"].get("replicas", 1))]
        self.all = [
            Pod(f"{each['metadata']['name']}-{index}", f"10.77.0.{number}", each)
            for number, (each, index) in enumerate(replicas, start=2)
        ]
        self.write_hosts([each for each in manifests if each["kind"] == "Service"])
        run("mkdir", "-p", "/run/netns")
        run("mount", "-t", "tmpfs", "none", "/run/netns")
        run("ip", "-batch", "-", stdin="link add pods up type bridge\naddress add 10.77.0.1/24 dev pods")
        # This machine's etcd stands in for the manifest's image of it.
        shutil.copy(shutil.which("etcd") or "etcd", image.root / "usr/local/bin")
        self.processes = [self.start(pod) for pod in self.all]

    def __enter__(self) -> "Pods":
        return self

    def __exit__(self, *_: object) -> None:
        for pod, process in zip(self.all, self.processes, strict=True):
            process.kill()
            process.wait()
            run("ip", "-batch", "-", stdin=f"link delete {pod.name}\nnetns delete {pod.name}")
        run("ip", "link", "delete", "pods")

    def write_hosts(self, services: list[Manifest]) -> None:
        lines = ["127.0.0.1 localhost"]
        for service in services:
            name = service["metadata"]["name"]
            for pod in (pod for pod in self.all if pod.is_selected_by(service)):
                lines += [f"{pod.address} {host}" for host in (name, f"{pod.name}.{name}.billet.svc")]
        (self.scratch / "hosts").write_text("\n".join(lines) + "\n")

    def start(self, pod: Pod) -> subprocess.Popen[bytes]:
        name = pod.name
        outside = f"netns add {name}\nlink add {name} up master pods type veth peer eth0 netns {name}"
        run("ip", "-batch", "-", stdin=outside)
        inside = f"link set lo up\nlink set eth0 up\naddress add {pod.address}/24 dev eth0"
        run("ip", "-netns", name, "-batch", "-", stdin=inside)
        args = [arg.replace("$(POD)", name) for arg in pod.container["args"]]
        # The etcd that stands in for the image's is older, and has this option under its former name.
        args = [arg.replace("--peer-skip-", "--experimental-peer-skip-") for arg in args]
        command = pod.container.get("command", self.image.entrypoint)
        return start(self.enter(pod, [*command, *args]), self.scratch / f"{name}.log")

    def enter(self, pod: Pod, command: list[str]) -> list[str]:
        root = self.image.root
        mounts = {"/dev": Path("/dev"), "/etc/hosts": self.scratch / "hosts"}
        mounts |= {mount["mountPath"]: self.volume(pod, mount["name"]) for mount in pod.container["volumeMounts"]}
        for target, source in mounts.items():
            Path(f"{root}{target}").mkdir(exist_ok=True) if source.is_dir() else Path(f"{root}{target}").touch()
        steps = [
            ["hostname", pod.name],
            ["mount", "--bind", "-o", "ro", str(root), str(root)],
            ["mount", "-t", "proc", "none", f"{root}/proc"],
            *(["mount", "--rbind", str(source), f"{root}{target}"] for target, source in mounts.items()),
            ["exec", "chroot", f"--userspec={self.image.user}", str(root)]
            + ["env", "-i", "-C", self.image.workdir, *self.image.env, *command],
        ]
        script = " && ".join(map(shlex.join, steps))
        isolated = ["unshare", "--mount", "--uts", "--pid", "--fork", "--kill-child", "sh", "-c", script]
        return ["nsenter", f"--net=/run/netns/{pod.name}", *isolated]

    def volume(self, pod: Pod, name: str) -> Path:
        path = self.scratch / f"{pod.name}-{name}"
        if not path.exists():
            secret = next((each.get("secret") for each in pod.spec["volumes"] if each["name"] == name), None)
            shutil.copytree(self.secrets[secret["secretName"]], path) if secret else path.mkdir()
            run("chown", "-R", f"0:{pod.spec['securityContext']['fsGroup']}", path)
            run("chmod", "-R", "g+rX" if secret else "g+rwX", path)
        return path

    def wait_for_probes(self) -> None:
        for pod in self.all:
            for kind in {"startupProbe", "livenessProbe", "readinessProbe"} & pod.container.keys():
                check = partial(passes, pod.address, pod.container[kind])
                until(f"{pod.name} passes its {kind}", check, self.scratch)

    def run_in_agent(self, command: list[str]) -> str:
        agent = next(pod for pod in self.all if pod.container["args"][0] == "agent")
        settings = ["env", "BILLET_ADDRESS=billet:7380", "BILLET_CREDENTIALS=/etc/billet"]
        return run("timeout", "60", *self.enter(agent, [*settings, *command]))
