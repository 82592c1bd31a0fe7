"""What it takes to put a training step back."""

import copy
from collections.abc import Container
from typing import Any, Protocol

import torch
from torch import nn

from ._module_tensors import without_repeats
from ._optimizer_state import load_optimizer, map_tensors, parameters_of, refilled
from ._write_watch import Checksums, WriteWatch

# For each parameter that has a gradient: its values, or None if an optimizer has applied them.
Gradients = dict[nn.Parameter, torch.Tensor | None]
# Names a tensor alike on all ranks: a parameter by its position, and an optimizer's by its path.
Key = int | str


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def is_scaler(state: Stateful) -> bool:
    return hasattr(state, "_per_optimizer_states")


def load_between_steps(stateful: Stateful, state: Any) -> None:
    stateful.load_state_dict(state)
    # A gradient scaler remembers, outside its state, how far it has come in a step.
    getattr(stateful, "_per_optimizer_states", {}).clear()


def random_state(place: torch.device) -> list[torch.Tensor]:
    on_gpu = [torch.cuda.get_rng_state(place)] if place.type == "cuda" else []
    return [torch.get_rng_state(), *on_gpu]


def set_random_state(state: list[torch.Tensor], place: torch.device) -> None:
    torch.set_rng_state(state[0])
    if place.type == "cuda":
        torch.cuda.set_rng_state(state[1], place)


def keyed_parameters(
    modules: list[nn.Module], optimizers: list[torch.optim.Optimizer]
) -> dict[torch.Tensor, Key]:
    own = [p for module in modules for p in module._parameters.values() if p is not None]
    trained = [p for each in optimizers for p in parameters_of(each)]
    return {parameter: at for at, parameter in enumerate(dict.fromkeys(own + trained))}


class StepMemory:
    """It copies what is small. Parameters and the optimizers' tensors are only watched, unless
    they are among those that it is told to copy.
    """

    def __init__(
        self,
        modules: list[nn.Module],
        optimizers: list[torch.optim.Optimizer],
        small: list[Stateful],
        gradients: Gradients,
        copied: Container[Key] | None,
        checksums: Checksums,
        is_thorough: bool,
    ) -> None:
        """With no `copied` it copies all. If it `is_thorough`, it watches all by value."""
        self.gradients = {
            p: each if each is None else each.clone() for p, each in gradients.items()
        }
        self.keys: dict[torch.Tensor, Key] = {}
        self._copied = copied
        self._values: dict[torch.Tensor, torch.Tensor] = {}
        self._entries: dict[torch.optim.Optimizer, dict[Any, Any]] = {}
        self._optimizers = optimizers
        self._whole_states = [copy.deepcopy(o.state_dict()) for o in optimizers if copied is None]
        parameters = self._copy_or_pass(keyed_parameters(modules, optimizers))
        state = [tensor for each in optimizers for tensor in self._keep_entries(each)]
        by_value, by_count = (parameters + state, []) if is_thorough else (parameters, state)
        self.watch = WriteWatch(checksums, by_value, by_count)
        self._buffers = [
            (module, name, buffer, buffer.shape, without_repeats(buffer.detach()).clone())
            for module in modules
            for name, buffer in module._buffers.items()
            if buffer is not None and not buffer.is_inference()
        ]
        self._small = [(each, copy.deepcopy(each.state_dict())) for each in small]
        self._place = checksums.place
        self._random = random_state(self._place)

    def add_state_of(self, optimizer: torch.optim.Optimizer) -> None:
        """For one whose state has arrived only during the step."""
        self.watch.count_writes(self._keep_entries(optimizer))

    def _copy_or_pass(self, keys: dict[torch.Tensor, Key]) -> list[torch.Tensor]:
        """Returns the tensors that it has not copied."""
        self.keys |= keys
        for tensor, key in keys.items():
            if self._copied is None or key in self._copied:
                self._values[tensor] = tensor.detach().clone()
        return [tensor for tensor in keys if tensor not in self._values]

    def _keep_entries(self, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
        """Notes what its state refers to, and returns the tensors there that are to be watched."""
        if self._copied is None or not isinstance(optimizer.state, dict):
            return []
        keys: dict[torch.Tensor, Key] = {}

        def note(path: str, tensor: torch.Tensor) -> torch.Tensor:
            keys[tensor] = path
            return tensor

        name = f"optimizer {self._optimizers.index(optimizer)}'s state"
        positions: dict[torch.Tensor, int] = {
            parameter: at for at, parameter in enumerate(parameters_of(optimizer))
        }
        self._entries[optimizer] = {
            key: map_tensors(note, entry, f"{name}[{positions.get(key)}]")
            for key, entry in optimizer.state.items()
        }
        return self._copy_or_pass(keys)

    @torch.no_grad()
    def restore(self) -> list[torch.Tensor]:
        """Returns the tensors that it could not put back."""
        for module, name, buffer, shape, values in self._buffers:
            # A cache that the module has replaced is its own to manage.
            if (
                module._buffers.get(name) is buffer
                or name not in module._non_persistent_buffers_set
            ):
                own = without_repeats(buffer)
                if (buffer.shape, own.shape) == (shape, values.shape):
                    own.copy_(values)
                    module._buffers[name] = buffer
                else:
                    module._buffers[name] = values.expand(shape)
        for tensor, values in self._values.items():
            tensor.copy_(values)
        for optimizer, entries in self._entries.items():
            refilled(optimizer.state, entries)
        for optimizer, state in zip(self._optimizers, self._whole_states, strict=False):
            load_optimizer(optimizer, state)
        for other, state in self._small:
            load_between_steps(other, state)
        set_random_state(self._random, self._place)
        return self.watch.changed()
