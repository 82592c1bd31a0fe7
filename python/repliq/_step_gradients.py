"""The gradients as they are between two training steps, and how to set them again."""

import functools
import mmap

import torch
from torch import nn

from ._gradients import Slot
from ._module_tensors import has_plain_memory
from ._optimizer_state import parameters_of
from ._replica import Replica

# For each parameter that has a gradient: its values, or None if an optimizer has applied them.
Gradients = dict[nn.Parameter, torch.Tensor | None]


class _Clearing:
    """Finds out whether the program drops or zeroes applied gradients, or else builds on them."""

    def __init__(self) -> None:
        self.seen: bool | None = None

    def look_in_next_pass(self, slots: list[Slot]) -> None:
        look = functools.partial(self._look, slots)
        for slot in slots:
            slot.on_start = look

    def _look(self, slots: list[Slot]) -> None:
        self.seen = not any(s.parameter.grad is not None and s.parameter.grad.any() for s in slots)
        for slot in slots:
            slot.on_start = None


class StepGradients:
    """An averaged gradient is *applied* once all of its optimizers have made a step since.

    Its values are then of no more use, provided that the program clears it before the next pass.
    """

    def __init__(self, replicas: list[Replica], optimizers: list[torch.optim.Optimizer]) -> None:
        self._replicas, self._optimizers = replicas, optimizers
        self._slots = {slot.parameter: slot for each in replicas for slot in each._gradients.slots}
        # For each optimizer, how many averages there had been by its last step.
        self._applied: dict[torch.optim.Optimizer, int] = {}
        self._clearing = _Clearing()

    def note_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._applied[optimizer] = self._averages()

    def find(self, parameters: list[nn.Parameter]) -> Gradients:
        unneeded = self._find_applied() if self._clearing.seen else set()
        return {p: None if p in unneeded else p.grad for p in parameters if p.grad is not None}

    def copy(self, parameters: list[nn.Parameter], everything: bool) -> Gradients:
        """At the start of a step."""
        if everything:
            return {p: p.grad.clone() for p in parameters if p.grad is not None}
        gradients = self.find(parameters)
        in_doubt = self._find_applied() & gradients.keys() if self._clearing.seen is None else ()
        self._clearing.look_in_next_pass([self._slots[parameter] for parameter in in_doubt])
        for parameter, values in gradients.items():
            if values is not None:
                # Those in doubt are copied only once, and should not need room on a GPU for that.
                place = "cpu" if parameter in in_doubt else values.device
                gradients[parameter] = values.to(place, copy=True)
        return gradients

    def _find_applied(self) -> set[nn.Parameter]:
        applied: set[nn.Parameter] = set()
        waiting: set[nn.Parameter] = set()
        for optimizer in self._optimizers:
            has_applied = self._applied.get(optimizer) == self._averages()
            (applied if has_applied else waiting).update(parameters_of(optimizer))
        return (applied - waiting) & self._slots.keys()

    @torch.no_grad()
    def assign(self, parameters: list[nn.Parameter], gradients: Gradients) -> None:
        """Applied ones become zeros, since optimizers tell those from no gradient.

        A program may keep references to gradients, so each stays the tensor that it is.
        """
        for parameter in parameters:
            own, values = parameter.grad, gradients.get(parameter)
            if parameter not in gradients:
                parameter.grad = None
            elif (slot := self._slots.get(parameter)) is not None:
                if values is None:
                    values, self._clearing.seen = _zeros_like(parameter), True
                slot.put_back(values.to(parameter.device))
            elif own is not None and values is not None and _can_take(own, values):
                own.copy_(values)
            else:
                parameter.grad = values
        self._applied = {
            optimizer: self._averages()
            for optimizer in self._optimizers
            if all(gradients.get(p) is None for p in parameters_of(optimizer) if p in self._slots)
        }

    def _averages(self) -> int:
        return sum(replica.averages for replica in self._replicas)


def _can_take(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    is_plain = has_plain_memory(tensor) and has_plain_memory(values) and 0 not in tensor.stride()
    return is_plain and (tensor.dtype, tensor.shape) == (values.dtype, values.shape)


def _zeros_like(parameter: torch.Tensor) -> torch.Tensor:
    """Most programs drop them unread, so large ones on the host get pages that are not touched."""
    if not parameter.is_cpu or parameter.nbytes < 1 << 20:
        return torch.zeros_like(parameter)
    pages = torch.frombuffer(
        mmap.mmap(-1, parameter.nbytes, mmap.MAP_PRIVATE), dtype=parameter.dtype
    )
    return pages.as_strided(
        parameter.shape, torch.empty_like(parameter, device="meta").stride()
    ).detach()
