"""Has a real API server judge the manifests, builds the images, and runs each manifest's Pods. `run` sets it up."""

import shutil
import sys
import tempfile
from pathlib import Path

import yaml
from commands import run
from images import build_images
from manifests import DEPLOY, ApiServer, render
from pods import Pods

# As in docs/deployment.md.
CREDENTIALS = {
    "billet": ["billet", "billet.billet.svc", "*.billet-peers.billet.svc"],
    "billet-etcd": ["*.billet-etcd.billet.svc"],
}
PYTHON_TASK = "import billet; print(billet.connect().submit(lambda: 6 * 7).result())"


def check_units(billet: Path, scratch: Path) -> None:
    for unit in sorted((DEPLOY / "systemd").iterdir()):
        copy = scratch / unit.name
        copy.write_text(unit.read_text().replace("/usr/local/bin/billet", str(billet)))
        # It exits with 0 after an unknown key.
        if complaints := run("sh", "-c", 'systemd-analyze verify "$0" 2>&1', copy):
            sys.exit(complaints)
        print(f"{unit.name}: systemd accepts it")


def main(work: Path, scratch: Path) -> None:
    run("ip", "link", "set", "lo", "up")
    billet = work / "build/out/bin/billet"
    check_units(billet, scratch)

    with ApiServer(scratch) as server:
        for overlay in ("single", "etcd"):
            for components in ([], ["exec-probes", "autoscaling"]):
                server.dry_run(render(overlay, components, scratch))
                print(f"{' + '.join([overlay, *components])}: the API server accepts it")
        server.prove_that_it_refuses(render("single", [], scratch))

    secrets: dict[str, Path] = {}
    for name, hosts in CREDENTIALS.items():
        run(billet, "credentials", scratch / name, *(f"--host={host}" for host in hosts))
        secrets |= {f"{name}-{role}": scratch / name / role for role in ("server", "client")}
    images = build_images(work, scratch)
    for overlay, image, task in [
        ("single", "plain", ["billet", "run", "--", "expr", "6", "*", "7"]),
        ("etcd", "python", ["python3", "-c", PYTHON_TASK]),
    ]:
        with Pods(list(yaml.safe_load_all(render(overlay, [], scratch))), images[image], secrets, scratch) as pods:
            pods.wait_for_probes()
            if (answer := pods.run_in_agent(task)) != "42\n":
                sys.exit(f"the task answered {answer!r}")
            print(f"{overlay}: {len(pods.all)} Pods pass their probes and run a task, in the image {image}")


if __name__ == "__main__":
    directory = Path(tempfile.mkdtemp(dir=sys.argv[1]))
    try:
        run("mount", "-t", "tmpfs", "none", directory)
        main(Path(sys.argv[1]), directory)
    finally:
        run("umount", "--lazy", directory)
        shutil.rmtree(directory)
