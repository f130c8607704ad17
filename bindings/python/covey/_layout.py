"""Learns where a model keeps each published tensor, by watching its own loader."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ._hub import TensorInfo
from ._state import Shard

Loader: TypeAlias = Callable[[Iterable[tuple[str, Any]]], object]


def record_layout(
    load_weights: Loader, catalog: Mapping[str, TensorInfo]
) -> dict[str, list[Shard]]:
    """Runs a PyTorch loader on (name, tensor) pairs that have no data, and notes its copies.

    The result is for Hub.subscriber(). A loader that does more with a tensor than take views of it
    and copy them is refused, with the tensor's name.
    """
    from ._recorder import Recorder

    return Recorder().record(load_weights, catalog)


class Axis(NamedTuple):
    """One dimension of a copy, with its strides in elements."""

    length: int
    source: int
    target: int


class Piece(NamedTuple):
    """A box of the source, and where its elements go in the target's storage."""

    start: list[int]
    shape: list[int]
    offset: int
    strides: list[int]


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """The same copy with the fewest axes, from the narrowest stride in the source."""
    result: list[Axis] = []
    for axis in sorted((each for each in axes if each.length > 1), key=lambda each: each.source):
        last = result[-1] if result else None
        if last and axis[1:] == (last.length * last.source, last.length * last.target):
            result[-1] = last._replace(length=last.length * axis.length)
        else:
            result.append(axis)
    return result


def pieces(whole: Sequence[int], source: int, target: int, axes: list[Axis]) -> Iterator[Piece]:
    """Cuts a copy from any view of a row-major tensor into boxes. Offsets are in elements."""
    steps, start, rest = [1] * len(whole), [0] * len(whole), source
    for dimension in reversed(range(len(whole))):
        rest, start[dimension] = divmod(rest, whole[dimension])
        if dimension:
            steps[dimension - 1] = steps[dimension] * whole[dimension]
    free = {step: d for d, step in enumerate(steps) if whole[d] > 1}
    shape, strides = [1] * len(whole), [1] * len(whole)

    for at, axis in enumerate(axes):
        along = free.pop(axis.source, None)
        if along is not None and start[along] + axis.length <= whole[along]:
            shape[along], strides[along] = axis.length, axis.target
            continue
        # Each part is where it begins along this axis, and the axes that take this one's place.
        parts: Iterable[tuple[int, list[Axis]]]
        if along is None:  # it skips or repeats elements, as a view of every third head does
            parts = ((index, []) for index in range(axis.length))
        else:  # it runs on into later rows: the first row's rest, whole rows, and a last part
            row = whole[along]
            head = -start[along] % row
            rows, tail = divmod(axis.length - head, row)
            body = [axis._replace(length=row), Axis(rows, axis.source * row, axis.target * row)]
            parts = [
                (0, [axis._replace(length=head)]),
                (head, body),
                (axis.length - tail, [axis._replace(length=tail)]),
            ]
        for index, inner in parts:
            if all(each.length for each in inner):
                others = [*axes[:at], *(each for each in inner if each.length > 1), *axes[at + 1 :]]
                offsets = source + index * axis.source, target + index * axis.target
                yield from pieces(whole, *offsets, others)
        return
    yield Piece(start, shape, target, strides)
