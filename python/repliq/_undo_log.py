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
_COMMON_FIELDS = set(vars(nn.Module()))
_CONTAINERS = (dict, list, tuple, set, collections.deque)
_FOLLOWED = (torch.Tensor, *_CONTAINERS)


def _contents_of(container: Any) -> Any:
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
    else:
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(contents)


def _is_borrowed_and_equal(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    """Borrowed memory, such as a file that NumPy has mapped, may not be writable."""
    if not (tensor.is_cpu and has_plain_memory(tensor)) or tensor.untyped_storage().resizable():
        return False
    own, other = (
        each.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
        for each in (tensor, values)
    )
    return torch.equal(own, other)


class UndoLog:
    def __init__(self) -> None:
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._modules: list[tuple[nn.Module, type[nn.Module], dict[str, Any], dict[str, Any]]] = []
        self._memory: dict[torch.Tensor, torch.Tensor] = {}
        self._values: dict[torch.Tensor, torch.Tensor] = {}

    def note_module(self, module: nn.Module, name: str, tensors: dict[torch.Tensor, Any]) -> None:
        """Notes what its attributes and its tables refer to, and what containers there hold.

        It adds the tensors among those attributes, with their paths.
        """
        fields = vars(module)
        tables = {each: _contents_of(fields[each]) for each in filter(fields.get, _TABLES)}
        self._modules.append((module, type(module), fields.copy(), tables))
        for field, value in fields.items():
            if field not in _COMMON_FIELDS and issubclass(type(value), _FOLLOWED):
                self.note_all_in(value, f"{name}.{field}", tensors)

    def note_all_in(self, value: Any, path: str, tensors: dict[torch.Tensor, Any]) -> None:
        """Notes what nested containers hold, and adds the tensors in them with their paths."""
        if isinstance(value, torch.Tensor):
            tensors[value] = path
        elif isinstance(value, _CONTAINERS) and id(value) not in self._containers:
            if not isinstance(value, tuple):
                self.note_container(value)
            parts = value.values() if isinstance(value, dict) else value
            # By their types, so that a long list of numbers is quick.
            if any(issubclass(kind, _FOLLOWED) for kind in set(map(type, parts))):
                for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                    self.note_all_in(part, f"{path}[{key!r}]", tensors)

    def note_container(self, container: Any) -> None:
        self._containers[id(container)] = container, _contents_of(container)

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
        for container, contents in self._containers.values():
            if not _holds(container, contents):  # One that cannot be changed has not been.
                _refill(container, contents)
        for tensor, memory in self._memory.items():
            if layout_of(tensor) != layout_of(memory):
                tensor.data = memory
        for tensor, values in self._values.items():
            if not _is_borrowed_and_equal(own := without_repeats(tensor), values):
                own.copy_(values)
