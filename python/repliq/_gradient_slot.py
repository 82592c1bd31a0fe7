"""Keeps a parameter's gradient in repliq's memory, and the program's references to it good."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.weak import TensorWeakRef

from ._backward import is_in_backward
from ._gradient_watch import note_use, stop_watching
from ._module_tensors import count_aliases, is_writable

# An attribute of the storage of each view that a slot has had.
_MARK = "is_of_repliq"


@dataclass(eq=False, slots=True)
class Slot:
    """One parameter's place among the gradients."""

    name: str
    parameter: nn.Parameter
    array_name: str = ""
    view: torch.Tensor | None = None
    # The tensor in which the gradient accumulates. The program may keep a reference to it.
    held: TensorWeakRef | None = None
    # The last gradient that lay in `view`, even if it has been dropped or replaced since.
    last_in_view: TensorWeakRef | None = None
    # Whether its gradients stay out of `view`, since the program keeps views of dropped ones.
    is_kept_outside: bool = False
    # During an average, a gradient in the program's memory that is to get the result.
    destination: torch.Tensor | None = None
    # The last gradient, if repliq and not the program has set `grad` to None.
    set_aside: torch.Tensor | None = None
    # Whether an average has given the parameter a gradient, and no pass has started since.
    is_averaged: bool = False
    # Whether the program had dropped the last averaged gradient by the pass that followed it.
    was_dropped: bool = False
    # Reentrant checkpoints accumulate a shared parameter's gradient several times in one pass.
    arrivals: int = 0
    most_arrivals: int = 0
    # From its hand-over until the average has ended, `view` must be left alone.
    is_handed_over: bool = False
    is_used: bool = False
    # How often the parameter had been written when its gradient came.
    version: int = 0

    def set_view(self, view: torch.Tensor) -> None:
        self.view = view
        setattr(view.untyped_storage(), _MARK, True)

    def has_gradient_elsewhere(self) -> bool:
        gradient = self.parameter.grad
        return gradient is not None and (not self._is_in_view(gradient) or gradient.requires_grad)

    def _is_in_view(self, tensor: torch.Tensor | None) -> bool:
        if tensor is None or self.view is None or tensor.layout != torch.strided:
            return False
        return tensor.is_set_to(self.view)

    def must_stay(self, tensor: torch.Tensor | None) -> bool:
        """Whether the program has another way to its memory, such as a flat buffer of gradients."""
        if tensor is None or not is_writable(tensor) or self._is_in_view(tensor):
            return False
        storage = tensor.untyped_storage()
        is_borrowed = not (storage.resizable() or hasattr(storage, _MARK))
        return self.is_kept_outside or is_borrowed or count_aliases(tensor) > 0

    def note_start(self) -> None:
        """Before a pass accumulates anything."""
        if self.arrivals > 0 or self.is_handed_over:
            return
        note_use(gradient := self.parameter.grad)
        if self.is_averaged:
            self.is_averaged, self.was_dropped = False, gradient is None
        if gradient is not None:
            self.set_aside = None
        next_gradient = self.set_aside if gradient is None else gradient
        if self.view is not None and not self._is_in_view(next_gradient):
            self._spare_dropped_gradient(self.view)
        self._hold(gradient)

    def take_gradient_away(self) -> None:
        """Sets `grad` to None, which the program does not expect if it clears gradients by hand.

        Unless it drops gradients itself, the tensor is set aside, and the next one goes into it.
        """
        if (tensor := self.destination) is None:
            tensor = self.held_tensor() if self.is_handed_over else self.parameter.grad
        stop_watching(tensor)
        is_in_own_buffer = not self.is_kept_outside and self.must_stay(tensor)
        if tensor is not None and (is_in_own_buffer or not self.was_dropped):
            self.set_aside = tensor
        self.parameter.grad = self.destination = self.held = None
        self.is_averaged = False

    def fill_set_aside(self, values: torch.Tensor | None) -> None:
        """With a gradient that has just come, or an average."""
        if (tensor := self.set_aside) is None or values is None:
            return
        self.set_aside = None
        forms = {(t.layout, t.device, t.dtype, t.shape, t.requires_grad) for t in (tensor, values)}
        if len(forms) == 1 and values.layout == torch.strided and not values.requires_grad:
            if is_writable(tensor):
                tensor.copy_(values)
            else:
                tensor.data = values
            self.parameter.grad = tensor
            self._hold(tensor)

    def _spare_dropped_gradient(self, view: torch.Tensor) -> None:
        """Keeps the pass from overwriting the last gradient, if the program can still see that."""
        if count_aliases(view) == 0:
            return
        former = None if self.last_in_view is None else self.last_in_view()
        with torch._C.DisableTorchFunctionSubclass():
            if former is not None and self._is_in_view(former) and count_aliases(view) == 1:
                former.data = former.clone()
                self.view = view.data  # With a count of writes of its own.
            else:  # Views of it and NumPy arrays cannot move, so they keep the memory.
                self.view, self.is_kept_outside = None, True

    def held_tensor(self) -> torch.Tensor | None:
        return None if self.held is None else self.held()

    def _hold(self, gradient: torch.Tensor | None) -> None:
        self.held = None if gradient is None else TensorWeakRef(gradient)

    def set_gradient(self, values: torch.Tensor, replaces: torch.Tensor | None = None) -> None:
        """Without a copy. The held tensor stays the gradient, unless this `replaces` another."""
        gradient = self.held_tensor()
        stop_watching(gradient)
        is_held = replaces is None or replaces is gradient
        if gradient is not None and is_held and _can_point_to(gradient, values):
            gradient.data = values
        else:
            # An alias, so that assigning to its `data` cannot redirect the view itself.
            self._hold(gradient := values.detach())
        self.parameter.grad = gradient
        if values is self.view:
            self.last_in_view = self.held

    def copy_in(self, gradient: torch.Tensor, view: torch.Tensor, is_for_average: bool) -> None:
        """A gradient that must stay where it is goes into the view only for an average."""
        # A gradient that this pass has made may share the memory of a temporary.
        is_new = is_in_backward() and gradient is not self.held_tensor()
        if (is_new and not self.is_kept_outside) or not self.must_stay(gradient):
            self.set_gradient(view.copy_(gradient), replaces=gradient)
        elif is_for_average:
            self.destination, self.held = gradient, None
            self.set_gradient(view.copy_(gradient))

    def return_average(self, average: torch.Tensor) -> None:
        self.is_averaged = True
        self.fill_set_aside(average)
        if (destination := self.destination) is not None:
            self.parameter.grad = destination.copy_(average)
            self._hold(destination)
        elif self.parameter.grad is None or self.arrivals > self.most_arrivals:
            self.set_gradient(average.clone() if self.is_kept_outside else average)

    def put_back(self, values: torch.Tensor) -> None:
        """For a step that is run again, or a newcomer's first."""
        stop_watching(gradient := self.parameter.grad)
        self._hold(None if self.must_stay(gradient) else gradient)
        self.set_gradient(values)

    def shield(self) -> None:
        """Before a gradient is accumulated: sends one that comes after the hand-over elsewhere."""
        self.note_start()
        self.version = self.parameter._version
        if self.is_handed_over and not self.has_gradient_elsewhere():
            self.parameter.grad = None


def _can_point_to(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    own, other = ((type(each), each.layout, each.device) for each in (tensor, values))
    return own == other and not tensor.requires_grad
