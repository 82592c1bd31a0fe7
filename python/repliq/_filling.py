"""One rank's work in giving a module its tensors, which the module gets only at the very end."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import nn

from . import _transformers
from ._arguments import to_dtype
from ._computed import compute
from ._context import Context
from ._core import UNSAVED
from ._errors import ArgumentError, NotFoundError
from ._loan import device
from ._matching import match
from ._module_tensors import ModuleTensors, without_repeats
from ._reports import ArrayInfo
from ._snapshot import Snapshot
from ._working_copy import WorkingCopy

Rename = Callable[[str], str | None]

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_WHOLE = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_CONVERTIBLE = {to_dtype(dtype).name: dtype for dtype in _FLOATS + _WHOLE}


@dataclasses.dataclass
class Weight:
    """One of the module's tensors, under all its names, and the arrays that are stored for it."""

    tensor: torch.Tensor
    names: list[str] = dataclasses.field(default_factory=list)
    sources: list[str] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0].removeprefix(UNSAVED)


class Filling:
    def __init__(
        self,
        context: Context,
        module: nn.Module,
        stored: Mapping[str, ArrayInfo],
        ignore: Iterable[str],
        rename: Rename | None,
        is_checkpoint: bool,
    ) -> None:
        """Raises unless every tensor can be filled. Allocates them all, and reads nothing."""
        self._context = context
        self._module = module
        self._stored = stored
        self._device = device(context)
        self._storages: dict[int, torch.UntypedStorage] = {}
        # By its id, a tensor that is to become one with another.
        self._twins: dict[int, torch.Tensor] = {}

        found = ModuleTensors(module, ignore, to_fill=True)
        tensors = found.find()
        weights = self._match(tensors, rename, is_checkpoint)
        self.weights = [weight for weight in weights if weight.sources]
        for weight in self.weights:
            self._require_fit(weight)
        used = {source for weight in self.weights for source in weight.sources}
        self.unused = [name for name in stored if name not in used and not name.startswith(UNSAVED)]
        self.converted = [w.name for w in self.weights if self._stored_dtype(w) != w.tensor.dtype]

        rest = [weight for weight in weights if not weight.sources]
        values = self._find_values(rest)
        self.computed = [weight.name for weight in rest if weight.tensor.is_meta]
        self._require_no_stray_tensor(found, tensors.values())
        for weight in weights:
            self._mirror(weight.tensor)
        for weight in rest:
            target = without_repeats(self._mirror(weight.tensor))
            target.copy_(values[id(weight.tensor)][tuple(map(slice, target.shape))])

    def fill(self, pinned: Snapshot, weights: Iterable[Weight]) -> None:
        direct = {}
        for weight in weights:
            target = without_repeats(self._mirror(weight.tensor))
            if (dtype := self._stored_dtype(weight)) == target.dtype:
                direct.update(dict.fromkeys(weight.sources, target))
                continue
            value = torch.empty(target.shape, dtype=dtype, device=self._device)
            WorkingCopy.lend(self._context, dict.fromkeys(weight.sources, value)).pull(pinned)
            _convert(weight, target, value)
        WorkingCopy.lend(self._context, direct).pull(pinned)

    def assign(self) -> None:
        made: dict[int, torch.Tensor] = {}
        places = [
            (child, field, tensor)
            for child in self._module.modules()
            for field, tensor in (child._parameters | child._buffers | vars(child)).items()
            if isinstance(tensor, torch.Tensor) and self._is_mirrored(tensor)
        ]
        for child, field, tensor in places:
            old = self._twins.get(id(tensor), tensor)
            if id(old) not in made:
                new = self._mirror(old)
                if isinstance(old, nn.Parameter):
                    new = torch.Tensor._make_subclass(type(old), new, old.requires_grad)
                vars(new).update(vars(old))
                made[id(old)] = new
            setattr(child, field, made[id(old)])

    def _match(
        self, tensors: Mapping[str, torch.Tensor], rename: Rename | None, is_checkpoint: bool
    ) -> list[Weight]:
        plain = {name: name for name in self._stored}
        translated, rearranged = _transformers.translate(self._module, self._stored)
        spellings = [translated, plain] if is_checkpoint else [plain, translated]
        if rename is not None:
            spellings = [{name: new for name in self._stored if (new := rename(name)) is not None}]
        sources = match(tensors, spellings)

        by_view: dict[object, Weight] = {}
        by_name = {}
        for name, tensor in tensors.items():
            view = (_storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride())
            weight = by_name[name] = by_view.setdefault((view, tensor.dtype), Weight(tensor))
            weight.names.append(name)
            source = sources.get(name)
            if source in rearranged and rename is None and (is_checkpoint or source != name):
                raise ArgumentError(
                    f"cannot fill {name!r}: transformers rearranges array {source!r} as it loads "
                    "it. Load the model once with from_pretrained, and commit that"
                )
            # An unsaved buffer of another size is a cache that has grown.
            if source is not None and (not name.startswith(UNSAVED) or self._fits(source, tensor)):
                weight.sources.append(source)

        for pair in _transformers.declared_ties(self._module):
            tied = [by_name[name] for name in pair if name in by_name]
            if len(tied) == 2 and tied[0].tensor.shape == tied[1].tensor.shape:
                lacking, other = sorted(tied, key=lambda weight: len(weight.sources))
                if other.sources and not lacking.sources:
                    self._twins[id(lacking.tensor)] = other.tensor
        return [weight for weight in by_view.values() if id(weight.tensor) not in self._twins]

    def _fits(self, source: str, tensor: torch.Tensor) -> bool:
        return self._stored[source].shape == without_repeats(tensor).shape

    def _stored_dtype(self, weight: Weight) -> torch.dtype | None:
        name, own = self._stored[weight.sources[0]].dtype, weight.tensor.dtype
        return own if name == to_dtype(own).name else _CONVERTIBLE.get(name)

    def _require_fit(self, weight: Weight) -> None:
        tensor, dtype = weight.tensor, self._stored_dtype(weight)
        # Integers or 8-bit floats in place of a parameter are quantized, and need their scales.
        allowed = _FLOATS if isinstance(tensor, nn.Parameter) else _FLOATS + _WHOLE
        converts = dtype == tensor.dtype or (dtype in allowed and tensor.dtype in allowed)
        for source in weight.sources:
            if not converts or not self._fits(source, tensor):
                info = self._stored[source]
                raise ArgumentError(
                    f"cannot fill {weight.name!r}, which is {to_dtype(tensor.dtype).name}"
                    f"{list(tensor.shape)}, from array {source!r}, which is "
                    f"{info.dtype}{list(info.shape)}"
                )

    def _find_values(self, weights: list[Weight]) -> dict[int, torch.Tensor]:
        """For the weights that are not stored, by the ids of their tensors."""
        optional = [
            weight.tensor
            for weight in weights
            if all(name.startswith(UNSAVED) for name in weight.names)
            or weight.name.endswith("num_batches_tracked")
            or _transformers.may_be_missing(self._module, weight.name)
        ]
        values = compute(self._module, [tensor for tensor in optional if tensor.is_meta])
        values.update((id(tensor), tensor.detach()) for tensor in optional if not tensor.is_meta)
        if unfilled := [weight.name for weight in weights if id(weight.tensor) not in values]:
            left_over = f" Left over are {name_some(self.unused)}." if self.unused else ""
            raise NotFoundError(
                f"cannot fill {name_some(unfilled)}: neither stored, nor computed by the module's "
                f"own initializer. Name in `ignore` what you will fill yourself.{left_over}"
            )
        return values

    def _require_no_stray_tensor(self, found: ModuleTensors, tensors: Iterable[torch.Tensor]) -> None:
        known = set(map(_storage_of, tensors))
        for path, child in self._module.named_modules():
            for field, value in vars(child).items():
                # One with a history is derived anew for each pass, as by weight_norm.
                is_stray = isinstance(value, torch.Tensor) and value.is_meta and not value.grad_fn
                if not is_stray or _storage_of(value) in known:
                    continue
                if (name := found.name_of(f"{path}.{field}")) is not None:
                    raise NotFoundError(
                        f"cannot fill {name!r}: it is on the meta device, and neither a parameter "
                        "nor a buffer. Give it its value first"
                    )

    def _is_mirrored(self, tensor: torch.Tensor) -> bool:
        if id(tensor) in self._twins:
            return True
        return tensor.layout == torch.strided and _storage_of(tensor) in self._storages

    def _mirror(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same view of new memory on the device, so that strides and overlaps are kept."""
        key = _storage_of(tensor)
        if key not in self._storages:
            size = tensor.untyped_storage().nbytes()
            block = torch.empty(size, dtype=torch.uint8, device=self._device)
            self._storages[key] = block.untyped_storage()
        view = torch.empty(0, dtype=tensor.dtype, device=self._device)
        return view.set_(self._storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())


def name_some(names: list[str]) -> str:
    most = 20
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest


def _storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _convert(weight: Weight, target: torch.Tensor, value: torch.Tensor) -> None:
    """Floats may be rounded. A mask may overflow, but no parameter, and nothing else may change."""
    target.copy_(value)
    if not (target.is_floating_point() and value.is_floating_point()):
        is_faithful = torch.equal(target.to(value.dtype), value)
    elif isinstance(weight.tensor, nn.Parameter) and target.dtype == torch.float16 and value.numel():
        bounds = torch.stack(value.aminmax())
        is_faithful = torch.equal(bounds.isinf(), bounds.to(target.dtype).isinf())
    else:
        return
    if not is_faithful:
        raise ArgumentError(
            f"cannot fill {weight.name!r}: array {weight.sources[0]!r} has values that "
            f"{target.dtype} cannot hold"
        )
