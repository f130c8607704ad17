"""Finds the modules that a state_dict came from, to notice when they move on without it."""

import bisect
import gc
import itertools
import operator
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from ._dtensor import dtensor_types
from ._errors import Error, Status
from ._torch import has_own_memory, is_torch


def _all_modules() -> list[Any]:
    """Every torch.nn.Module of the process.

    This is one chain of iterators that are written in C, so no other thread runs meanwhile. One
    that did could fail on finding a second reference to a tuple that it is still building.
    """
    kinds, unseen = set(), [sys.modules["torch"].nn.Module]
    while unseen:
        kinds.add(kind := unseen.pop())
        unseen += type.__subclasses__(kind)
    objects, again = itertools.tee(
        itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()]))
    )
    is_module = map(set(map(id, kinds)).__contains__, map(id, map(type, again)))
    frozen = gc.get_freeze_count()  # inference engines freeze their heap, which hides it
    gc.unfreeze()
    modules = list(itertools.compress(objects, is_module))
    if frozen:
        gc.freeze()
    return modules


class _Place(NamedTuple):
    """A block that starts `offset` bytes into a module's parameter or buffer."""

    block: int
    offset: int
    module: weakref.ref[Any]
    table: str
    key: str


class Owners:
    """The modules whose parameters and buffers are the tensors of a state_dict.

    A state_dict does not refer to its module. After `model.to(...)` or `p.data = ...` it still has
    the old memory, which the model no longer uses, and nothing in the dictionary shows that.
    """

    def __init__(self, tensors: Sequence[object], addresses: Sequence[int]) -> None:
        self._tensors = tensors
        self._places: list[_Place] = []
        self._sharded: list[weakref.ref[Any]] = []  # the FSDP2 modules around those places
        modules = _all_modules() if any(map(is_torch, tensors)) else []
        if not modules:
            return
        blocks = sorted(range(len(addresses)), key=addresses.__getitem__)
        starts = sorted(addresses)
        for module, table in itertools.product(modules, ("_parameters", "_buffers")):
            for key, held in list(_table(module, table).items()):
                # A tensor that starts inside `held` is that parameter, or a slice of it.
                address, size = _extent(held)
                at = bisect.bisect_left(starts, address)
                if address and at < len(starts) and starts[at] < address + size:
                    self._places.append(
                        _Place(blocks[at], starts[at] - address, weakref.ref(module), table, key)
                    )
        if fsdp := getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None):
            owners = {id(place.module()) for place in self._places}
            self._sharded = [
                weakref.ref(module)
                for module in modules
                if isinstance(module, fsdp) and not owners.isdisjoint(map(id, module.modules()))
            ]

    def are_of(self, tensors: Sequence[object]) -> bool:
        return len(tensors) == len(self._tensors) and all(map(operator.is_, tensors, self._tensors))

    def check(self, names: Sequence[str], addresses: Sequence[int]) -> None:
        if self._first_left(addresses) is None:
            return
        # After a forward pass FSDP2 may compute with gathered copies, which a sync would miss.
        for reference in self._sharded:
            if (module := reference()) is not None:
                module.reshard()
        if (block := self._first_left(addresses)) is not None:
            raise Error(
                Status.STALE,
                f"tensor {names[block]!r}: its module has other memory now than the state_dict "
                "that was given; give Covey the module itself, and it follows such changes",
            )

    def _first_left(self, addresses: Sequence[int]) -> int | None:
        for block, offset, module, table, key in self._places:
            owner = module()
            held = None if owner is None else owner.__dict__[table].get(key)
            if held is not None and _address(held) != addresses[block] - offset:
                return block
        return None


def _table(module: object, name: str) -> dict[str, Any]:
    """Empty for a module that is being built or is compiled by TorchScript."""
    table = getattr(module, "__dict__", {}).get(name)
    return table if isinstance(table, dict) else {}


def _local(tensor: Any) -> Any:
    if not isinstance(tensor, dtensor_types()):
        return tensor
    with sys.modules["torch"].no_grad():
        return tensor.to_local()


def _address(tensor: Any) -> int:
    try:
        return int(_local(tensor).data_ptr())
    except (RuntimeError, ValueError):  # it has no memory of its own
        return 0


def _extent(tensor: Any) -> tuple[int, int]:
    tensor = _local(tensor)
    plain = is_torch(tensor) and has_own_memory(tensor)
    return (tensor.data_ptr(), tensor.nbytes) if plain else (0, 0)
