"""Puts containers and tensors back in place, so that references to them stay good."""

import collections
import operator
from typing import Any

import torch
from torch import nn

from ._loan import layout_of
from ._module_tensors import has_plain_memory, without_repeats

# The attributes in which a module has its tensors, its children and its hooks.
_TABLES = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)]


def _contents_of(container: Any) -> Any:
    if isinstance(container, dict) and type(container).__iter__ is dict.__iter__:
        return dict.copy(container)
    return dict(container.items()) if hasattr(container, "items") else list(container)


def _holds(container: Any, contents: Any) -> bool:
    """Whether it has those very objects, in that order."""
    pairs = [(container, contents)]
    if isinstance(contents, dict):
        pairs.append((container.values(), contents.values()))
    return len(container) == len(contents) and all(all(map(operator.is_, *pair)) for pair in pairs)


def _refill(container: Any, contents: Any) -> None:
    if not hasattr(container, "clear"):  # A scripted module's table, which has fixed names.
        for name, value in dict(contents).items():
            if container[name] is not value:
                container[name] = value
    elif isinstance(container, dict):
        container.clear()
        for key, value in dict(contents).items():  # Some of its subclasses refuse `update`.
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


def has_bits_of(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    """Then it need not be written, which a file that NumPy has mapped would not allow."""
    if not has_plain_memory(tensor) or tensor.shape != values.shape:
        return False
    own, other = (
        each.resolve_conj().resolve_neg().contiguous().as_strided([each.numel()], [1])
        for each in (tensor, values.to(tensor.device))
    )
    return torch.equal(own.view(torch.uint8), other.view(torch.uint8))


class UndoLog:
    def __init__(self) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._modules: list[tuple[nn.Module, type[nn.Module], dict[str, Any], dict[str, Any]]] = []
        self._memory: dict[torch.Tensor, torch.Tensor] = {}
        self._values: dict[torch.Tensor, torch.Tensor] = {}

    def note_module(self, module: nn.Module) -> None:
        """What its attributes and its tables refer to, but nothing further down."""
        fields = vars(module)
        tables = {name: _contents_of(fields[name]) for name in filter(fields.get, _TABLES)}
        self._modules.append((module, type(module), fields.copy(), tables))

    def note_all_in(self, value: Any, path: str, tensors: dict[torch.Tensor, Any]) -> None:
        """Notes what nested containers hold, and adds the tensors in them with their paths."""
        if isinstance(value, torch.Tensor):
            tensors[value] = path
        elif isinstance(value, (dict, list, tuple, collections.deque)):
            if not isinstance(value, tuple):
                self.note_container(value)
            for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                self.note_all_in(part, f"{path}[{key!r}]", tensors)

    def note_container(self, container: Any) -> None:
        self._containers.append((container, _contents_of(container)))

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
        for module, kind, fields, tables in self._modules:
            if type(module) is not kind:
                module.__class__ = kind
            _refill(vars(module), fields)
            for name in fields.keys() & _TABLES:
                _refill(fields[name], tables.get(name, ()))
        for container, contents in self._containers:
            if not _holds(container, contents):  # Some containers cannot be changed.
                _refill(container, contents)
        for tensor, memory in self._memory.items():
            if layout_of(tensor) != layout_of(memory):
                tensor.data = memory
        for tensor, values in self._values.items():
            if not (tensor.is_cpu and has_bits_of(without_repeats(tensor.detach()), values)):
                without_repeats(tensor).copy_(values)
