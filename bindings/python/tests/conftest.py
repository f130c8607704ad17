import queue
from collections.abc import Iterator
from pathlib import Path

import covey
import covey.actor
import pytest
from covey.actor import MeshFailure, ProcMesh, this_host
from peers import Peer

from actors import PATIENCE


@pytest.fixture
def transport() -> Iterator[covey.Transport]:
    with covey.Transport() as made:
        yield made


@pytest.fixture
def other(transport: covey.Transport) -> Iterator[covey.Transport]:
    """A second transport in this process, connected to the first."""
    with covey.Transport() as made:
        transport.connect(made.bind())
        yield made


@pytest.fixture(scope="session")
def peer() -> Iterator[Peer]:
    with Peer() as started:
        yield started


@pytest.fixture
def secret(tmp_path: Path) -> Path:
    path = tmp_path / "secret"
    path.touch(0o600)
    path.write_text("what the processes of one test share, and nobody else needs")
    return path


@pytest.fixture
def hub(secret: Path) -> Iterator[covey.Hub]:
    with covey.Hub("127.0.0.1:0", listen=True, secret_file=secret) as made:
        yield made


def pytest_unconfigure(config: pytest.Config) -> None:
    """The totals, as .ci/run reads them."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    stats = reporter.stats if reporter else {}
    for report in stats.get("skipped", []):
        print(f"skipped: {report.nodeid}: {report.longrepr[2].removeprefix('Skipped: ')}")
    passed, failed, broken, skipped = (
        len(stats.get(outcome, [])) for outcome in ("passed", "failed", "error", "skipped")
    )
    print(f"{passed} passed, {failed + broken} failed, {skipped} skipped")


@pytest.fixture(scope="module")
def procs() -> Iterator[ProcMesh]:
    """For actors that do not fail."""
    mesh = this_host().spawn_procs({"rows": 2, "columns": 2})
    yield mesh
    mesh.stop().get(PATIENCE)


@pytest.fixture
def proc(procs: ProcMesh) -> ProcMesh:
    return procs.slice(rows=0, columns=0)


@pytest.fixture
def faults(monkeypatch: pytest.MonkeyPatch) -> "queue.Queue[MeshFailure]":
    """The failures that reach the controller."""
    heard: queue.Queue[MeshFailure] = queue.Queue()
    monkeypatch.setattr(covey.actor, "unhandled_fault_hook", heard.put)
    return heard
