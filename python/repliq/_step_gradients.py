"""The gradients as they are between two training steps, and how to set them again."""

import logging
from collections.abc import Iterable
from typing import Literal

import torch
from torch import nn
from torch.utils.weak import TensorWeakRef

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
        # As of the start of the running step, or else of the last one:
        self._originals: dict[nn.Parameter, TensorWeakRef] = {}
        self._elsewhere: set[nn.Parameter] = set()  # Their gradients lay outside their slots.
        # For as long as the running step may be run again:
        self._copies = Gradients()
        self._in_own_memory: list[torch.Tensor] = []  # It keeps those originals alive.

    def note_optimizer_step(self, parameters: Iterable[nn.Parameter]) -> None:
        """The rest of the block is not run again. The watch learns whether it zeroes them."""
        self._watch(parameters)
        self._counts_uses = False

    def count_uses(self) -> None:
        """From a point after which the program's code may be run again."""
        self._watch(self._slots)
        self._counts_uses = True

    def ignore_uses(self) -> None:
        """For code that runs only after a step that is done."""
        self._counts_uses = False

    def _watch(self, parameters: Iterable[nn.Parameter]) -> None:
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
                self._originals.pop(parameter, None)

    def _before_use(self, gradient: Watched) -> None:
        parameter = gradient.parameter
        is_untouched = self._is_untouched(parameter, gradient)
        if (is_untouched or self._counts_uses) and not self._are_reused():
            logging.getLogger("repliq").info(
                "each step copies the gradients from now on, as that of %r was used again",
                self._slots[parameter].name,
            )
            for replica in self._replicas:
                replica.reuses_gradients = True
        if is_untouched and parameter in self._copies:
            self._copies[parameter] = gradient.clone()

    def _are_reused(self) -> bool:
        return any(replica.reuses_gradients for replica in self._replicas)

    def _is_untouched(self, parameter: nn.Parameter, tensor: torch.Tensor | None) -> bool:
        """Whether the step has started with that gradient, and neither used nor zeroed it."""
        is_intact = isinstance(tensor, Watched) and tensor.contents == "values"
        return is_intact and self._original_of(parameter) is tensor

    def _original_of(self, parameter: nn.Parameter) -> torch.Tensor | None:
        reference = self._originals.get(parameter)
        return None if reference is None else reference()

    def close(self) -> None:
        self.forget()
        for parameter in self._slots:
            if is_lost(gradient := parameter.grad):
                parameter.grad = None
            stop_watching(gradient)

    def offer(self, parameters: list[nn.Parameter]) -> Gradients:
        """For a newcomer. It gets those that the last step has left alone, as an idle model's."""
        for parameter in parameters:
            if self._is_untouched(parameter, parameter.grad):
                stop_watching(parameter.grad)
        return self._find(parameters)

    def _find(self, parameters: list[nn.Parameter]) -> Gradients:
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
        self._copies, self._counts_uses = self._find(parameters), True
        self._originals = {p: TensorWeakRef(p.grad) for p in self._copies if p.grad is not None}
        self._elsewhere, self._in_own_memory = set(), []
        for parameter, values in self._copies.items():
            if isinstance(values, torch.Tensor):
                self._copies[parameter] = values.clone()
                if self._stays(parameter, values):
                    self._in_own_memory.append(values)
                elif self._slots[parameter].has_gradient_elsewhere():
                    self._elsewhere.add(parameter)

    def forget(self) -> None:
        """Once the step cannot be run again."""
        self._copies, self._in_own_memory = {}, []

    def roll_back(self, parameters: list[nn.Parameter]) -> None:
        for parameter in self._copies:
            try:
                parameter.grad = self._original_of(parameter)
            except RuntimeError:  # The block has converted it to another dtype or device.
                parameter.grad = None
        self.assign([p for p in parameters if not self._is_untouched(p, p.grad)], self._copies)
        self.forget()

    @torch.no_grad()
    def assign(self, parameters: list[nn.Parameter], gradients: Gradients) -> None:
        """A program may keep references to gradients, so each stays the tensor that it is."""
        self._were_assigned = True
        for parameter in parameters:
            own, values = parameter.grad, gradients.get(parameter)
            if (slot := self._slots.get(parameter)) is not None and values is not None:
                slot.set_aside = None
            if not is_lost(own):
                stop_watching(own)
            if values is None and slot is not None:
                slot.take_gradient_away()
            elif values is None:
                parameter.grad = None
            elif isinstance(values, str):
                slot = self._slots[parameter]
                is_zero = values == "zeros"
                slot.put_back(
                    zeros_for(parameter) if is_zero else stand_in_for_lost(parameter, slot.name)
                )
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
                is_watched = isinstance(slot.parameter.grad, Watched)
                if not is_watched and slot.parameter not in self._elsewhere:
                    replica._gradients.move_in(slot)
        self._were_assigned = False

    def _stays(self, parameter: nn.Parameter, gradient: torch.Tensor) -> bool:
        """Whether no average moves it into repliq's memory."""
        return parameter not in self._slots or self._slots[parameter].must_stay(gradient)


def _can_take(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    is_plain = is_writable(tensor) and values.layout == torch.strided
    return is_plain and (tensor.dtype, tensor.shape) == (values.dtype, values.shape)
