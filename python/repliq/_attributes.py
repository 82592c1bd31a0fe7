"""Puts back what modules keep in plain attributes, which no state dict has."""

import collections
from collections.abc import Container
from typing import Any

import torch
from torch import nn

from ._module_tensors import has_plain_memory, without_repeats
from ._undo_log import UndoLog

_COMMON_FIELDS = set(vars(nn.Module()))
_FOLLOWED = (torch.Tensor, dict, list, tuple, set, collections.deque)
# Modules also keep logs, vocabularies and caches, which must not slow every step down.
_MOST_ITEMS_FOLLOWED = 64
_SMALL_BYTES = 2 << 20
_SMALL_BYTES_IN_ALL = 16 << 20


def _find(modules: list[nn.Module]) -> tuple[dict[torch.Tensor, str], list[Any]]:
    """The tensors, with names that are alike on all ranks, and the containers."""
    tensors: dict[torch.Tensor, str] = {}
    containers: dict[int, Any] = {}

    def follow(value: Any, path: str) -> None:
        if isinstance(value, torch.Tensor):
            tensors.setdefault(value, path)
        elif id(value) not in containers:
            containers[id(value)] = value
            if len(value) > _MOST_ITEMS_FOLLOWED:
                return
            items = list(value.items() if isinstance(value, dict) else enumerate(list(value)))
            for position, (key, part) in enumerate(items):
                if isinstance(part, _FOLLOWED):
                    follow(part, f"{path}[{key if isinstance(key, str | int) else position!r}]")

    for at, module in enumerate(modules):
        for field, value in vars(module).items():
            if field not in _COMMON_FIELDS and issubclass(type(value), _FOLLOWED):
                follow(value, f"{type(module).__name__} {at}.{field}")
    return tensors, [each for each in containers.values() if not isinstance(each, tuple)]


class Attributes:
    """It copies small tensors and those that blocks are known to write, and watches the others.

    A tensor that the block has replaced is left as it is, since its memory may be another's, such
    as a data loader's.
    """

    def __init__(
        self,
        modules: list[nn.Module],
        log: UndoLog,
        parameters: Container[torch.Tensor],
        known_to_be_written: Container[object] | None,
    ) -> None:
        """It notes the containers in `log`. With nothing known, it copies every tensor."""
        self._modules = modules
        self.names, containers = _find(modules)
        for container in containers:
            log.note_container(container)
        self._values: dict[torch.Tensor, torch.Tensor] = {}
        self.watched: dict[torch.Tensor, int] = {}
        """Those that it has not copied, each with PyTorch's count of its writes."""
        self._gradients: dict[torch.Tensor, torch.Tensor | None] = {}
        room = _SMALL_BYTES_IN_ALL
        for tensor, name in self.names.items():
            is_plain = has_plain_memory(tensor)
            if tensor in parameters or not (is_plain or tensor.is_sparse):
                continue
            if tensor.requires_grad and not tensor._is_view() and tensor.is_leaf:
                self._gradients[tensor] = None if tensor.grad is None else tensor.grad.clone()
            is_small = is_plain and tensor.nbytes <= min(room, _SMALL_BYTES)
            if is_small or known_to_be_written is None or name in known_to_be_written:
                self._values[tensor] = without_repeats(tensor.data).clone()
                room -= tensor.nbytes if is_small else 0
            elif not tensor.is_inference():
                self.watched[tensor] = tensor._version

    def written(self) -> list[torch.Tensor]:
        """The watched tensors that have been written, and are still kept."""
        written = [each for each, version in self.watched.items() if each._version != version]
        kept = _find(self._modules)[0] if written else {}
        return [tensor for tensor in written if tensor in kept]

    def restore(self) -> None:
        """Before the attributes and the containers are put back."""
        kept = _find(self._modules)[0]
        for tensor, values in self._values.items():
            if tensor in kept and not _has_bits_of(without_repeats(tensor.data), values):
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    _overwrite(tensor, values)
        for tensor, gradient in self._gradients.items():
            tensor.grad = gradient


def _has_bits_of(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    """Then it is not written, which a file that NumPy has mapped would not allow."""
    if not has_plain_memory(tensor) or tensor.shape != values.shape:
        return False
    own, other = (
        each.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
        for each in (tensor, values.to(tensor.device))
    )
    return torch.equal(own, other)


def _overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    own = without_repeats(tensor.data)
    if has_plain_memory(own) and (own.shape, own.dtype) == (values.shape, values.dtype):
        own.copy_(values)
    else:
        tensor.data = values
