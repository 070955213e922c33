"""What every process that a sweep starts has in common."""

import os
import signal
import threading
import time

_WATCH_EVERY_S = 0.5


def follow(parent: int) -> None:
    """Leaves Ctrl-C to the parent, and ends this process once that is gone, even inside a kernel."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_WATCH_EVERY_S)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()
