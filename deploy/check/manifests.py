"""Rendering the manifests, and a kube-apiserver to try them on."""

import os
import secrets
import sys
from pathlib import Path

import yaml
from commands import run, start, succeeds, until

DEPLOY = Path(__file__).parents[1].resolve()


def render(overlay: str, components: list[str], scratch: Path) -> str:
    root = Path(os.path.relpath(DEPLOY / "kubernetes", scratch))
    parts = {"resources": [str(root / overlay)], "components": [str(root / "components" / name) for name in components]}
    (scratch / "kustomization.yaml").write_text(yaml.safe_dump(parts))
    return run("kubectl", "kustomize", scratch)


class ApiServer:
    def __init__(self, scratch: Path) -> None:
        token, key, tokens = secrets.token_hex(), scratch / "accounts.key", scratch / "tokens.csv"
        tokens.write_text(f"{token},admin,1,system:masters\n")
        run("openssl", "genrsa", "-out", key, "2048")
        options = {
            "etcd-servers": "http://127.0.0.1:2379",
            "cert-dir": scratch / "api-server",
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "service-account-issuer": "https://localhost",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "token-auth-file": tokens,
        }
        log = scratch / "api-server.log"
        self.processes = [
            start(["etcd", f"--data-dir={scratch / 'etcd'}"], scratch / "etcd.log"),
            start(["kube-apiserver", *(f"--{name}={value}" for name, value in options.items())], log),
        ]
        self.kubectl = [
            "kubectl",
            "--server=https://127.0.0.1:6443",
            f"--token={token}",
            f"--cache-dir={scratch}/cache",
        ]
        self.kubectl.append(f"--certificate-authority={scratch}/api-server/apiserver.crt")
        self.strict = [*self.kubectl, "apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f-"]
        until("the API server is ready", lambda: succeeds(*self.kubectl, "get", "--raw=/readyz"), scratch)
        # A dry run cannot make the namespace whose labels turn Pod Security on.
        run(*self.kubectl, "apply", "-f", DEPLOY / "kubernetes/base/namespace.yaml")

    def __enter__(self) -> "ApiServer":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
            process.wait()

    def dry_run(self, manifests: str) -> None:
        run(*self.strict, stdin=manifests)

    def prove_that_it_refuses(self, manifests: str) -> None:
        for right, wrong in [("runAsNonRoot: true", "runAsNonRoot: false"), ("periodSeconds", "periodSecond")]:
            if succeeds(*self.strict, stdin=manifests.replace(right, wrong)):
                sys.exit(f"the dry run accepts {wrong!r}, so it proves nothing")
