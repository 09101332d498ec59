"""Builds the Dockerfile's final stages with no registry, on a stand-in for their bases and their builder stages."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from commands import run
from manifests import DEPLOY


@dataclass
class Image:
    root: Path
    entrypoint: list[str]
    env: list[str]
    user: str
    workdir: str


def build_images(work: Path, scratch: Path) -> dict[str, Image]:
    os.environ["BUILDAH_ISOLATION"] = "chroot"
    buildah = ["buildah", "--storage-driver=vfs", f"--root={scratch}/images", f"--runroot={scratch}/images-run"]
    base = run(*buildah, "from", "scratch").strip()
    run(*buildah, "copy", base, work / "base", "/")
    run(*buildah, "config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", base)
    run(*buildah, "commit", "--rm", base, "debian:trixie-slim")
    run(*buildah, "tag", "debian:trixie-slim", "python:3.14-slim-trixie")

    images = {}
    for target in ("plain", "python"):
        stages = [f"--build-context={stage}={work}/build" for stage in ("build", "build-python")]
        run(*buildah, "bud", "--pull=never", *stages, f"--target={target}", "-t", target, DEPLOY)
        config = json.loads(run(*buildah, "inspect", "--type=image", target))["OCIv1"]["config"]
        root = Path(run(*buildah, "mount", run(*buildah, "from", target).strip()).strip())
        images[target] = Image(root, config["Entrypoint"], config["Env"], config["User"], config["WorkingDir"])
    return images
