"""The `covey` command, which pip puts on the PATH. `python -m covey` is the same."""

import importlib.resources
import os
import signal
import sys
from pathlib import Path


def main() -> None:
    """Becomes the real command, and leaves it nothing of Python's start, since ranks inherit."""
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    given = Path("/proc/self/environ").read_bytes().split(b"\0")  # without Python's LC_CTYPE
    environment = dict(entry.partition(b"=")[::2] for entry in given if entry.find(b"=") > 0)
    command = str(importlib.resources.files("covey") / "bin" / "covey")
    os.execve(command, ["covey", *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
