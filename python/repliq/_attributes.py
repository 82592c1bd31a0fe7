"""Puts back what modules keep in plain attributes, which no state dict has."""

import collections
import contextlib
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import nn

from ._loan import layout_of
from ._module_tensors import has_plain_memory, without_repeats
from ._undo_log import UndoLog, has_bits_of

_COMMON_FIELDS = set(vars(nn.Module()))
_FOLLOWED = (torch.Tensor, dict, list, tuple, set, collections.deque)
# Modules also keep logs, vocabularies and caches, which would take long to search in every step.
_MOST_ITEMS_FOLLOWED = 64
_SMALL_BYTES = 2 << 20
_SMALL_BYTES_IN_ALL = 16 << 20


def _fields_of(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for field, value in vars(module).items():
        if field not in _COMMON_FIELDS and issubclass(type(value), _FOLLOWED):
            yield field, value


def _items_of(container: Any) -> list[tuple[Any, Any]]:
    if len(container) > _MOST_ITEMS_FOLLOWED:
        return []
    return list(container.items() if isinstance(container, dict) else enumerate(list(container)))


class _Contents:
    """All that the modules' plain attributes hold."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.tensors: dict[torch.Tensor, str] = {}
        """With names that are alike on all ranks."""
        self.containers: dict[int, Any] = {}
        for at, module in enumerate(modules):
            for field, value in _fields_of(module):
                self._follow(value, f"{type(module).__name__} {at}.{field}")

    def _follow(self, value: Any, path: str) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors.setdefault(value, path)
        elif id(value) not in self.containers:
            self.containers[id(value)] = value
            for position, (key, part) in enumerate(_items_of(value)):
                if isinstance(part, _FOLLOWED):
                    self._follow(
                        part, f"{path}[{key if isinstance(key, str | int) else position!r}]"
                    )


def _substituted(value: Any, substitutes: dict[int, Any]) -> Any:
    """With the objects that have those ids exchanged: in place, or else in a new tuple."""
    if id(value) in substitutes:
        return substitutes[id(value)]
    if isinstance(value, torch.Tensor) or not isinstance(value, _FOLLOWED):
        return value
    substitutes[id(value)] = value
    items = [(key, old, _substituted(old, substitutes)) for key, old in _items_of(value)]
    changes = [(key, old, new) for key, old, new in items if new is not old]
    if changes and isinstance(value, tuple):
        make = getattr(value, "_make", type(value))  # A named tuple has its own.
        substitutes[id(value)] = make([new for _, _, new in items])
    elif isinstance(value, set):
        value -= {old for _, old, _ in changes}
        value |= {new for _, _, new in changes}
    elif not isinstance(value, tuple):
        for key, _, new in changes:
            value[key] = new
    return substitutes[id(value)]


class Attributes:
    """It copies small tensors and those that blocks are known to write, and watches the others.

    If the block has let go of a tensor's memory, that may now be another's, such as a data
    loader's. It is then not written, and the attribute gets the copy in its place.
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
        contents = _Contents(modules)
        self.names = contents.tensors
        for container in contents.containers.values():
            if not isinstance(container, tuple):
                log.note_container(container)
        self._values: dict[torch.Tensor, tuple[torch.Tensor, torch.Size]] = {}
        self.watched: dict[torch.Tensor, int] = {}
        """Those that it has not copied, each with PyTorch's count of its writes."""
        self._gradients: dict[torch.Tensor, torch.Tensor | None] = {}
        buffers = [b for module in modules for b in module._buffers.values() if b is not None]
        self._constants = [buffer for buffer in buffers if not buffer.requires_grad]
        room = _SMALL_BYTES_IN_ALL
        for tensor, name in self.names.items():
            is_plain = has_plain_memory(tensor)
            if tensor in parameters or not (is_plain or tensor.is_sparse):
                continue
            if not tensor.requires_grad:
                self._constants.append(tensor)
            elif not tensor._is_view() and tensor.is_leaf:
                self._gradients[tensor] = None if tensor.grad is None else tensor.grad.clone()
            is_small = is_plain and tensor.nbytes <= min(room, _SMALL_BYTES)
            if is_small or known_to_be_written is None or name in known_to_be_written:
                self._values[tensor] = without_repeats(tensor.data).clone(), tensor.shape
                room -= tensor.nbytes if is_small else 0
            elif not tensor.is_inference():
                self.watched[tensor] = tensor._version

    def written(self) -> list[torch.Tensor]:
        return [tensor for tensor, version in self.watched.items() if tensor._version != version]

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Around the log's undo, which puts the old tensors back into their attributes."""
        kept = set(map(_memory_of, _Contents(self._modules).tensors))
        yield
        substitutes: dict[int, Any] = {}
        # An operation such as `+=` has made these a part of the lost attempt's autograd graph.
        for tensor in [each for each in self._constants if each.requires_grad]:
            substitutes[id(tensor)] = tensor.detach() if tensor._is_view() else tensor.detach_()
        for tensor in sorted(self._values, key=lambda each: _memory_of(each) not in kept):
            values, shape = self._values[tensor]
            if has_bits_of(without_repeats(tensor.data), values):
                continue
            if _memory_of(tensor) in kept:
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    _overwrite(tensor, values)
            else:
                whole = values if values.shape == shape else values.expand(shape)
                substitutes[id(tensor)] = whole.requires_grad_(tensor in self._gradients)
        for tensor, gradient in self._gradients.items():
            substitutes.get(id(tensor), tensor).grad = gradient
        for module in self._modules if substitutes else ():
            _substituted(module._buffers, substitutes)
            for field, value in list(_fields_of(module)):
                vars(module)[field] = _substituted(value, substitutes)


def _memory_of(tensor: torch.Tensor) -> object:
    return layout_of(tensor) if has_plain_memory(tensor) else id(tensor)


def _overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    own = without_repeats(tensor.data)
    if has_plain_memory(own) and (own.shape, own.dtype) == (values.shape, values.dtype):
        own.copy_(values)
    else:
        tensor.data = values
