"""How the ranks that have a training state divide it, and find what another rank has already."""

from collections.abc import Mapping

import torch

from ._arguments import stream_on
from ._array import borrow
from ._context import Context


def part_of(tensors: Mapping[str, torch.Tensor], part: int, parts: int) -> dict[str, torch.Tensor]:
    """One of `parts` of about equal size. Tied names stay together."""
    loads = [0] * parts
    owners: dict[int, int] = {}
    for name in sorted(tensors, key=lambda name: (-tensors[name].nbytes, name)):
        if id(tensors[name]) not in owners:
            owners[id(tensors[name])] = lightest = loads.index(min(loads))
            loads[lightest] += tensors[name].nbytes
    return {name: tensor for name, tensor in tensors.items() if owners[id(tensor)] == part}


def frozen_among(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Those that are not trained, and so will probably be the same some steps later."""
    return {name: tensor for name, tensor in tensors.items() if not tensor.requires_grad}


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).detach()


def fingerprints(context: Context, tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Equal ones stand for equal dtypes, shapes and values. Any thread may ask for them."""
    views = [borrow(context._core, name, as_real(each), None) for name, each in tensors.items()]
    digests = context._core.digests(views, stream_on(context.device(), None))
    return {
        name: f"{tensor.dtype}{list(tensor.shape)}{digest:x}"
        for (name, tensor), digest in zip(tensors.items(), digests, strict=True)
    }
