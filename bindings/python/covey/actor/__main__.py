"""A proc that serves Python actors: `python -m covey.actor`."""

import faulthandler
import io
import signal
import sys

from . import _process


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that Covey catches it, as it does SIGTERM
    # A failure quotes only the last 2 KiB of stderr, which should be the thread that crashed.
    if sys.version_info >= (3, 14):
        faulthandler.enable(all_threads=False, c_stack=False)
    else:
        faulthandler.enable(all_threads=False)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    _process.only_serves = True
    process = _process.current()
    if not process.is_proc:
        sys.exit("this program only serves as a job's proc; spawn_procs() starts it")
    process.ended.wait()


_serve()
