"""Decides where each of a module's tensors is to come from, before anything is read."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from . import _transformers
from ._arguments import to_dtype
from ._computed import compute, plain_attributes
from ._core import UNSAVED
from ._errors import ArgumentError, NotFoundError
from ._matching import match
from ._module_tensors import ModuleTensors, bounds_in_storage, without_repeats
from ._reports import ArrayInfo
from ._sources import CONVERTIBLE, FLOATS, INTEGERS, Source, Spelling

Rename = Callable[[str], str | None]


@dataclasses.dataclass
class Weight:
    """One of the module's tensors, under all its names, and what is stored for it."""

    tensor: torch.Tensor
    names: list[str] = dataclasses.field(default_factory=list)
    sources: list[Source] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0].removeprefix(UNSAVED)

    @property
    def dtype(self) -> str:
        return to_dtype(self.tensor.dtype).name


class FillPlan:
    def __init__(
        self,
        module: nn.Module,
        stored: Mapping[str, ArrayInfo],
        ignore: Iterable[str],
        rename: Rename | None,
        is_checkpoint: bool,
    ) -> None:
        """Raises unless every tensor can be filled."""
        self.module = module
        self.stored = stored
        self.found = ModuleTensors(module, ignore, to_fill=True)
        # By its id, a tensor of the module's whose place another is to take.
        self.replaced: dict[int, torch.Tensor] = {}
        self._tensors = self.found.find()
        self._require_no_stray_tensor()
        if is_checkpoint:
            self._widen_where_declared()
        weights = self._match(_spell(stored, rename), is_checkpoint)

        read = [weight for weight in weights if weight.sources]
        for weight in read:
            _require_fit(weight)
        self.clusters = list(_cluster_by_overlap(read))
        used = {name for weight in read for source in weight.sources for name in source.arrays}
        self.unused = [name for name in stored if name not in used and not name.startswith(UNSAVED)]
        self.converted = [w.name for w in read if w.sources[0].dtype != w.dtype]
        self.unread = self._find_values([weight for weight in weights if not weight.sources])
        self.computed = [weight.name for weight, _ in self.unread if weight.tensor.is_meta]

    def _require_no_stray_tensor(self) -> None:
        known = set(map(storage_of, [*self.module.parameters(), *self.module.buffers()]))
        for path, child in self.module.named_modules():
            for field, value in plain_attributes(child).items():
                # One with a history is derived anew for each pass, as by weight_norm.
                strays = (
                    isinstance(t, torch.Tensor)
                    and t.is_meta
                    and not t.grad_fn
                    and storage_of(t) not in known
                    for t in tree_leaves(value)
                )
                if any(strays) and (name := self.found.name_of(f"{path}.{field}")) is not None:
                    raise NotFoundError(
                        f"cannot fill {name!r}: it is on the meta device, and neither a parameter "
                        "nor a buffer. Give it its value first"
                    )

    def _widen_where_declared(self) -> None:
        for name, tensor in self._tensors.items():
            is_declared = _transformers.needs_float32(self.module, name, tensor.dtype)
            if is_declared and not name.startswith(UNSAVED):
                wide = torch.empty_like(tensor, dtype=torch.float32, device="meta")
                if isinstance(tensor, nn.Parameter):
                    wide = nn.Parameter(wide, tensor.requires_grad)
                self.replaced.setdefault(id(tensor), wide)

    def _match(self, plain: Spelling, is_checkpoint: bool) -> list[Weight]:
        translated = _transformers.translations(self.module, plain, self._tensors)
        sources = match(
            self._tensors, [*translated, plain] if is_checkpoint else [plain, *translated]
        )
        by_view: dict[object, Weight] = {}
        by_name = {}
        for name, own in self._tensors.items():
            tensor = self.replaced.get(id(own), own)
            view = (storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride())
            weight = by_name[name] = by_view.setdefault((view, tensor.dtype), Weight(tensor))
            weight.names.append(name)
            source = sources.get(name)
            # An unsaved buffer of another size is a cache that has grown.
            if source is not None and (not name.startswith(UNSAVED) or _fits(source, tensor)):
                weight.sources.append(source)

        for pair in _transformers.declared_ties(self.module):
            tied = [by_name[name] for name in pair if name in by_name]
            if len(tied) == 2 and tied[0].tensor.shape == tied[1].tensor.shape:
                lacking, other = sorted(tied, key=lambda weight: len(weight.sources))
                if other.sources and not lacking.sources:
                    self.replaced[id(lacking.tensor)] = other.tensor
        return [weight for weight in by_view.values() if id(weight.tensor) not in self.replaced]

    def _find_values(self, weights: list[Weight]) -> list[tuple[Weight, torch.Tensor]]:
        """For the weights that are not stored."""
        optional = [
            weight.tensor
            for weight in weights
            if all(name.startswith(UNSAVED) for name in weight.names)
            or weight.name.endswith("num_batches_tracked")
            or _transformers.may_be_missing(self.module, weight.name)
        ]
        values = compute(self.module, [tensor for tensor in optional if tensor.is_meta])
        values.update((id(tensor), tensor.detach()) for tensor in optional if not tensor.is_meta)
        if unfilled := [weight.name for weight in weights if id(weight.tensor) not in values]:
            left_over = f" Left over are {name_some(self.unused)}." if self.unused else ""
            raise NotFoundError(
                f"cannot fill {name_some(unfilled)}: neither stored, nor computed by the module's "
                f"own initializer. Name in `ignore` what you will fill yourself.{left_over}"
            )
        return [(weight, values[id(weight.tensor)]) for weight in weights]


def name_some(names: list[str]) -> str:
    most = 20
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest


def storage_of(tensor: torch.Tensor) -> int | None:
    return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else None


def _spell(stored: Mapping[str, ArrayInfo], rename: Rename | None) -> Spelling:
    spelling: dict[str, Source] = {}
    for name, info in stored.items():
        mark = UNSAVED if name.startswith(UNSAVED) else ""
        new = name.removeprefix(mark) if rename is None else rename(name.removeprefix(mark))
        if new is None:
            continue
        if mark + new in spelling:
            raise ArgumentError(
                f"`rename` calls both {spelling[mark + new]} and array {name!r} {new!r}; return "
                "None for the one to leave out"
            )
        spelling[mark + new] = Source((name,), info.dtype, info.shape)
    return spelling


def _fits(source: Source, tensor: torch.Tensor) -> bool:
    return source.shape == without_repeats(tensor).shape


def _require_fit(weight: Weight) -> None:
    tensor = weight.tensor
    # Integers or 8-bit floats in place of a parameter are quantized, and need their scales.
    allowed = FLOATS if isinstance(tensor, nn.Parameter) else FLOATS + INTEGERS
    for source in weight.sources:
        converts = CONVERTIBLE.get(source.dtype) in allowed and tensor.dtype in allowed
        if not (converts or source.dtype == weight.dtype) or not _fits(source, tensor):
            raise ArgumentError(
                f"cannot fill {weight.name!r}, which is {weight.dtype}{list(tensor.shape)}, from "
                f"{source}, which is {source.dtype}{list(source.shape)}"
            )


def _cluster_by_overlap(weights: list[Weight]) -> Iterator[list[Weight]]:
    cluster: list[Weight] = []
    reach = (0, 0)
    places = [(storage_of(w.tensor) or 0, *bounds_in_storage(w.tensor), w) for w in weights]
    for storage, begin, end, weight in sorted(places, key=lambda place: place[:2]):
        if cluster and (storage, begin) >= reach:
            yield cluster
            cluster = []
        cluster.append(weight)
        reach = max(reach, (storage, end))
    if cluster:
        yield cluster
