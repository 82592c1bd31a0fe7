"""Fills new tensors as a plan says, and gives them to the module only at the very end."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from ._computed import plain_attributes
from ._context import Context
from ._errors import ArgumentError
from ._fill_plan import FillPlan, Weight, storage_of
from ._loan import device
from ._module_tensors import without_repeats
from ._snapshot import Snapshot
from ._sources import CONVERTIBLE, Source
from ._working_copy import WorkingCopy


class Filling:
    def __init__(self, context: Context, plan: FillPlan) -> None:
        """Allocates every tensor, and fills those that are not stored."""
        self.plan = plan
        self._context = context
        self._device = device(context)
        self._storages: dict[int | None, torch.UntypedStorage] = {}
        self._made: dict[int, torch.Tensor] = {}
        for cluster in plan.clusters:
            for weight in cluster:
                self._mirror(weight.tensor)
        for weight, value in plan.unread:
            target = self._target(weight)
            target.copy_(value[tuple(map(slice, target.shape))])

    def fill(self, pinned: Snapshot, clusters: Iterable[list[Weight]]) -> None:
        direct = {}
        for cluster in clusters:
            pairs = [(weight, source) for weight in cluster for source in weight.sources]
            if all(source.make is None and source.dtype == w.dtype for w, source in pairs):
                direct.update({source.arrays[0]: self._target(w) for w, source in pairs})
            else:
                self._fill_by_way_of_copies(pinned, pairs)
        WorkingCopy.lend(self._context, direct).pull(pinned)

    def assign(self) -> None:
        ignored = self.plan.found.ignored_ids()

        def is_filled(value: object) -> bool:
            if not isinstance(value, torch.Tensor) or id(value) in ignored:
                return False
            return id(value) in self.plan.replaced or storage_of(value) in self._storages

        places = [
            (child, field, value)
            for child in self.plan.module.modules()
            for field, value in (
                child._parameters | child._buffers | plain_attributes(child)
            ).items()
            if any(map(is_filled, tree_leaves(value)))
        ]
        for child, field, value in places:
            setattr(child, field, tree_map(lambda t: self._new(t) if is_filled(t) else t, value))

    def _fill_by_way_of_copies(self, pinned: Snapshot, pairs: list[tuple[Weight, Source]]) -> None:
        values = [self._read(pinned, source) for _, source in pairs]
        for (weight, source), value in zip(pairs, values, strict=True):
            if not _convert(self._target(weight), value, isinstance(weight.tensor, nn.Parameter)):
                raise ArgumentError(
                    f"cannot fill {weight.name!r}: {source} has values that {weight.dtype} cannot "
                    "hold"
                )
        # Each but the last may have been written over.
        for (weight, source), value in zip(pairs[:-1], values, strict=False):
            if not torch.equal(_bits(self._target(weight)), _bits(value.to(weight.tensor.dtype))):
                raise ArgumentError(
                    f"cannot fill {weight.name!r}: it is tied to another tensor, or overlaps one, "
                    f"and {source} differs from what is stored for that"
                )

    def _read(self, pinned: Snapshot, source: Source) -> torch.Tensor:
        infos = {name: self.plan.stored[name] for name in source.arrays}
        values = {
            name: torch.empty(info.shape, dtype=CONVERTIBLE[info.dtype], device=self._device)
            for name, info in infos.items()
        }
        WorkingCopy.lend(self._context, values).pull(pinned)
        return values[source.arrays[0]] if source.make is None else source.make(values)

    def _new(self, old: torch.Tensor) -> torch.Tensor:
        while id(old) in self.plan.replaced:
            old = self.plan.replaced[id(old)]
        if id(old) not in self._made:
            new = self._mirror(old)
            if isinstance(old, nn.Parameter):
                new = torch.Tensor._make_subclass(type(old), new, old.requires_grad)
            vars(new).update(vars(old))
            self._made[id(old)] = new
        return self._made[id(old)]

    def _target(self, weight: Weight) -> torch.Tensor:
        return without_repeats(self._mirror(weight.tensor))

    def _mirror(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same view of new memory on the device, so that strides and overlaps are kept."""
        key = storage_of(tensor)
        if key not in self._storages:
            size = tensor.untyped_storage().nbytes()
            block = torch.empty(size, dtype=torch.uint8, device=self._device)
            self._storages[key] = block.untyped_storage()
        view = torch.empty(0, dtype=tensor.dtype, device=self._device)
        return view.set_(
            self._storages[key], tensor.storage_offset(), tensor.shape, tensor.stride()
        )


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def _convert(target: torch.Tensor, value: torch.Tensor, is_parameter: bool) -> bool:
    """Says whether the values have survived. Floats may be rounded, and nothing else may change."""
    target.copy_(value)
    if not (target.is_floating_point() and value.is_floating_point()):
        has_same_signs = torch.equal(target.double() < 0, value.double() < 0)
        return has_same_signs and torch.equal(target.to(value.dtype), value)
    if not value.numel() or torch.finfo(target.dtype).max >= torch.finfo(value.dtype).max:
        return True
    # A mask has the least number of its dtype, which is as good as minus infinity.
    bounds = torch.stack(value.aminmax()) if is_parameter else value.max()
    return torch.equal(bounds.isinf(), bounds.to(target.dtype).isinf())
