"""What it takes to put a training step back."""

import copy
from typing import Any, Protocol

import torch
from torch import nn

from ._module_tensors import without_repeats
from ._optimizer_state import load_optimizer

# For each parameter that has a gradient: its values, or None if an optimizer has applied them.
Gradients = dict[nn.Parameter, torch.Tensor | None]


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


class StepMemory:
    def __init__(
        self,
        modules: list[nn.Module],
        optimizers: list[torch.optim.Optimizer],
        small: list[Stateful],
        trained: list[nn.Parameter],
        copied: set[nn.Parameter] | None,
        gradients: Gradients,
        place: torch.device,
    ) -> None:
        """It copies all that it is given. Of the parameters, `copied` may name fewer."""
        self.gradients = {
            p: each if each is None else each.clone() for p, each in gradients.items()
        }
        own = (p for module in modules for p in module._parameters.values() if p is not None)
        parameters = dict.fromkeys([*own, *trained])
        self._values = {p: p.detach().clone() for p in parameters if copied is None or p in copied}
        self._writes = {p: p._version for p in parameters if p not in self._values}
        self._buffers = [
            (module, name, buffer, buffer.shape, without_repeats(buffer.detach()).clone())
            for module in modules
            for name, buffer in module._buffers.items()
            if buffer is not None and not buffer.is_inference()
        ]
        self._optimizers = [(each, copy.deepcopy(each.state_dict())) for each in optimizers]
        self._small = [(each, copy.deepcopy(each.state_dict())) for each in small]
        self._place = place
        self._random = random_state(place)

    def note_write(self, parameter: nn.Parameter) -> None:
        """For one that PyTorch has not counted, as it does not those through `data`."""
        if parameter in self._writes:
            self._writes[parameter] = -1

    def unprotected_writes(self) -> list[nn.Parameter]:
        return [p for p, writes in self._writes.items() if p._version != writes]

    @torch.no_grad()
    def restore(self) -> bool:
        """Says whether it could."""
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
        for parameter, values in self._values.items():
            parameter.copy_(values)
        for optimizer, state in self._optimizers:
            load_optimizer(optimizer, state)
        for other, state in self._small:
            load_between_steps(other, state)
        set_random_state(self._random, self._place)
        return not self.unprotected_writes()
