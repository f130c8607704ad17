"""Writes, reads, plans and grants."""

import os
import pickle
import signal
from typing import Any

import covey
import numpy as np
import pytest
from covey import Status, Transport
from peers import PATIENCE, Peer, fails, kept


def own(array: Any) -> tuple[bytes, covey.RemoteBuffer]:
    kept.array, kept.transport = array, Transport(ptracer=os.getppid())
    return kept.transport.bind(), kept.transport.register_tensor(array).to_remote_buffer()


def receive(tag: int) -> tuple[covey.Notification, Any]:
    (note,) = kept.transport.wait_for_write(tag)
    assert kept.transport.connected(note.sender)
    return note, kept.array


def deregister() -> None:
    with kept.transport:
        kept.transport.deregister_tensor(kept.array)


@pytest.mark.parametrize("backend", ["shm", "tcp"])
@pytest.mark.parametrize("rows", [1, 3001])
def test_two_processes_write_and_read(peer: Peer, backend: str, rows: int) -> None:
    sent = np.random.default_rng(rows).random((rows, 517), np.float32)
    back = np.zeros_like(sent)
    bound, remote = peer.run(own, np.zeros_like(sent))
    assert (remote.dtype, remote.shape, remote.size()) == ("F32", sent.shape, sent.nbytes)
    with Transport(backend=backend) as transport:
        assert not transport.connected()
        assert transport.connect(bound) == remote.owner
        assert transport.connected()

        source = transport.register_tensor(sent).to_view()
        assert transport.write(source, remote, notify=7, payload=b"a\0b").backend == backend
        note, landed = peer.run(receive, 7)
        assert note == (7, transport.id, b"a\0b")
        assert np.array_equal(landed, sent)

        target = transport.register_tensor(back).to_mutable_view()
        assert transport.read(target, remote).backend == backend
        assert np.array_equal(back, sent)
        peer.run(deregister)
    assert not transport.connected()


def test_a_dead_peer_fails_waits_and_writes(transport: Transport) -> None:
    with Peer() as doomed:
        bound, remote = doomed.run(own, np.zeros(8))
        waiting = transport.wait_for_write_async(writers=[transport.connect(bound)])
        os.kill(doomed.run(os.getpid), signal.SIGKILL)
        with fails(Status.PEER_LOST):
            waiting.wait(PATIENCE)
    with fails(Status.PEER_LOST):
        transport.write(transport.register_tensor(np.ones(8)).to_view(), remote)


def test_views_and_offsets_move_only_their_bytes(transport: Transport, other: Transport) -> None:
    here, there = np.arange(8, dtype=np.uint8), np.zeros(8, np.uint8)
    memory = transport.register_tensor(here)
    remote = other.register_tensor(there).to_remote_buffer()
    assert pickle.loads(pickle.dumps(remote)) == covey.RemoteBuffer(bytes(remote)) == remote
    assert memory.to_view(offset=3).size() == 5
    transport.write(memory.to_view(2, 3), remote, offset=4)
    assert there.tolist() == [0, 0, 0, 0, 2, 3, 4, 0]
    transport.read(memory.to_mutable_view(length=2), remote, offset=5)
    assert here.tolist() == [3, 4, 2, 3, 4, 5, 6, 7]


def test_bad_input_is_refused(transport: Transport, other: Transport) -> None:
    there = np.zeros(8, np.uint8)
    memory = transport.register_tensor(np.ones(8, np.uint8))
    view, remote = memory.to_view(), other.register_tensor(there).to_remote_buffer()
    with fails(Status.OUT_OF_BOUNDS):
        memory.to_view(9)
    with fails(Status.OUT_OF_BOUNDS):
        transport.write(view, remote, offset=1)
    for offset in (-1, 2**64):
        with fails(Status.INVALID, "offset"):
            transport.write(view, remote, offset=offset)
    with fails(Status.DENIED):
        transport.read(view, remote)
    with fails(Status.INVALID, "another transport"):
        other.write(view, remote)
    with fails(Status.LIMIT, "payload"):
        transport.write(view, remote, notify=0, payload=bytes(65))
    with fails(Status.INVALID, "tag"):
        transport.write(view, remote, notify=False)
    with fails(Status.INVALID, "timeout"):
        transport.write(view, remote, timeout=float("nan"))
    with pytest.raises(TypeError, match="to_view"):
        transport.write(memory, remote)  # type: ignore[arg-type]
    with pytest.raises(TypeError, match="RemoteBuffer can"):
        pickle.dumps(memory)
    with pytest.raises(covey.Error):
        transport.connect(b"not what bind gave")
    with pytest.raises(covey.Error):
        covey.RemoteBuffer(b"not a handle")
    with fails(Status.INVALID, "32 bytes"):
        Transport(secret=b"short")
    assert not there.any()


def test_a_wrong_type_is_named(transport: Transport) -> None:
    wrong: Any = "text"
    memory = transport.register_tensor(np.zeros(1))
    view, remote = memory.to_view(), memory.to_remote_buffer()
    with pytest.raises(TypeError, match=r"bind\(\) gave is a str, not bytes"):
        transport.connect(wrong)
    with pytest.raises(TypeError, match="the tag is a str, not an integer"):
        transport.write(view, remote, notify=wrong)
    with fails(Status.INVALID, "give seconds"):
        transport.write(view, remote, timeout=wrong)
    with fails(Status.DENIED, "to_mutable_view"):
        transport.read(view, remote)


def test_a_plan_follows_strides_and_runs_in_part(transport: Transport, other: Transport) -> None:
    matrix = np.arange(48, dtype=np.int32).reshape(6, 8)
    halves = np.zeros((2, 6, 4), np.int32)
    memory = transport.register_tensor(matrix)
    remote = other.register_tensor(halves).to_remote_buffer()
    rows = [covey.Stride(6, local=32, remote=16)]
    ranges = [covey.Range(memory.to_view(16 * i, 16), remote, 96 * i, rows) for i in range(2)]
    with transport.plan("write", ranges) as plan:
        plan.prepare()
        plan.run([1])
        assert not halves[0].any() and np.array_equal(halves[1], matrix[:, 4:])
        assert plan.run(notify=3, backend="tcp")[other.id].backend == "tcp"
    assert other.wait_for_write(3)[0].sender == transport.id
    assert np.array_equal(np.hstack(list(halves)), matrix)
    with fails(Status.STALE):
        plan.run()


def test_a_plan_has_a_result_for_each_peer(transport: Transport, other: Transport) -> None:
    view, good = transport.register_tensor(np.ones(4)).to_view(), np.zeros(4)
    with Transport() as third:
        transport.connect(third.bind())
        with third.register_tensor(np.zeros(4)) as dropped:
            remotes = [dropped.to_remote_buffer(), other.register_tensor(good).to_remote_buffer()]
        run = transport.plan("write", [covey.Range(view, remote) for remote in remotes]).run_async()
        with fails(Status.STALE):
            run.wait()
    assert {peer: error.status for peer, error in run.failures().items()} == {
        third.id: Status.STALE
    }
    assert good.all()


def test_pages_move_through_a_grant_until_revoked(transport: Transport, other: Transport) -> None:
    pages, cache = np.arange(64, dtype=np.uint8).reshape(4, 16), np.zeros((4, 16), np.uint8)
    grant = other.register_tensor(cache).grant(transport.id, [(32, 32)])
    view = transport.register_tensor(pages).to_view()
    plan = transport.paged_plan("write", [covey.Pages(view, grant.to_remote_buffer(), 16)])
    plan.run_pages(np.array([1, 0]), [2, 3])
    assert np.array_equal(cache[2:], pages[[1, 0]])
    with pytest.raises(covey.Error):
        plan.run_pages([1], [0])
    with fails(Status.INVALID, "pages"):
        plan.run_pages([0, 1], [2])
    grant.revoke()
    with fails(Status.STALE):
        plan.run_pages([3], [2])
    assert not cache[:2].any() and np.array_equal(cache[2], pages[1])
