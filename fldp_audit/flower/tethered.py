"""Runs a console script until standard input closes, as it does however the parent process ends."""

import os
import signal
import sys
import threading
import time
from importlib.metadata import entry_points

GRACE = 4.0  # seconds, in which a node can sign off


def _follow_parent() -> None:
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_follow_parent, daemon=True).start()
    del sys.argv[0]
    entry_points(group="console_scripts")[sys.argv[0]].load()()
