"""The gradients as they are between two training steps, and how to set them again."""

import weakref
from collections.abc import Iterable
from typing import Literal

import torch
from torch import nn

from ._gradient_watch import Watched, is_lost, stand_in_for_lost, stop_watching, watch, zeros_for
from ._module_tensors import count_aliases, is_writable
from ._replica import Replica

# For each parameter that has a gradient: its values, or else why there is no copy of them.
Gradients = dict[nn.Parameter, torch.Tensor | Literal["zeros", "lost"]]


class StepGradients:
    """Most programs clear the last step's gradients unread, and a copy of them would be wasted.

    So they are only watched, and copied at their first use. From then on all ranks copy them at the
    start of each step. A gradient that the watch cannot follow is always copied.
    """

    def __init__(self, replicas: list[Replica], may_watch: bool) -> None:
        self._replicas, self._may_watch = replicas, may_watch
        self._slots = {slot.parameter: slot for each in replicas for slot in each._gradients.slots}
        self._counts_uses = False
        self._were_assigned = False
        # As of the start of the running step:
        self._copies = Gradients()
        self._uncopied: dict[nn.Parameter, weakref.ref[torch.Tensor]] = {}
        self._in_own_memory: dict[nn.Parameter, torch.Tensor] = {}

    def watch_for_zeroing(self, parameters: Iterable[nn.Parameter]) -> None:
        """After an optimizer's step. A use in the rest of that block needs no copy."""
        self._counts_uses = False
        if not self._may_watch or self._are_reused():
            return
        before_use = self._before_use
        for parameter in parameters:
            if type(gradient := parameter.grad) is not torch.Tensor:
                continue
            if (slot := self._slots.get(parameter)) is None or slot.view is None:
                continue
            if not slot.has_gradient_elsewhere() and count_aliases(gradient) == 1:  # The view.
                watch(parameter, "values", before_use)
                self._uncopied.pop(parameter, None)

    def watch_for_use(self) -> None:
        """From a point after which the program's code may run again."""
        self.watch_for_zeroing(self._slots)
        self._counts_uses = True

    def ignore_uses(self) -> None:
        """For code that runs only after a step that is done."""
        self._counts_uses = False

    def _before_use(self, gradient: Watched) -> None:
        parameter = gradient.parameter
        is_of_last_step = self._is_uncopied(parameter, gradient)
        if is_of_last_step or self._counts_uses:
            for replica in self._replicas:
                replica.reuses_gradients = True
        if is_of_last_step and parameter in self._copies:
            self._copies[parameter] = gradient.clone()

    def _are_reused(self) -> bool:
        return any(replica.reuses_gradients for replica in self._replicas)

    def _is_uncopied(self, parameter: nn.Parameter, tensor: torch.Tensor | None) -> bool:
        """Whether it is the gradient with which the step has started, and still has its values."""
        is_intact = isinstance(tensor, Watched) and tensor.contents == "values"
        return is_intact and parameter in self._uncopied and self._uncopied[parameter]() is tensor

    def close(self) -> None:
        self.forget()
        for parameter in self._slots:
            if is_lost(gradient := parameter.grad):
                parameter.grad = None
            stop_watching(gradient)

    def find(self, parameters: list[nn.Parameter]) -> Gradients:
        """Between steps, for another rank."""
        is_reused = self._are_reused()
        gradients = Gradients()
        for parameter in parameters:
            gradient = parameter.grad
            if is_reused and not is_lost(gradient):
                stop_watching(gradient)
            if isinstance(gradient, Watched):
                gradients[parameter] = "zeros" if gradient.contents == "zeros" else "lost"
            elif gradient is not None:
                gradients[parameter] = gradient
        return gradients

    def remember(self, parameters: list[nn.Parameter]) -> None:
        """At the start of a step."""
        self._copies, self._uncopied, self._in_own_memory = self.find(parameters), {}, {}
        self._counts_uses = True
        for parameter, values in self._copies.items():
            if isinstance(values, torch.Tensor):
                if self._stays(parameter, values):
                    self._in_own_memory[parameter] = values
                self._copies[parameter] = values.clone()
            elif (gradient := parameter.grad) is not None:
                self._uncopied[parameter] = weakref.ref(gradient)

    def forget(self) -> None:
        """Once the step cannot be run again."""
        self._copies, self._in_own_memory = {}, {}

    def roll_back(self, parameters: list[nn.Parameter]) -> None:
        for parameter, gradient in self._in_own_memory.items():
            parameter.grad = gradient
        self.assign([p for p in parameters if not self._is_uncopied(p, p.grad)], self._copies)
        self.forget()

    @torch.no_grad()
    def assign(self, parameters: list[nn.Parameter], gradients: Gradients) -> None:
        """A program may keep references to gradients, so each stays the tensor that it is."""
        self._were_assigned = True
        for parameter in parameters:
            own, values = parameter.grad, gradients.get(parameter)
            slot = self._slots.get(parameter)
            if not is_lost(own):
                stop_watching(own)
            if values is None:
                parameter.grad = None
            elif isinstance(values, str):
                make = zeros_for if values == "zeros" else stand_in_for_lost
                self._slots[parameter].put_back(make(parameter))
                watch(parameter, values, self._before_use)
            elif own is not None and self._stays(parameter, own) and _can_take(own, values):
                own.copy_(values)
            elif slot is not None:
                slot.put_back(values.to(parameter.device))
            else:
                parameter.grad = values

    def return_to_place(self) -> None:
        """After a regroup, which may zero their memory. The program may keep views of that."""
        for replica in self._replicas if self._were_assigned else ():
            for slot in replica._gradients.trained:
                if not isinstance(slot.parameter.grad, Watched):
                    replica._gradients.move_in(slot)
        self._were_assigned = False

    def _stays(self, parameter: nn.Parameter, gradient: torch.Tensor) -> bool:
        """Whether no average moves it into repliq's memory."""
        return parameter not in self._slots or self._slots[parameter].must_stay(gradient)


def _can_take(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    is_plain = is_writable(tensor) and values.layout == torch.strided
    return is_plain and (tensor.dtype, tensor.shape) == (values.dtype, values.shape)
