"""Running programs, and waiting for conditions."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path


def run(*args: str | Path, stdin: str = "") -> str:
    done = subprocess.run(args, input=stdin, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, args))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def succeeds(*args: str | Path, stdin: str = "") -> bool:
    return subprocess.run(args, input=stdin, capture_output=True, text=True, check=False).returncode == 0


def start(args: list[str], log: Path) -> subprocess.Popen[bytes]:
    with log.open("w") as file:
        return subprocess.Popen(args, stdin=subprocess.DEVNULL, stdout=file, stderr=file)


def until(what: str, condition: Callable[[], bool], logs: Path) -> None:
    deadline = time.monotonic() + 30
    while not condition():
        if time.monotonic() > deadline:
            ends = [f"{log.name}:\n{log.read_text()[-1500:]}" for log in sorted(logs.glob("*.log"))]
            sys.exit("\n".join([*ends, f"gave up waiting until {what}"]))
        time.sleep(0.1)
