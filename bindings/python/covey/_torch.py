"""What a PyTorch tensor can be that DLPack does not tell. Covey never imports PyTorch itself."""

import bisect
import gc
import itertools
import operator
import sys
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from ._errors import Error, Status


def is_torch(tensor: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


def has_own_memory(tensor: Any) -> bool:
    """False for a tensor whose values are kept elsewhere, or nowhere."""
    torch = sys.modules["torch"]
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not torch.nn.parameter.is_lazy(tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    )


def check_plain(tensor: Any) -> None:
    """Refuses a tensor whose bytes, read as its dtype, are not its values."""
    if not has_own_memory(tensor):
        raise Error(
            Status.INVALID,
            f"this {type(tensor).__name__} keeps no plain values of its own (it is a wrapper, or "
            "sparse, quantized, nested, lazy or on the meta device): give the plain tensors inside "
            "it, such as a DTensor's to_local() in a covey.Shard",
        )
    if tensor.is_neg() or tensor.is_conj():
        lazily, remedy = (
            ("negated", "resolve_neg") if tensor.is_neg() else ("conjugated", "resolve_conj")
        )
        raise Error(
            Status.INVALID,
            f"the tensor is lazily {lazily}, so its memory holds other values: use {remedy}()",
        )
    last = tensor.storage_offset() + sum(
        (length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if tensor.numel() and (last + 1) * tensor.element_size() > tensor.untyped_storage().nbytes():
        raise Error(
            Status.INVALID, "the tensor's storage has been freed or shrunk: load it back first"
        )


def mark_changed(tensors: Iterable[Any]) -> None:
    """Tells autograd of an in-place change, so that a backward pass over old values raises."""
    if torch := sys.modules.get("torch"):
        kind, increment = torch.Tensor, torch.autograd.graph.increment_version
        for tensor in tensors:
            if isinstance(tensor, kind) and not tensor.is_inference():
                increment(tensor)


def change_count(tensors: Iterable[Any]) -> int:
    """Rises with each in-place change that autograd knows of."""
    return sum(each._version for each in tensors if is_torch(each) and not each.is_inference())


def _all_modules() -> list[Any]:
    """Every torch.nn.Module of the process.

    This is one chain of iterators that are written in C, so no other thread runs meanwhile. One
    that did could fail on finding a second reference to a tuple that it is still building.
    """
    objects, again = itertools.tee(
        itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()]))
    )
    is_module = map(sys.modules["torch"].nn.Module.__subclasscheck__, map(type, again))
    frozen = gc.get_freeze_count()  # inference engines freeze their heap, which hides it
    gc.unfreeze()
    modules = list(itertools.compress(objects, is_module))
    if frozen:
        gc.freeze()
    return modules


# A tensor's name and its offset in a parameter or buffer; that one's module, table and key.
_Place = tuple[str, int, weakref.ref[Any], str, str]


class Owners:
    """The modules whose parameters and buffers are the tensors of a state_dict.

    A state_dict does not refer to its module. After `model.to(...)` or `p.data = ...` it still has
    the old memory, which the model no longer uses, and nothing in the dictionary shows that.
    """

    def __init__(self, tensors: Mapping[str, object]) -> None:
        self._tensors: dict[str, Any] = dict(tensors)
        self._places: list[_Place] = []
        starts = sorted((_address(tensor), name) for name, tensor in tensors.items())
        for module in _all_modules() if starts and starts[-1][0] else ():
            for table in ("_parameters", "_buffers"):
                for key, held in list(_table(module, table).items()):
                    # A tensor that starts inside `held` is that parameter, or a slice of it.
                    address = _address(held)
                    at = bisect.bisect_left(starts, (address, ""))
                    if address and at < len(starts) and starts[at][0] < address + held.nbytes:
                        start, name = starts[at]
                        self._places.append(
                            (name, start - address, weakref.ref(module), table, key)
                        )

    def are_of(self, tensors: Mapping[str, object]) -> bool:
        known = self._tensors
        return list(known) == list(tensors) and all(
            map(operator.is_, known.values(), tensors.values())
        )

    def check(self) -> None:
        for name, offset, module, table, key in self._places:
            owner = module()
            held = None if owner is None else owner.__dict__[table].get(key)
            if held is not None and not _has_address(held, self._tensors[name].data_ptr() - offset):
                raise Error(
                    Status.STALE,
                    f"tensor {name!r}: its module has other memory now than the state_dict that "
                    "was given; give Covey the module itself, and it follows such changes",
                )


def _table(module: object, name: str) -> dict[str, Any]:
    """Empty for a module that is being built or is compiled by TorchScript."""
    table = getattr(module, "__dict__", {}).get(name)
    return table if isinstance(table, dict) else {}


def _has_address(tensor: Any, address: int) -> bool:
    try:
        return bool(tensor.data_ptr() == address)
    except (RuntimeError, ValueError):  # it has no memory of its own
        return False


def _address(tensor: Any) -> int:
    return tensor.data_ptr() if is_torch(tensor) and has_own_memory(tensor) else 0
