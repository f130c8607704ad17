"""A model's tensors as a registered set, and the look that tells whether they are still there."""

import ctypes
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from . import _native as c
from ._dlpack import Export, Tensor, place_of
from ._errors import Error, Status
from ._future import Future, nothing
from ._lifetime import POST, Resource, expect, forget, lock
from ._native import lib
from ._storages import Claim, Evictor
from ._streams import Gpu, gpus_of
from ._torch import Owners, change_count


@dataclasses.dataclass(frozen=True)
class Shard:
    """`tensor` is the box that begins at `start` in a tensor of the shape `whole`."""

    tensor: Tensor
    whole: Sequence[int]
    start: Sequence[int]


StateDict: TypeAlias = Mapping[str, Tensor | Shard]


class Module(Protocol):
    """A torch.nn.Module, or anything else with its state_dict() method."""

    def state_dict(self) -> StateDict: ...


Model: TypeAlias = Module | Callable[[], StateDict] | StateDict


class Look:
    """A model's tensors, and where each one is, at one moment."""

    def __init__(self, state: StateDict) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(
                f"a {type(state).__name__} is no state_dict: give one, a module, or a function "
                "that returns one"
            )
        self.state = state
        self.tensors: dict[str, Any] = dict(state)
        self.boxes = {}
        for name, value in state.items():
            if isinstance(value, Shard):
                self.tensors[name] = value.tensor
                self.boxes[name] = tuple(value.whole), tuple(value.start)
        self.places = dict(zip(self.tensors, map(place_of, self.tensors.values()), strict=True))


class Source:
    """What the program gave as a model."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._owners: Owners | None = None

    def look(self) -> Look:
        model: Any = self.model
        if isinstance(model, Mapping):
            look = Look(model)
            if not self._owners or not self._owners.are_of(look.tensors):
                self._owners = Owners(look.tensors)
            self._owners.check()
            return look
        if hasattr(model, "state_dict"):
            return Look(model.state_dict())
        return Look(model() if callable(model) else model)

    def check_fillable(self, look: Look) -> None:
        """`look` keeps its tensors alive, so a second copy of one is bound to lie elsewhere."""
        again = self.look().tensors
        with lock:  # which keeps guarded storages where they are
            copied = [n for n, t in look.tensors.items() if place_of(again.get(n)) != place_of(t)]
        if copied:
            raise Error(
                Status.INVALID,
                f"tensor {copied[0]!r}: the state_dict has a new copy of it each time, so an "
                "update would not reach the model; give the tensors that the model computes with",
            )

    def served(self, look: Look) -> Any:
        """The object to compute with: the one that was given, unless that is only a function."""
        is_function = not isinstance(self.model, Mapping) and not hasattr(self.model, "state_dict")
        return look.state if is_function else self.model


def _block(name: str, value: Tensor | Shard, export: Export) -> Any:
    block = c.Block(c.encode(name))
    c.check(lib.covey_block_from_tensor(ctypes.byref(export.managed), ctypes.byref(block)))
    if isinstance(value, Shard):
        dims = block.layout.dims
        if not len(value.whole) == len(value.start) == dims:
            raise Error(Status.INVALID, f"`whole` and `start` must each have {dims} numbers")
        scales = [1] * (dims - 1) + [export.values_per_element]
        for i in range(dims):
            block.whole[i] = c.unsigned(value.whole[i] * scales[i], "a length", 63)
            block.start[i] = c.unsigned(value.start[i] * scales[i], "a start", 63)
    return block


class Set(Resource):
    """A covey_tensors over the tensors of one look. It keeps them alive until it is released."""

    def __init__(
        self, parent: Resource, transport: int, look: Look, evict: Evictor, *, filled: bool
    ) -> None:
        """Needs the lock."""
        self.look: Look | None = look
        self.gpus: set[Gpu] = set()
        exports, blocks = [], []
        for name, value in look.state.items():
            try:
                exports.append(Export(look.tensors[name]))
                if filled and exports[-1].read_only:
                    raise Error(Status.DENIED, "it is read-only, so nothing may be written to it")
                blocks.append(_block(name, value, exports[-1]))
            except (Error, TypeError, BufferError) as cause:
                status = cause.status if isinstance(cause, Error) else Status.INVALID
                message = cause.message if isinstance(cause, Error) else cause
                raise Error(status, f"tensor {name!r}: {message}") from cause
        # Another thread may have moved a storage between the look and the lock.
        look.places = {name: export.place for name, export in zip(look.state, exports, strict=True)}
        self.changes = change_count(look.tensors.values())  # as of the latest update's start
        claim = Claim(exports, evict)
        released = expect(claim.release)
        options = c.options(c.TensorsOptions, access=c.READ, release=POST, release_arg=released)
        try:
            address = c.create(
                lib.covey_tensors_create, transport, c.array(c.Block, blocks), len(blocks), options
            )
        except Error:
            forget(released)
            claim.release()
            raise
        super().__init__(parent, address)
        self._gpu_buffers: set[int] = set()
        for index, export in enumerate(exports):
            buffer = c.Block.from_address(lib.covey_tensors_block(address, index)).buffer
            if not buffer:
                continue
            device = c.Handle.from_address(lib.covey_buffer_handle(buffer)).device
            self.gpus |= gpus_of(export.tensor, device)
            if device != c.HOST:
                self._gpu_buffers.add(buffer)

    def has(self, look: Look) -> bool:
        """Whether its memory is still the model's. Needs the lock."""
        return (
            self.look is not None
            and (self.look.places, self.look.boxes) == (look.places, look.boxes)
            and not any(map(lib.covey_buffer_check, self._gpu_buffers))
        )

    def drop(self) -> Future[None]:
        """Ends once no peer reads the memory. Needs the lock."""
        self.look = None
        return Future(lib.covey_tensors_drop, (self._take(), 0), nothing)

    def _discard(self) -> None:
        self.look = None
        lib.covey_tensors_release(self._take())
