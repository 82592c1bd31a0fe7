"""Has a module compute the tensors that no checkpoint holds, such as rotary frequencies."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ._transformers import is_pretrained_model

_OWN_FIELDS = set(vars(nn.Module()))


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {field: value for field, value in vars(module).items() if field not in _OWN_FIELDS}


def compute(module: nn.Module, wanted: Collection[torch.Tensor]) -> dict[int, torch.Tensor]:
    """By their ids, the values of those tensors that the module's own initializers determine.

    The initializers see every other tensor on the meta device. They run twice, over zeros and over
    ones, so what differs between the runs was not written.
    """
    if not wanted:
        return {}
    with torch.no_grad(), torch.device("cpu"), torch.random.fork_rng(devices=[]):
        first, second = (_run(module, wanted, filler) for filler in (0, 1))
    return {
        key: value
        for key, value in first.items()
        if key in second and torch.equal(value, second[key])
    }


class _Doubts(TorchDispatchMode):
    """Follows which memory has been written from random numbers or from the meta device.

    PyTorch lets many such writes pass, and does nothing.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages: list[torch.UntypedStorage] = []

    def covers(self, tensor: torch.Tensor) -> bool:
        return tensor.is_meta or any(tensor.untyped_storage() is s for s in self._storages)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if is_random or any(map(self.covers, _tensors_in((args, kwargs)))):
            self._storages += (t.untyped_storage() for t in _tensors_in(result) if not t.is_meta)
        return result


def _tensors_in(values: object) -> Iterator[torch.Tensor]:
    return (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))


def _run(
    module: nn.Module, wanted: Collection[torch.Tensor], filler: int
) -> dict[int, torch.Tensor]:
    scratch = {id(t): torch.full(t.shape, filler, dtype=t.dtype) for t in wanted}
    doubts = _Doubts()
    with _stand_ins(module, scratch) as places, doubts:
        _initialize(module, None, {id(table) for table, _ in places.values()})
        results = {key: table.get(field) for key, (table, field) in places.items()}
    return {
        key: value.detach()
        for key, value in results.items()
        if value is not None and not doubts.covers(value) and value.shape == scratch[key].shape
    }


def _initialize(module: nn.Module, model: Any, tables: set[int]) -> bool:
    """Initializes each module at or above one of the `tables`, and says whether this is one."""
    model = module if is_pretrained_model(module) else model
    is_owner = id(module._buffers) in tables or id(module._parameters) in tables
    below = [_initialize(child, model, tables) for child in module.children()]
    if not is_owner and not any(below):
        return False
    reset = getattr(module, "reset_parameters", None)
    if reset is not None:
        reset()
    if model is not None:
        model._init_weights(module)
    return True


@contextlib.contextmanager
def _stand_ins(
    module: nn.Module, scratch: dict[int, torch.Tensor]
) -> Iterator[dict[int, tuple[dict[str, Any], str]]]:
    """Yields where each scratch tensor has been put. The module is as it was afterwards."""
    tables: list[dict[str, Any]] = [
        t for child in module.modules() for t in (child._parameters, child._buffers, vars(child))
    ]
    originals = [dict(table) for table in tables]
    places = {}
    try:
        for table in tables:
            for field, tensor in table.items():
                if not isinstance(tensor, torch.Tensor):
                    continue
                if id(tensor) in scratch:
                    places[id(tensor)] = table, field
                    table[field] = scratch[id(tensor)]
                elif "_buffers" in table and not tensor.is_meta:  # A plain attribute.
                    table[field] = tensor.detach().clone()
                else:
                    table[field] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                    table[field]._is_hf_initialized = True  # transformers then passes it over.
        yield places
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.clear()
            table.update(original)
