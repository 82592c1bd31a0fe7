"""What it takes to put a training step back."""

import copy
from typing import Any, Protocol

import torch
from torch import nn

from ._optimizer_state import load_optimizer


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class StepMemory:
    def __init__(
        self,
        modules: list[nn.Module],
        optimizers: list[torch.optim.Optimizer],
        small: list[Stateful],
        trained: list[nn.Parameter],
        copied: set[nn.Parameter] | None,
        gradients: dict[nn.Parameter, torch.Tensor],
        place: torch.device,
    ) -> None:
        """It copies all that it is given. Of the parameters, `copied` may name fewer."""
        self.gradients = {p: gradient.clone() for p, gradient in gradients.items()}
        own = (p for module in modules for p in module._parameters.values() if p is not None)
        parameters = dict.fromkeys([*own, *trained])
        self._values = {p: p.detach().clone() for p in parameters if copied is None or p in copied}
        self._writes = {p: p._version for p in parameters if p not in self._values}
        self._buffers = [
            (module, name, buffer, buffer.detach().clone())
            for module in modules
            for name, buffer in module._buffers.items()
            if buffer is not None and not buffer.is_inference()
        ]
        self._optimizers = [(each, copy.deepcopy(each.state_dict())) for each in optimizers]
        self._small = [(each, copy.deepcopy(each.state_dict())) for each in small]
        self._place = place
        self._random = torch.get_rng_state()
        self._gpu_random = torch.cuda.get_rng_state(place) if place.type == "cuda" else None

    def unprotected_writes(self) -> list[nn.Parameter]:
        return [p for p, writes in self._writes.items() if p._version != writes]

    @torch.no_grad()
    def restore(self) -> bool:
        """Says whether it could."""
        for module, name, buffer, values in self._buffers:
            # A cache that the module has replaced is its own to manage.
            if (
                module._buffers.get(name) is buffer
                or name not in module._non_persistent_buffers_set
            ):
                # One that is expanded cannot be written, and one that was resized cannot take them.
                fits = buffer.shape == values.shape and 0 not in buffer.stride()
                module._buffers[name] = buffer.copy_(values) if fits else values
        for parameter, values in self._values.items():
            parameter.copy_(values)
        for optimizer, state in self._optimizers:
            load_optimizer(optimizer, state)
        for other, state in self._small:
            other.load_state_dict(state)
            # A gradient scaler remembers, outside its state, that it has unscaled.
            getattr(other, "_per_optimizer_states", {}).clear()
        torch.set_rng_state(self._random)
        if self._gpu_random is not None:
            torch.cuda.set_rng_state(self._gpu_random, self._place)
        return not self.unprotected_writes()
