"""The `billet` command."""

import signal
import sys

from . import _native
from ._runtime import HANDLER


def main() -> None:
    # Python's SIGINT handler only sets a flag, which nothing checks while the Rust command runs.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main(["billet", *sys.argv[1:]], sys.executable, HANDLER))


if __name__ == "__main__":
    main()
