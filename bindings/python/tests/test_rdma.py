"""covey.rdma and covey.spmd, with NumPy and plain memory."""

import asyncio
import mmap
import os
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import covey
import numpy as np
import pytest
from carriers import AsyncCarrier, Carrier
from covey import actor
from covey.actor import this_host
from covey.rdma import RDMAAction, RDMABuffer
from covey.spmd import AddrType, setup_torch_elastic_env, setup_torch_elastic_env_async

from actors import eventually


@pytest.fixture(scope="module")
def procs() -> Iterator[actor.ProcMesh]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(actor, "unhandled_fault_hook", lambda failure: None)
        mesh = this_host().spawn_procs({"gpus": 2})
        yield mesh
        mesh.stop().get()


@pytest.fixture(scope="module")
def door(procs: actor.ProcMesh) -> Carrier:
    return procs.slice(gpus=0).spawn("door", Carrier)


def lend(owner: Any, size: int = 1000) -> RDMABuffer:
    """Of an array that only the buffer keeps. Its proc has a weak reference in `sys.lent`."""

    def make() -> RDMABuffer:
        array = np.arange(size, dtype=np.int32)
        vars(sys)["lent"] = weakref.ref(array)
        return RDMABuffer(array)

    async def on_a_thread() -> RDMABuffer:
        return await asyncio.to_thread(make)

    is_async = "note" in vars(owner)
    made: RDMABuffer = owner.run.call_one(on_a_thread if is_async else make).get()
    return made


def is_kept(door: Carrier) -> bool:
    return bool(door.run.call_one(lambda: vars(sys)["lent"]() is not None).get())


def read(buffer: RDMABuffer) -> list[int]:
    got = np.empty(buffer.size() // 4, np.int32)
    buffer.read_into(got).get()
    return list(got)


def test_reads_and_writes_take_the_start_of_the_larger_end(door: Carrier) -> None:
    buffer = lend(door, 4)
    assert buffer.size() == 16 and buffer.owner.endswith("door[0]")
    buffer.write_from(memoryview(bytes([7, 0, 0, 0]))).get()
    buffer.write_from(memoryview(b"")).get()
    with mmap.mmap(-1, 24) as memory:  # it could not close if Covey still had a view
        memory[:] = b"\xff" * 24
        buffer.read_into(memoryview(memory)).get()
        assert list(np.frombuffer(memory[:], np.int32)) == [7, 1, 2, 3, -1, -1]


def test_bad_ends_are_refused_before_anything_moves(door: Carrier) -> None:
    buffer, room = lend(door, 4), np.zeros(12, np.int32)
    attempts: list[tuple[Callable[[], object], str]] = [
        (lambda: buffer.read_into(room[:3]), "destination has 12 bytes"),
        (lambda: buffer.write_from(room), "source has 48 bytes"),
        (lambda: buffer.read_into(room[::2]), "not contiguous.*copy back"),
        (lambda: buffer.read_into(memoryview(bytes(16))), "read-only"),
        (lambda: buffer.read_into(np.array([None, None])), "Python objects"),
        (lambda: RDMABuffer(room[:0]), "size 0"),
        (lambda: RDMAAction().read_remote(room, buffer).read_remote(room[3:], buffer), "race"),
        (lambda: RDMAAction().write_remote(buffer, room[2:4]).read_remote(room, buffer), "race"),
        (lambda: RDMAAction().read_remote(room, buffer).write_remote(buffer, room[3:5]), "race"),
    ]
    for attempt, cause in attempts:
        with pytest.raises(ValueError, match=cause):
            attempt()
    with pytest.raises(TypeError, match="a list is not memory"):
        RDMABuffer([1])  # type: ignore[arg-type]
    with pytest.raises(covey.Error, match="DENIED"):
        RDMABuffer(memoryview(b"constant")).write_from(room[:1]).get()
    assert read(buffer) == [0, 1, 2, 3]


def test_an_action_reaches_several_procs_and_runs_again(procs: actor.ProcMesh) -> None:
    owners = procs.spawn("owners", Carrier)
    sources = [lend(owners.slice(gpus=rank), 4) for rank in range(2)]
    targets = [lend(owners.slice(gpus=rank), 4) for rank in range(2)]
    got, given = np.zeros(8, np.int32), np.zeros(4, np.int32)
    action = RDMAAction().read_remote(got[:4], sources[0]).read_remote(got[4:], sources[1])
    action.write_remote(targets[0], given).write_remote(targets[1], given)

    async def main() -> None:
        await RDMAAction().submit()
        for value in (5, 6):
            got[:], given[:] = -1, value
            await action.submit()
            assert list(got) == [0, 1, 2, 3] * 2 and [*map(read, targets)] == [[value] * 4] * 2

    asyncio.run(main())


@pytest.mark.parametrize("by_owner", [True, False])
def test_a_buffer_keeps_its_memory_until_any_process_drops_it(
    door: Carrier, by_owner: bool
) -> None:
    buffer = lend(door)
    assert is_kept(door) and read(buffer) == list(range(1000))
    if by_owner:
        door.run.call_one(lambda: buffer.drop().get()).get()
    else:
        buffer.drop().get()
    assert not is_kept(door)
    with pytest.raises(covey.Error, match="STALE"):
        read(buffer)
    buffer.drop().get()


@pytest.mark.parametrize("kind", [Carrier, AsyncCarrier])
def test_a_kill_drops_an_actors_buffers_and_a_stop_does_not(
    procs: actor.ProcMesh, door: Carrier, kind: Any
) -> None:
    owner = procs.slice(gpus=0).spawn("stopped", kind)
    buffer = lend(owner)
    owner.stop().get()
    assert read(buffer) == list(range(1000))
    owner = procs.slice(gpus=0).spawn("killed", kind)
    buffer = lend(owner)
    owner.kill().get()
    with pytest.raises(covey.Error, match="STALE"):
        read(buffer)
    eventually(lambda: not is_kept(door))


def test_a_dead_owner_fails_transfers_and_not_the_drop(procs: actor.ProcMesh) -> None:
    doomed = this_host().spawn_procs()
    buffer = lend(doomed.spawn("owner", Carrier))
    read(buffer)
    doomed.kill().get()
    with pytest.raises(covey.Error, match="PEER_LOST"):
        read(buffer)
    buffer.drop().get()


def test_it_imports_no_framework() -> None:
    check = "import sys, covey.rdma, covey.spmd; assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_procs_get_torchruns_variables(procs: actor.ProcMesh) -> None:
    readers = procs.spawn("readers", Carrier)

    def environments() -> list[dict[str, str]]:
        return list(readers.run.call(lambda: dict(os.environ)).get().values())

    setup_torch_elastic_env(procs, use_ipaddr=AddrType.IPv4)
    first, second = environments()
    names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"
    assert [second[name] for name in names] == ["1", "1", "2", "2", "0", "1"]
    assert first["RANK"] == "0" and first["MASTER_PORT"] == second["MASTER_PORT"]
    assert first["MASTER_ADDR"] == "127.0.0.1"
    socket.create_server((first["MASTER_ADDR"], int(first["MASTER_PORT"]))).close()

    asyncio.run(setup_torch_elastic_env_async(procs.slice(gpus=1), "trainer-0", 29500))
    names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
    assert [environments()[1][name] for name in names] == ["0", "0", "1", "1", "trainer-0", "29500"]
    with pytest.raises(ValueError, match="or neither"):
        setup_torch_elastic_env(procs, "trainer-0")
