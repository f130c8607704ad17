"""What the workloads on PyTorch share: processes that take turns, and a secret."""

import multiprocessing
import os
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

PATIENCE = 240


def run_ranks(count: int, main: Callable[..., None], *arguments: object) -> None:
    """Runs main(rank, barrier, folder, *arguments) in `count` processes, and fails if one does."""
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(count, timeout=PATIENCE)
    with tempfile.TemporaryDirectory() as name:
        secret = Path(name, "secret")
        secret.touch(0o600)
        secret.write_text(secrets.token_hex(32))
        os.environ["COVEY_SECRET_FILE"] = str(secret)
        ranks = [
            context.Process(target=_rank, args=(main, rank, barrier, Path(name), *arguments))
            for rank in range(count)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    if any(process.exitcode for process in ranks):
        raise SystemExit("a rank has failed")


def _rank(main: Callable[..., None], rank: int, barrier: Any, *arguments: object) -> None:
    try:
        main(rank, barrier, *arguments)
        barrier.wait()
    except BaseException:
        barrier.abort()
        raise


def meet(rank: int, barrier: Any, folder: Path, host: str = "127.0.0.1", **options: Any) -> Any:
    """A hub on rank 0, and the others' connections to it."""
    import covey

    if rank == 0:
        hub = covey.Hub(f"{host}:0", listen=True, **options)
        (folder / "address").write_text(hub.address)
    barrier.wait()
    return hub if rank == 0 else covey.Hub((folder / "address").read_text(), **options)


def swap(rank: int, barrier: Any, folder: Path, value: object) -> str:
    """Each of two ranks gets the other's value, as text."""
    (folder / f"from{rank}").write_text(str(value))
    barrier.wait()
    text = (folder / f"from{1 - rank}").read_text()
    barrier.wait()
    return text
