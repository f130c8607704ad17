"""Weight sync."""

import threading
import weakref
from pathlib import Path
from typing import Any

import covey
import numpy as np
import pytest
from covey import Status
from peers import PATIENCE, Peer, fails, kept, sync


def model(seed: int) -> dict[str, Any]:
    random = np.random.default_rng(seed)
    return {
        "up.weight": random.random((300, 70), np.float32),
        "transposed": random.random((5, 9)).T,
        "mask": random.random(33) < 0.5,
        "steps": np.array(seed),
        "empty": np.zeros((0, 4)),
    }


def same(first: Any, second: dict[str, Any]) -> bool:
    return all(np.array_equal(first[name], second[name]) for name in second)


def subscribe(address: str, secret: Path, backend: str) -> None:
    kept.state = {name: np.zeros(value.shape, value.dtype) for name, value in model(0).items()}
    kept.hub = covey.Hub(address, secret_file=secret)
    kept.subscriber = kept.hub.subscriber(kept.state, backend=backend)
    assert kept.subscriber.current is None


def update(version: int) -> tuple[int, dict[str, Any], covey.Report]:
    return kept.subscriber.update(version), kept.state, kept.subscriber.report()


def leave() -> None:
    kept.hub.close()


def test_a_state_dict_reaches_another_process(hub: covey.Hub, peer: Peer, secret: Path) -> None:
    state = model(0)
    peer.run(subscribe, hub.address, secret, "tcp")
    with hub.publisher(state) as publisher:
        for version in (1, 2):
            for name, value in model(version).items():
                state[name][...] = value
            updating = peer.submit(update, version)
            publisher.publish(version, subscribers=1, timeout=PATIENCE)
            got, landed, report = updating.result(PATIENCE)
            assert got == version and same(landed, model(version))
            assert (report.backend, report.bytes) == ("tcp", sum(v.nbytes for v in state.values()))
            assert publisher.report().holders == 1
    peer.run(leave)


def test_shards_are_cut_anew(hub: covey.Hub) -> None:
    whole, columns = np.arange(48.0).reshape(6, 8), np.zeros((6, 3))
    rows = [{"w": covey.Shard(whole[at : at + 3], (6, 8), (at, 0))} for at in (0, 3)]
    publishers = [hub.publisher(rows[rank], rank=rank, ranks=2) for rank in range(2)]
    subscriber = hub.subscriber({"w": covey.Shard(columns, (6, 8), (0, 5))})
    publishing = [publisher.publish_async(1, subscribers=1) for publisher in publishers]
    assert subscriber.update(timeout=PATIENCE) == 1
    for future in publishing:
        future.wait()
    assert np.array_equal(columns, whole[:, 5:])


def test_a_spare_fills_while_the_other_copy_serves(hub: covey.Hub) -> None:
    weights = np.zeros(100)
    publisher = hub.publisher({"w": weights})
    subscriber = hub.subscriber({"w": np.zeros(100)}, spare={"w": np.zeros(100)})
    for version in (1, 2, 3):
        weights[:] = version
        publisher.publish(version, subscribers=1, timeout=PATIENCE)
        assert version == 1 or same(subscriber.current, {"w": weights - 1})
        assert subscriber.update() == subscriber.version == version
        assert same(subscriber.current, {"w": weights})


def test_an_update_keeps_its_own_version(hub: covey.Hub) -> None:
    publisher, subscriber = hub.publisher({"w": np.ones(4)}), hub.subscriber({"w": np.zeros(4)})
    updates = []
    for version in (1, 2):
        updates.append(subscriber.update_async(version))
        publisher.publish(version, subscribers=1, timeout=PATIENCE)
        updates[-1].wait(PATIENCE)
    assert [update.wait() for update in updates] == [1, 2]


def test_a_hub_needs_a_port(secret: Path) -> None:
    with fails(Status.INVALID, "host:port"):
        covey.Hub("127.0.0.1", listen=True, secret_file=secret)


def test_a_timeout_of_zero_is_not_the_default(hub: covey.Hub, secret: Path) -> None:
    with fails(Status.DEADLINE):
        hub.subscriber({"w": np.zeros(1)}).update_async(timeout=0).wait(PATIENCE)
    with fails(Status.DEADLINE):
        covey.Hub(hub.address, name="absent", secret_file=secret, timeout=0)


def test_a_mismatch_names_the_tensor(hub: covey.Hub) -> None:
    with fails(Status.DENIED, "'frozen'"):
        hub.subscriber({"fine": np.zeros(1), "frozen": np.frombuffer(b"12345678")})
    with fails(Status.INVALID, "'extra'"):
        hub.publisher({"extra": 3})  # type: ignore[dict-item]
    with pytest.raises(TypeError, match=r"a list is no state_dict"):
        hub.publisher([np.ones(1)])  # type: ignore[arg-type]
    publisher = hub.publisher({"bias": np.ones(4)})
    publisher.publish(1, keep=True)
    with pytest.raises(covey.Error, match="bias"):
        hub.subscriber({"bias": np.zeros(5)}).update(timeout=PATIENCE)
    publisher.withdraw()


@pytest.mark.parametrize("closed", ["publisher", "hub"])
def test_closing_lets_go_of_the_tensors(hub: covey.Hub, closed: str) -> None:
    array, freed = np.zeros(8), threading.Event()
    weakref.finalize(array, freed.set)
    publisher = hub.publisher({"w": array})
    publishing = publisher.publish_async(1, subscribers=1)
    del array
    assert not freed.is_set()
    (hub if closed == "hub" else publisher).close()
    with pytest.raises(covey.Error):
        publishing.wait(PATIENCE)
    assert freed.wait(PATIENCE)
    with fails(Status.STALE):
        publisher.publish(2)


def test_each_sync_looks_at_the_models_again(hub: covey.Hub) -> None:
    trained, serving = {"w": np.ones(4)}, {"w": np.zeros(4)}
    publisher = hub.publisher(lambda: {"w": trained["w"] * 2})
    subscriber = hub.subscriber(serving)
    for version in (1, 2, 3):
        old, trained["w"], serving["w"] = (
            serving["w"],
            np.full(version, 1.0 * version),
            np.zeros(version),
        )
        before = old.copy()
        sync(publisher, subscriber, version)
        assert same(subscriber.current, {"w": np.full(version, 2.0 * version)})
        assert np.array_equal(old, before)


def test_a_subscriber_refuses_copies(hub: covey.Hub) -> None:
    weights = np.zeros(4)
    with fails(Status.INVALID, "'w': the state_dict has a new copy"):
        hub.subscriber(lambda: {"view": weights[:2], "w": weights.copy()})


def test_tied_arrays_take_only_equal_values(hub: covey.Hub) -> None:
    trained, tied = {"embed": np.ones(6), "head": np.ones(6)}, np.zeros(6)
    publisher, subscriber = hub.publisher(trained), hub.subscriber({"embed": tied, "head": tied})
    sync(publisher, subscriber, 1)
    assert tied.all()
    trained["head"][5] = 2
    with fails(Status.INVALID, "shares memory"):
        sync(publisher, subscriber, 2)
    assert subscriber.current is None


def test_a_latecomer_gets_no_values_that_a_relay_has_changed(hub: covey.Hub) -> None:
    relayed, first, second = (np.zeros(5) for _ in range(3))
    publisher = hub.publisher({"w": np.arange(5.0)})
    sync(publisher, hub.subscriber({"w": relayed}, serve_latecomers=True), 1)
    with hub.subscriber({"w": first}) as late:
        assert late.update(timeout=PATIENCE) == 1 and late.report().relayed
    assert np.array_equal(first, np.arange(5.0))
    relayed[2] *= -1
    with fails(Status.DEADLINE):
        hub.subscriber({"w": second}).update(timeout=0.3)


def test_a_second_publisher_needs_the_first_closed(hub: covey.Hub) -> None:
    serving = np.zeros(3)
    first, subscriber = hub.publisher({"w": np.ones(3)}), hub.subscriber({"w": serving})
    with fails(Status.INVALID, "live publisher"):
        hub.publisher({"w": np.full(3, 9.0)})
    sync(first, subscriber, 1)
    assert (serving == 1).all()
    first.close()
    sync(hub.publisher({"w": np.full(3, 2.0)}), subscriber, 2)
    assert (serving == 2).all()
