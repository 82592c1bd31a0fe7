"""Boxes of arrays, for writers and readers that hold less than the whole."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from . import _core
from ._arguments import DTypeLike, StreamLike, to_dtype, to_name, to_names, to_shape
from ._array import ArrayLike, borrow
from ._errors import ArgumentError

Box = slice | tuple[slice, ...]
"""A range for each of an array's first dimensions, such as `numpy.s_[0:4, 8:]`."""


@dataclass(frozen=True)
class Shard:
    """The values of one box of a larger array. A rank may have any number under one name."""

    name: str
    value: ArrayLike
    whole: Sequence[int]
    """The shape of the larger array."""
    start: Sequence[int]
    """Where in it `value` starts."""


def borrow_shards(
    context: _core.Context,
    shards: Iterable[Shard],
    stream: StreamLike,
    device: _core.Device | None = None,
    to_write: bool = False,
) -> list[_core.Shard]:
    borrowed = []
    for shard in shards:
        if not isinstance(shard, Shard):
            raise ArgumentError(f"expected a Shard, not {type(shard).__name__}")
        value = borrow(context, shard.name, shard.value, stream, device, to_write)
        borrowed.append(
            _core.Shard(shard.name, value, to_shape(shard.whole), to_shape(shard.start))
        )
    return borrowed


def to_box(box: Box, array: _core.ArrayInfo) -> _core.Box:
    """Unlike an index, a box that reaches past the array is an error."""
    ranges = box if isinstance(box, tuple) else (box,)
    is_plain = all(isinstance(each, slice) and each.step in (None, 1) for each in ranges)
    if not is_plain or len(ranges) > len(array.shape):
        raise ArgumentError(
            f"{box!r} is no box of array {array.name!r}, whose shape is {array.shape}; give at "
            "most one slice for each dimension, with no step"
        )

    def position(index: int | None, default: int, extent: int) -> int:
        index = default if index is None else operator.index(index)
        return index + extent if index < 0 else index

    start, shape = [0] * len(array.shape), array.shape
    for dim, each in enumerate(ranges):
        start[dim] = position(each.start, 0, shape[dim])
        shape[dim] = position(each.stop, shape[dim], shape[dim]) - start[dim]
    return _core.Box(start, shape)


def commit_options(
    dtype: DTypeLike, keep_dtype: Iterable[str], metadata: Mapping[str, str] | None
) -> _core.CommitOptions:
    entries = {
        to_name(key, "a key of metadata"): to_name(value, "a value of metadata")
        for key, value in (metadata or {}).items()
    }
    return _core.CommitOptions(
        None if dtype is None else to_dtype(dtype), to_names(keep_dtype), entries
    )
