"""Gives every rank one rank's optimizer state."""

import collections
import copy
import functools
import io
import json
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ._context import Context
from ._core import ErrorCode
from ._dtensors import local_of
from ._errors import ArgumentError, make_error
from ._loan import Loan, device
from ._module_tensors import has_plain_memory
from ._reductions import broadcast, name_broadcast

_Dict = TypeVar("_Dict", bound=dict[Any, Any])


def broadcast_optimizer(
    context: Context, optimizer: torch.optim.Optimizer, *, root: int = 0
) -> None:
    """Collective. Gives the optimizer the state, step counts and group options that `root`'s has.

    The others need have no state yet. All must have like parameters, in the same groups and order.
    """
    place = device(context)
    tensors: dict[str, torch.Tensor] = {}

    with context._input_to("all_gather"):
        if root not in range(context.ranks):
            raise ArgumentError(f"the root cannot be rank {root}: the job has {context.ranks}")
        outline = set_aside(optimizer.state_dict(), place, tensors)
        pickled = io.BytesIO()
        if context.rank == root:
            torch.save(outline, pickled)
        groups = [
            [f"{p.dtype}{list(p.shape)}" for p in group["params"]]
            for group in optimizer.param_groups
        ]
    _require_alike(context.all_gather(json.dumps([root, groups]).encode()))
    sent = context.all_gather(pickled.getvalue())[root]

    own, tensors = tensors, {}

    def make_room(path: str, model: torch.Tensor) -> torch.Tensor:
        if not model.is_meta:
            return model
        old = own.pop(path, None)
        fits = old is not None and (old.dtype, old.shape) == (model.dtype, model.shape)
        tensors[path] = old if old is not None and fits else torch.empty_like(model, device=place)
        return tensors[path]

    with context._input_to(name_broadcast(root)):
        state = map_tensors(make_room, load_onto(place, sent))
        lent = Loan(context).of(tensors)
    broadcast(lent, root=root)
    if context.rank != root:
        load_optimizer(optimizer, state)


class _Scalar:
    """Pickles a tensor of one number, in a small part of the time that torch.save takes for it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        make = functools.partial(torch.tensor, dtype=self._tensor.dtype, device="cpu")
        return make, (self._tensor.item(),)


def set_aside(
    state: Any, place: torch.device, tensors: dict[str, torch.Tensor], path: str = "optimizer"
) -> Any:
    """Adds the state's large tensors to `tensors`, and returns it for torch.save, with meta tensors
    in their place. Numbers on the host, such as step counts, stay in it, as do tensors that have no
    plain memory.
    """
    scalars: dict[torch.Tensor, _Scalar] = {}

    def replace(name: str, tensor: torch.Tensor) -> object:
        is_scalar = tensor.is_cpu and tensor.dim() == 0
        if is_scalar and tensor.dtype == torch.float32 and not tensor.requires_grad:
            return scalars.setdefault(tensor, _Scalar(tensor))
        is_elsewhere = tensor.is_cpu and place.type != "cpu"
        if is_scalar or is_elsewhere or not has_plain_memory(local_of(tensor)):
            return tensor
        tensors[name] = tensor
        return torch.empty_like(tensor, device="meta")

    return map_tensors(replace, state, path)


def load_onto(place: torch.device, saved: bytes) -> Any:
    """What another rank gave to torch.save. Whatever lay on its GPU goes to `place`."""
    # A function in its place would be refused for subclasses of tensors.
    moves = {f"cuda:{ordinal}": str(place) for ordinal in range(128)}
    return torch.load(io.BytesIO(saved), moves, weights_only=False)


def load_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """PyTorch converts state to its parameter's dtype, though the root may keep it in another."""
    groups, own_state = optimizer.param_groups, optimizer.state
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")
        optimizer.load_state_dict(state)
    # That makes new dicts, but the program or a wrapper may hold the old ones.
    for at, (kept, loaded) in enumerate(zip(groups, optimizer.param_groups, strict=True)):
        optimizer.param_groups[at] = _refilled(kept, in_same_tensors(kept, loaded))
    if loads_plainly(optimizer):
        optimizer.param_groups = groups
        optimizer.state = _refilled(own_state, optimizer.state)
    for group, sent in zip(optimizer.param_groups, state["param_groups"], strict=True):
        for parameter, key in zip(group["params"], sent["params"], strict=True):
            for name, value in state["state"].get(key, {}).items():
                loaded = optimizer.state[parameter].get(name)
                if (
                    torch.is_tensor(value)
                    and torch.is_tensor(loaded)
                    and loaded.dtype != value.dtype
                ):
                    optimizer.state[parameter][name] = value


def in_same_tensors(old: Any, new: Any) -> Any:
    """A group's `new` options, in the tensors of the `old`, which a program or a graph may hold."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {k: v if k == "params" else in_same_tensors(old.get(k), v) for k, v in new.items()}
    if type(old) is tuple and type(new) is tuple and len(old) == len(new):
        return tuple(map(in_same_tensors, old, new))
    if torch.is_tensor(old) and torch.is_tensor(new) and old.shape == new.shape:
        old.detach().copy_(new.detach())
        return old
    return new


def with_inner(optimizers: list[torch.optim.Optimizer]) -> list[torch.optim.Optimizer]:
    """Those, and then any that they wrap."""
    found = list(dict.fromkeys(optimizers))
    for outer in found:
        for value in vars(outer).values():
            if isinstance(value, torch.optim.Optimizer) and value not in found:
                found.append(value)
    return found


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def loads_plainly(optimizer: torch.optim.Optimizer) -> bool:
    return (
        type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict
        and not optimizer._optimizer_load_state_dict_pre_hooks
        and not optimizer._optimizer_load_state_dict_post_hooks
    )


def loads_without_reading(optimizer: torch.optim.Optimizer) -> bool:
    """Whether only PyTorch's own code sees a state that it loads, and so ignores the values."""
    is_stock = type(optimizer).__setstate__.__module__.startswith("torch.optim.")
    return is_stock and loads_plainly(optimizer)


def _refilled(kept: _Dict, loaded: _Dict) -> _Dict:
    if kept is not loaded:
        kept.clear()
        kept.update(loaded)
    return kept


def _require_alike(descriptions: list[bytes]) -> None:
    differing = [rank for rank, text in enumerate(descriptions) if text != descriptions[0]]
    if not differing:
        return
    first, other = (_lines_of(descriptions[rank]) for rank in (0, differing[0]))
    expected, found = next(pair for pair in zip(first, other, strict=False) if pair[0] != pair[1])
    message = f"optimizers differ: rank {differing[0]} has {found}, and rank 0 has {expected}"
    raise make_error("agreed", ErrorCode.mismatch, message, differing)


def _lines_of(description: bytes) -> list[str]:
    root, groups = json.loads(description)
    lines = [f"rank {root} as the root", f"{len(groups)} parameter groups"]
    for number, group in enumerate(groups):
        lines.append(f"{len(group)} parameters in group {number}")
        lines += [f"{form} as parameter {at} of group {number}" for at, form in enumerate(group)]
    return lines


def tensors_in(value: Any) -> set[torch.Tensor]:
    found: dict[torch.Tensor, torch.Tensor] = {}
    map_tensors(lambda _, tensor: found.setdefault(tensor, tensor), value)
    return set(found)


def map_tensors(
    convert: Callable[[str, torch.Tensor], object], value: Any, path: str = "optimizer"
) -> Any:
    if isinstance(value, torch.Tensor):
        return convert(path, value)
    if type(value) in (dict, collections.OrderedDict):
        mapped = copy.copy(value)  # A module's state dict has attributes too.
        for key, part in value.items():
            mapped[key] = map_tensors(convert, part, f"{path}[{key!r}]")
        return mapped
    if type(value) in (list, tuple):
        parts = (map_tensors(convert, part, f"{path}[{at}]") for at, part in enumerate(value))
        return type(value)(parts)
    return value
