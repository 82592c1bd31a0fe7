"""A module's gradients, in memory that repliq averages where it lies."""

import json

import torch
from torch import nn
from torch.utils.dlpack import from_dlpack

from ._context import Context
from ._gradient_slot import Slot
from ._gradient_watch import gradient_dtype
from ._loan import Loan, device
from ._reductions import Reduction, average, start_average
from ._working_copy import WorkingCopy


def _form_of(parameter: nn.Parameter) -> tuple[torch.dtype, torch.Size, tuple[int, ...]]:
    return gradient_dtype(parameter), parameter.shape, parameter.stride()


def _memory_order(parameter: nn.Parameter) -> list[int]:
    """Its axes, outermost first. A gradient with its parameter's strides is accumulated fastest."""
    axes = list(range(parameter.dim()))
    return axes if parameter.is_contiguous() else sorted(axes, key=lambda a: -parameter.stride()[a])


class Gradients:
    """The first pass only notes the order in which gradients become ready. They are then laid out
    in that order, so that each later pass can average the first while it computes the rest.
    """

    def __init__(self, context: Context, slots: list[Slot], suffix: str) -> None:
        self.slots = slots
        # Those that have ever required a gradient. Freezing one again needs no new layout.
        self.trained: list[Slot] = []
        # The names of the last layout, in the order in which their gradients became ready.
        self.order: list[str] = []
        self.refusal = ""
        self._context = context
        self._suffix = suffix
        self._device = device(context)
        self._forms: list[object] = []
        self._arrived: dict[Slot, None] = {}
        self._copy: WorkingCopy | None = None
        self._reduction: Reduction | None = None
        self._stream: torch.cuda.Stream | None = None

    def start_over(self) -> None:
        """For a new group, whose newcomers know no layout."""
        self.trained, self._forms, self._copy = [], [], None
        for slot in self.slots:
            slot.view = slot.held = None

    def adopt(self, order: list[str]) -> None:
        """For a new group whose ranks all do so with one order. It spares them a first pass.

        The gradients keep their addresses if they can, since a CUDA graph may read them there.
        """
        names = set(order)
        trained = [slot for slot in self.slots if slot.name in names]
        forms: list[object] = [_form_of(slot.parameter) for slot in trained]
        is_same = (order, trained, forms) == (self.order, self.trained, self._forms)
        if self._copy is not None and is_same:
            if not self._copy.valid:
                self._copy.zero()
            return
        self.start_over()
        if order:
            self.trained, self._forms = trained, forms
            self._lay_out(order)

    def begin(self, weight: float, overlaps: bool) -> None:
        before = set(self.trained)
        trained = [slot for slot in self.slots if slot.parameter.requires_grad or slot in before]
        forms: list[object] = [_form_of(slot.parameter) for slot in trained]
        for slot in trained:
            slot.note_start()
        if trained != self.trained or forms != self._forms:
            self.trained, self._forms, self._copy = trained, forms, None
            for slot in trained:
                slot.view = None
        if self._copy is not None and any(slot.view is None for slot in trained):
            self._leave_memory_to_program()
        if overlaps and self._copy is not None:
            self._start(self._copy, weight)
            for slot in trained:
                if not slot.parameter.requires_grad:
                    self._hand_over(slot)

    def _leave_memory_to_program(self) -> None:
        """For views of a dropped gradient. They hold all of it, so a second time is the last."""
        is_again = any(slot.is_kept_outside and slot.view is not None for slot in self.trained)
        for slot in self.trained if is_again else ():
            slot.is_kept_outside = True
        self._lay_out(self.order)

    def note_arrival(self, slot: Slot, is_final: bool) -> None:
        """Unless it `is_final`, other hooks may still change the gradient."""
        slot.arrivals += 1
        self._arrived[slot] = None
        if is_final and self._reduction is not None and slot.arrivals == slot.most_arrivals:
            self._hand_over(slot)
        elif not slot.is_handed_over:
            self.move_in(slot)

    def move_in(self, slot: Slot, is_for_average: bool = False) -> None:
        """Puts the parameter's gradient in its place, if it has one and that is known."""
        gradient, view = slot.parameter.grad, slot.view
        if gradient is None or view is None or not slot.has_gradient_elsewhere():
            return
        if not self._accepts(slot, gradient):
            slot.parameter.grad = None
        elif (gradient.dtype, gradient.shape) == (view.dtype, view.shape):
            slot.copy_in(gradient, view, is_for_average)

    def average(self, weight: float) -> None:
        """Collective. Ends the average of all that has arrived before its hand-over."""
        reduction = self._reduction or self._start(self._copy or self._allocate(), weight)
        for slot in self.trained:
            self._hand_over(slot)
        self._follow_current_stream()
        reduction.wait()
        self._reduction = None
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        for slot in self._arrived:
            if not slot.is_used or slot.version != slot.parameter._version:
                self.refusal = self.refusal or (
                    f"a hook has updated {slot.name!r}, or dropped its gradient, before the "
                    "average; step the optimizer after the backward pass"
                )

    def find_late(self) -> list[int]:
        """The positions in `trained` of those with a gradient that came after its hand-over."""
        return [
            position
            for position, slot in enumerate(self.trained)
            if slot.arrivals > slot.most_arrivals and slot.has_gradient_elsewhere()
            if slot.parameter.grad is not None and self._accepts(slot, slot.parameter.grad)
        ]

    def add_late(self, positions: list[int], weight: float) -> None:
        """Collective. A mean of sums is the sum of the means."""
        views = {slot: slot.view for at in positions if (slot := self.trained[at]).view is not None}
        late = {
            slot.name: slot.parameter.grad.resolve_conj().resolve_neg().contiguous()
            if slot.parameter.grad is not None and slot.has_gradient_elsewhere()
            else torch.zeros_like(view)
            for slot, view in views.items()
        }
        average(Loan(self._context).of(late), weight=weight)
        for slot, view in views.items():
            view.add_(late[slot.name])

    def publish(self, unused: set[int]) -> None:
        """Ends the pass. The parameters at `unused` in `trained` are left with no gradient."""
        for position, slot in enumerate(self.trained):
            if position in unused or slot.view is None:
                slot.take_gradient_away()
            else:
                slot.return_average(slot.view)
            slot.most_arrivals = max(slot.most_arrivals, slot.arrivals)
            slot.arrivals, slot.is_handed_over, slot.destination = 0, False, None
        self._arrived.clear()

    def discard(self) -> bool:
        """Ends a failed pass with no gradients. Says whether the other ranks will know of it."""
        reduction, self._reduction = self._reduction, None
        if reduction is not None:
            reduction._core.drop()
        self.refusal = ""
        for slot in self.trained:
            if slot.arrivals > 0 and slot.parameter.grad is not slot.held_tensor():
                slot.parameter.grad = None  # The pass has made it, so it is not set aside.
            slot.arrivals = 0
        self.publish(set(range(len(self.trained))))
        if self._copy is not None and not self._copy.valid and not self._context.failed:
            self._copy.zero()
        return reduction is not None

    def _accepts(self, slot: Slot, gradient: torch.Tensor) -> bool:
        if gradient.layout != torch.strided:
            self.refusal = f"the gradient of {slot.name!r} is sparse; make it dense, or ignore it"
        elif gradient.requires_grad:
            self.refusal = (
                f"the gradient of {slot.name!r} has a graph, which an average would lose; use "
                "torch.autograd.grad in place of backward(create_graph=True)"
            )
        return gradient.layout == torch.strided and not gradient.requires_grad

    def _start(self, copy: WorkingCopy, weight: float) -> Reduction:
        if self._device.type == "cuda":
            self._stream = torch.cuda.current_stream(self._device)
        self._reduction = start_average(copy, weight=weight, stream=self._stream)
        return self._reduction

    def _hand_over(self, slot: Slot) -> None:
        if slot.is_handed_over or slot.view is None or self._reduction is None:
            return
        self.move_in(slot, is_for_average=True)
        slot.is_used = slot.parameter.grad is not None
        if not slot.is_used:
            slot.view.zero_()
        slot.is_handed_over = True
        self._follow_current_stream()
        self._reduction._core.ready(slot.array_name)

    def _follow_current_stream(self) -> None:
        """Each gradient is computed on the stream of its forward pass."""
        if self._stream is not None:
            current = torch.cuda.current_stream(self._device)
            if current != self._stream:
                self._stream.wait_stream(current)

    def _allocate(self) -> WorkingCopy:
        """Collective. Every rank takes the order of the first that has seen any gradient."""
        own = [slot.name for slot in self._arrived]
        orders = self._context.all_gather(json.dumps(own).encode() if own else b"")
        with self._context._input_to("start_average"):
            return self._lay_out(json.loads(next(filter(None, orders), b"[]")))

    def _lay_out(self, names: list[str]) -> WorkingCopy:
        order = {name: at for at, name in enumerate(names)}
        slots = sorted(self.trained, key=lambda slot: order.get(slot.name, len(order)))
        arrays = {}
        # An average goes from the last array to the first.
        for slot in reversed(slots):
            dtype, shape, _ = _form_of(slot.parameter)
            axes = _memory_order(slot.parameter)
            # The name has what else must be the same on every rank.
            permuted = f" with its axes in the order {axes}" if axes != sorted(axes) else ""
            slot.array_name = slot.name + permuted + self._suffix
            parts = [2] if dtype.is_complex else []
            arrays[slot.array_name] = dtype.to_real(), [shape[axis] for axis in axes] + parts

        torch.cuda.empty_cache()  # PyTorch would keep what the activations had.
        copy = WorkingCopy.allocate(self._context, arrays)
        for slot in self.trained:
            view = from_dlpack(copy[slot.array_name])
            if slot.parameter.is_complex():
                view = torch.view_as_complex(view)
            axes = _memory_order(slot.parameter)
            slot.set_view(view.permute([axes.index(axis) for axis in range(len(axes))]).detach())
        self._copy, self.order = copy, [slot.name for slot in slots]
        return copy
