"""What every process that a sweep starts has in common."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker

from joblib.externals.loky.backend import resource_tracker as loky_tracker

_WATCH_EVERY_S = 0.5


@contextmanager
def starting() -> Iterator[None]:
    """A process started within this is deaf to Ctrl-C from birth, and so prints no traceback."""
    if os.name != "posix":
        yield
        return
    for tracker in (resource_tracker, loky_tracker):  # starting these would unblock the signal
        tracker.ensure_running()
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def follow(parent: int) -> None:
    """Leaves Ctrl-C to the parent, and ends this process once that is gone, even inside a kernel."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_WATCH_EVERY_S)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()
