"""The boxes that a rank has of PyTorch's distributed tensors."""

import itertools
import sys
from collections.abc import Mapping
from typing import Any

import torch

from ._errors import ArgumentError
from ._same_version import Gather
from ._shards import Shard

# Indices along one dimension of the whole tensor, in the order in which a rank holds them.
_Ranges = list[range]


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_of(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def _chunk(ranges: _Ranges, count: int, index: int) -> _Ranges:
    """As torch.chunk, whose last chunks may be short or empty."""
    size = -(-sum(map(len, ranges)) // count)
    taken, skip = [], index * size
    for each in ranges:
        taken.append(each[skip : skip + size])
        size -= len(taken[-1])
        skip = max(0, skip - len(each))
    return [each for each in taken if each]


def _order_of_splits(tensor: Any) -> list[int]:
    """The mesh's axes. A strided shard says by its own factor what came before it."""
    axes = list(range(tensor.device_mesh.ndim))
    if any(hasattr(placement, "split_factor") for placement in tensor.placements):
        return axes
    stated = getattr(tensor._spec, "shard_order", None) or ()
    return list(dict.fromkeys([*(axis for entry in stated for axis in entry.mesh_dims), *axes]))


def _own_ranges(name: str, tensor: Any, coordinate: list[int]) -> list[_Ranges]:
    by_dim = [[range(extent)] for extent in tensor.shape]
    for axis in _order_of_splits(tensor):
        placement = tensor.placements[axis]
        count, index = tensor.device_mesh.shape[axis], coordinate[axis]
        if placement.is_replicate():
            continue
        if type(placement).__name__ not in ("Shard", "_StridedShard"):
            raise ArgumentError(
                f"cannot lend {name!r}: its placement {placement!r} is neither Shard nor "
                "Replicate, so no rank has its values; redistribute it first"
            )
        # A strided shard takes its chunk of each of several pieces.
        pieces = getattr(placement, "split_factor", 1)
        by_dim[placement.dim] = [
            taken
            for piece in range(pieces)
            for taken in _chunk(_chunk(by_dim[placement.dim], pieces, piece), count, index)
        ]
    return by_dim


def shards_of(name: str, tensor: Any) -> list[Shard]:
    """Views of this rank's memory. A plain tensor is one box, of which every rank has a replica."""
    local, origin = local_of(tensor).detach(), [0] * tensor.ndim
    if not is_dtensor(tensor):
        return [Shard(name, local, tensor.shape, origin)]
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return []
    by_dim = _own_ranges(name, tensor, coordinate)
    shape = torch.Size(sum(map(len, ranges)) for ranges in by_dim)
    if shape.numel() == local.numel() == 0:
        return [Shard(name, local.new_empty(shape), tensor.shape, origin)]
    if shape != local.shape:
        raise ArgumentError(
            f"cannot lend {name!r}: its placements give this rank a part of shape {list(shape)}, "
            f"but it has one of shape {list(local.shape)}"
        )
    shards = [(local, origin)]
    for dim, ranges in enumerate(by_dim):
        offsets = list(itertools.accumulate(map(len, ranges), initial=0))
        shards = [
            (view.narrow(dim, offset, len(each)), [*start[:dim], each.start, *start[dim + 1 :]])
            for view, start in shards
            for each, offset in zip(ranges, offsets, strict=False)
        ]
    return [Shard(name, view, tensor.shape, start) for view, start in shards]


def gather_over(groups: list[Any]) -> Gather:
    """Among the ranks of process groups that are the axes of one grid."""

    def gather(value: object) -> list[Any]:
        values = [value]
        for group in groups:
            parts: list[Any] = [None] * group.size()
            torch.distributed.all_gather_object(parts, values, group=group)
            values = [each for part in parts for each in part]
        return values

    return gather


def gather_over_mesh(tensors: Mapping[str, Any]) -> Gather:
    """Among the ranks of the largest mesh that this rank is in, of those of the tensors."""
    meshes = (tensor.device_mesh for tensor in tensors.values() if is_dtensor(tensor))
    own = (mesh for mesh in meshes if mesh.get_coordinate() is not None)
    mesh = max(own, key=lambda each: int(each.size()), default=None)
    return gather_over([] if mesh is None else mesh.get_all_groups())
