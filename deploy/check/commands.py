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


def until(what: str, condition: Callable[[], bool], log: Path) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"gave up waiting until {what}:\n{log.read_text()[-3000:]}")
        time.sleep(0.1)
