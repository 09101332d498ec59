"""The line that shows how far a `map` has got, while its caller waits on a terminal.

It is drawn after the cursor, which stays where it was. So it leaves alone what the program has put on that line, such as
a progress bar of its own.
"""

import os
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta

INTERVAL = 0.1
# A map that ends sooner shows nothing.
_DELAY = 1.0
_ERASE = "\x1b[K"
# These save the cursor and turn wrapping off, and undo both.
_BEGIN, _END = "\x1b7\x1b[?7l", "\x1b[?7h\x1b8"

_shown = threading.Event()


def _write(text: str) -> None:
    with suppress(OSError):
        os.write(2, text.encode())


def erase() -> None:
    if _shown.is_set():
        _shown.clear()
        _write(_ERASE)


class Line:
    def __init__(self) -> None:
        self._started = time.monotonic()

    @staticmethod
    def if_on_terminal() -> "Line | None":
        # A notebook replaces the stream, and may have been started from a terminal.
        is_terminal = sys.stderr is sys.__stderr__ and os.isatty(2) and os.environ.get("TERM") != "dumb"
        return Line() if is_terminal and os.environ.get("BILLET_PROGRESS") != "0" else None

    def draw(self, done: int, total: int | None) -> bool:
        """Returns whether it has drawn anything."""
        seconds = time.monotonic() - self._started
        if seconds < _DELAY:
            return False
        text = f"{done:,}" if total is None else f"{done:,}/{total:,}"
        text += f" done, {timedelta(seconds=int(seconds))}"
        if total and done:
            text += f", about {timedelta(seconds=round(seconds * (total - done) / done))} left"
        _shown.set()
        _write(f"{_BEGIN}{text}{_ERASE}{_END}")
        return True
