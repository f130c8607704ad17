"""The hub of a weight sync, and this process's connection to it."""

import ctypes
import os
from typing import Any

from . import _native as c
from ._errors import Error, Status
from ._future import Future
from ._lifetime import Resource, lock
from ._native import lib
from ._state import Model
from ._weights import Publisher, Subscriber

_REF_DESCRIPTOR = ctypes.byref(ctypes.c_char.in_dll(lib, "covey__ref__descriptor"))


def _ref(future: int) -> Any:
    return lib.covey_ref_from_message(lib.covey_future_reply(future, 0, _REF_DESCRIPTOR))


class Hub(Resource):
    """Where one model's publishers and subscribers meet. One process listens; others connect.

    All of them need the same `secret_file` (default: COVEY_SECRET_FILE). `advertise` is the
    address at which other hosts reach this process (default: COVEY_ADDRESS).
    """

    def __init__(
        self,
        address: str,
        *,
        listen: bool = False,
        name: str = "weights",
        secret_file: str | os.PathLike[str] | None = None,
        advertise: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """Starts the hub at "host:port" if `listen`, and otherwise waits for it there."""
        if not address.rpartition(":")[2].isdigit():
            raise Error(Status.INVALID, f"the address is {address!r}, not 'host:port'")
        join = c.options(
            c.JoinOptions, address=c.encode(advertise), secret_file=c.encode(secret_file)
        )
        self.address = address  # with the port in use, if it was 0
        self._ref = c.Ref()
        super().__init__(None, c.create(lib.covey_runtime_create, None))
        try:
            c.check(lib.covey_runtime_join(self._address, join, None))
            self._transport = c.create(lib.covey_transport_of, self._root())
            if listen:
                self._listen(name)
            else:
                self._connect(name, c.nanoseconds(timeout))
        except BaseException:
            self.close()
            raise

    def _root(self) -> int:
        return int(lib.covey_runtime_root(self._live()))

    def _listen(self, name: str) -> None:
        port = ctypes.c_uint16()
        c.check(lib.covey_weights_hub_spawn(self._root(), ctypes.byref(self._ref)))
        c.check(lib.covey_publish(self._root(), c.encode(name), self._ref))
        c.check(lib.covey_listen(self._root(), c.encode(self.address), ctypes.byref(port)))
        if self.address.endswith(":0"):
            self.address = f"{self.address[:-2]}:{port.value}"

    def _connect(self, name: str, timeout: int) -> None:
        root, address = self._root(), c.encode(self.address)
        service = Future(lib.covey_connect, (root, address, timeout), _ref).wait()
        self._ref = Future(lib.covey_lookup, (root, service, c.encode(name), timeout), _ref).wait()

    def publisher(self, state_dict: Model, *, rank: int = 0, ranks: int = 1) -> Publisher:
        """Takes a module, a function that gives a state_dict, or a state_dict.

        Each publish looks at it again, and offers the very tensors that it has then, with no copy.
        """
        options = c.options(
            c.PublisherOptions, rank=c.unsigned(rank, "rank"), ranks=c.unsigned(ranks, "ranks")
        )

        def open_end(sets: list[int]) -> int:
            return c.create(lib.covey_weights_publisher, self._root(), self._ref, sets[0], options)

        return Publisher(self, self._transport, [state_dict], open_end)

    def subscriber(
        self,
        state_dict: Model,
        *,
        spare: Model | None = None,
        group: str | None = None,
        rank: int = 0,
        ranks: int = 1,
        backend: str | None = None,
        serve_latecomers: bool = False,
    ) -> Subscriber:
        """Takes what publisher() does. Updates fill its tensors, or take turns with `spare`'s.

        The `ranks` subscribers that name the same `group` switch versions together.
        """

        def open_end(sets: list[int]) -> int:
            options = c.options(
                c.SubscriberOptions,
                group=c.encode(group),
                rank=c.unsigned(rank, "rank"),
                ranks=c.unsigned(ranks, "ranks"),
                spare=None if spare is None else sets[1],
                backend=c.encode(backend),
                serve_latecomers=serve_latecomers,
            )
            return c.create(lib.covey_weights_subscriber, self._root(), self._ref, sets[0], options)

        models = [state_dict] if spare is None else [state_dict, spare]
        return Subscriber(self, self._transport, models, open_end)

    def close(self) -> None:
        """Closes its publishers and subscribers, and stops the hub if it runs here."""
        with lock:
            runtime = self._take()
        lib.covey_runtime_destroy(runtime)
