"""Finds a PyTorch module's tensors, and names them as its plain state dict does."""

import functools
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from ._core import UNSAVED
from ._dtensors import is_dtensor, local_of
from ._errors import ArgumentError

# The attributes under which torch.compile, activation checkpointing and FSDP keep what they wrap.
_WRAPPER_FIELDS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


class Wrapper(nn.Module):
    """The base of repliq's own wrapper, which keeps what it wraps as `module`."""


_DATA_PARALLEL = (Wrapper, nn.parallel.DistributedDataParallel, nn.DataParallel)


def unwrapped(module: nn.Module) -> nn.Module:
    is_wrapper = isinstance(module, Wrapper | nn.parallel.DistributedDataParallel)
    return module.get_submodule("module") if is_wrapper else module


class ModuleTensors:
    """A module's parameters and buffers, less those that `ignore` names or lies above."""

    def __init__(
        self,
        module: nn.Module,
        ignore: Iterable[str],
        *,
        to_fill: bool = False,
        in_shards: bool = False,
    ) -> None:
        """One that is `to_fill` may have meta tensors, and one taken `in_shards` DTensors."""
        self._in_shards = in_shards
        self._to_fill = to_fill
        self._module = module
        self._ignored = {ignore} if isinstance(ignore, str) else set(ignore)
        asked = set(self._ignored)
        self._ignored.update(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        self._matched: set[str] = set()
        self._names: dict[str, str | None] = {}
        self._paths_in_data_parallel = {
            ".".join([*_parts_of(path), "module"])
            for path, child in module.named_modules(remove_duplicate=False)
            if isinstance(child, _DATA_PARALLEL)
        }
        self.find()
        for name in sorted(asked - self._matched):
            raise ArgumentError(f"cannot ignore {name!r}: the module has no such tensor or part")

    def find(self) -> dict[str, torch.Tensor]:
        """As they are now. Those outside the state dict have names that no checkpoint takes."""
        # First, as it makes FSDP put its shards back in place of gathered parameters.
        state = self._module.state_dict(keep_vars=True)
        own = {}
        for path, child in self._module.named_modules(remove_duplicate=False):
            prefix = path + "." if path else ""
            for field, tensor in (*child._parameters.items(), *child._buffers.items()):
                if tensor is not None:
                    own[prefix + field] = tensor
            # A scripted module leaves these out of its state dict.
            if isinstance(child, torch.jit.ScriptModule) and hasattr(child, "_packed_params"):
                self._refuse(prefix + "_packed_params", "it is packed for quantized kernels")

        found = {}
        left_out = self._left_out(own.items())
        identities = {id(tensor) for tensor in own.values()}
        own_memory = _Memory(own.values())
        for key, value in state.items():
            if (name := self.name_of(key)) is None or key.endswith("_extra_state"):
                continue
            if id(value) in left_out:
                continue
            if id(value) in identities or own_memory.has(value):  # A hook may give out a view.
                found[name] = value
            elif _has_tensors(value):
                self._refuse(key, "the state dict has it, but not as a parameter or a buffer")

        saved = {id(tensor) for tensor in found.values()}
        saved_memory = _Memory(list(found.values()))
        for key, tensor in own.items():
            if id(tensor) in saved or id(tensor) in left_out or (name := self.name_of(key)) is None:
                continue
            if not saved_memory.has(tensor):
                found[UNSAVED + name] = tensor if self._to_fill else without_repeats(tensor)
        for name, tensor in found.items():
            awaits_memory = self._to_fill and tensor.is_meta and not nn.parameter.is_lazy(tensor)
            if is_dtensor(tensor) and not self._in_shards:
                self._refuse(name.removeprefix(UNSAVED), "it is a DTensor, which only `lend` takes")
            if not awaits_memory and not has_plain_memory(local_of(tensor)):
                self._refuse(name.removeprefix(UNSAVED), "it has no plain memory of its own")
        return found

    def parameters(self) -> dict[str, nn.Parameter]:
        """A tied one is here once."""
        left_out = self._left_out(self._module.named_parameters(remove_duplicate=False))
        return {
            name: parameter
            for key, parameter in self._module.named_parameters()
            if id(parameter) not in left_out and (name := self.name_of(key)) is not None
        }

    def buffers(self) -> dict[str, torch.Tensor]:
        named = list(self._module.named_buffers(remove_duplicate=False))
        left_out = self._left_out(named)
        return {
            name: without_repeats(buffer)
            for key, buffer in named
            if id(buffer) not in left_out and (name := self.name_of(key)) is not None
        }

    def ignored_ids(self) -> set[int]:
        parameters = self._module.named_parameters(remove_duplicate=False)
        return self._left_out([*parameters, *self._module.named_buffers(remove_duplicate=False)])

    def _left_out(self, named: Iterable[tuple[str, torch.Tensor]]) -> set[int]:
        """A tied tensor that is ignored under one name is so under all."""
        if not self._ignored:
            return set()
        return {id(tensor) for key, tensor in named if self.name_of(key) is None}

    def name_of(self, key: str) -> str | None:
        """Without what wrappers add to it. None if it is to be ignored."""
        if key not in self._names:
            parts = _parts_of(key)
            kept = [
                part
                for count, part in enumerate(parts, 1)
                if ".".join(parts[:count]) not in self._paths_in_data_parallel
            ]
            matches = self._ignored & {".".join(kept[: count + 1]) for count in range(len(kept))}
            self._matched |= matches
            self._names[key] = None if matches else ".".join(kept)
        return self._names[key]

    def _refuse(self, key: str, reason: str) -> None:
        if (name := self.name_of(key)) is not None:
            raise ArgumentError(
                f"cannot {'fill' if self._to_fill else 'lend'} {name!r}: {reason}. To replicate "
                "the module without it, name it or a part above it in `ignore`"
            )


def _parts_of(path: str) -> list[str]:
    return [part for part in path.split(".") if part and part not in _WRAPPER_FIELDS]


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """False for sparse, quantized, meta and lazy tensors, and for wrappers such as DTensor."""
    if tensor.layout != torch.strided or tensor.is_quantized or nn.parameter.is_lazy(tensor):
        return False
    if tensor.is_nested:
        return False
    try:
        return tensor.numel() == 0 or tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:  # It has outlived a transform of torch.func, or a CUDA graph's run.
        return False


def is_writable(tensor: torch.Tensor) -> bool:
    """Whether each of its elements has memory of its own."""
    return has_plain_memory(tensor) and without_repeats(tensor).shape == tensor.shape


def count_aliases(tensor: torch.Tensor) -> int:
    """How many other tensors have the same storage."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)) - 2


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """An expanded tensor's own elements, each once."""
    if not (tensor.is_meta or has_plain_memory(tensor)) or 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


class _Memory:
    """The bytes of some tensors. They are looked at only if a question comes."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors = tensors

    @functools.cached_property
    def _by_storage(self) -> dict[int, list[torch.Tensor]]:
        found: dict[int, list[torch.Tensor]] = {}
        for tensor in filter(has_plain_memory, self._tensors):
            found.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
        return found

    def has(self, value: object) -> bool:
        """Whether it is a tensor that lies within one of them."""
        if not isinstance(value, torch.Tensor) or not has_plain_memory(value):
            return False
        return any(
            whole.is_set_to(value)
            or (
                whole.is_contiguous()
                and whole.data_ptr() <= value.data_ptr()
                and bounds_in_storage(value)[1] <= bounds_in_storage(whole)[1]
            )
            for whole in self._by_storage.get(value.untyped_storage().data_ptr(), [])
        )


def bounds_in_storage(tensor: torch.Tensor) -> tuple[int, int]:
    """Its first byte, and the one after its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    span = sum((count - 1) * stride for count, stride in steps) + 1 if tensor.numel() else 0
    first = int(tensor.storage_offset())
    return first * tensor.element_size(), (first + span) * tensor.element_size()


def _has_tensors(value: object) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_has_tensors, value))
    return isinstance(value, torch.Tensor | torch.ScriptObject)
