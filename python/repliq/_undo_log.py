"""Puts containers and tensors back in place, so that references to them stay good."""

import collections
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ._loan import layout_of
from ._module_tensors import has_plain_memory, without_repeats

# The attributes in which a module has its tensors, its children and its hooks.
_TABLES = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)]


class UndoLog:
    def __init__(self) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._classes: list[tuple[nn.Module, type[nn.Module]]] = []
        self._memory: dict[torch.Tensor, torch.Tensor] = {}
        self._values: dict[torch.Tensor, torch.Tensor] = {}

    def note_module(self, module: nn.Module) -> None:
        """What its attributes and its tables refer to, but nothing further down."""
        fields = vars(module)
        tables = (table for name in _TABLES if isinstance(table := fields.get(name), dict | set))
        self._containers += [(each, each.copy() if each else ()) for each in (fields, *tables)]
        self._classes.append((module, type(module)))

    def note_all_in(self, value: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
        """Notes what nested containers hold, and yields the tensors in them with their paths."""
        if isinstance(value, torch.Tensor):
            yield path, value
        elif isinstance(value, dict | list | tuple | collections.deque):
            if not isinstance(value, tuple):
                self.note_container(value)
            for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                yield from self.note_all_in(part, f"{path}[{key!r}]")

    def note_container(self, container: Any) -> None:
        contents = dict(container) if isinstance(container, dict) else list(container)
        self._containers.append((container, contents))

    def note_memory(self, tensor: torch.Tensor) -> None:
        """Where it lies and its form, which an assignment to its `data` or a resize changes."""
        if has_plain_memory(tensor) and not tensor.is_inference():
            self._memory[tensor] = tensor.data

    def note_values(self, tensor: torch.Tensor, on_host: bool = False) -> None:
        self.note_memory(tensor)
        if not (nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_inference()):
            own = without_repeats(tensor.detach())
            self._values[tensor] = own.to("cpu", copy=True) if on_host else own.clone()

    @torch.no_grad()
    def undo(self) -> None:
        for module, kind in self._classes:
            if type(module) is not kind:
                module.__class__ = kind
        for container, contents in self._containers:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(contents)
        for tensor, memory in self._memory.items():
            if layout_of(tensor) != layout_of(memory):
                tensor.data = memory
        for tensor, values in self._values.items():
            without_repeats(tensor).copy_(values)
