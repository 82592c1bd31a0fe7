"""What keeps one rank's copy of a data-parallel model in step with the others."""

import functools
import weakref
from collections.abc import Iterable

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from ._backward import Backward, is_in_backward, keeps_graph, reaches_every_leaf, uncompiled
from ._buffers import Buffers
from ._context import Context
from ._errors import ArgumentError
from ._gradient_slot import Slot
from ._gradients import Gradients
from ._loan import Loan
from ._module_tensors import ModuleTensors
from ._reductions import broadcast, name_broadcast
from ._save_guard import guard_saves
from ._step_report import StepReport, exchange

# For each parameter, a weak reference to the replica that averages its gradient.
_OWNERS = WeakIdKeyDictionary()
_Hooks = dict[Slot, tuple[RemovableHandle, RemovableHandle]]


class Replica:
    def __init__(self, context: Context, module: nn.Module, ignore: Iterable[str]) -> None:
        """Collective. Gives the module the parameters and buffers of rank 0's."""
        self.context = context
        self.syncs = True
        self.weight: float | None = None
        self.reuses_gradients = False
        """Whether `steps` has seen any rank use a step's gradients in the next."""
        self._module = module
        with context._input_to(name_broadcast(0)):
            self._tensors = ModuleTensors(module, ignore)
            everything = self._tensors.find()
            copy = Loan(context).of(everything)
        broadcast(copy)
        torch.autograd.graph.increment_version(
            [tensor for tensor in everything.values() if not tensor.is_inference()]
        )
        self.buffers = Buffers(context, self._tensors, set(everything))
        self._parameters = self._tensors.parameters()
        self._note_structure()

        self._backward = Backward.of(context)
        self._backward.models_made += 1
        number = self._backward.models_made
        slots = self._claim_parameters()
        self._gradients = Gradients(context, slots, f" of model {number}" if number > 1 else "")
        self._hooks: _Hooks = {slot: self._add_hooks(slot) for slot in slots}
        weakref.finalize(self, _remove_hooks, self._hooks).atexit = False
        self._save_guard = guard_saves(context, module)
        # Two NCCL communicators can deadlock if ranks launch their work in different orders.
        self._may_overlap = not any(isinstance(each, nn.SyncBatchNorm) for each in module.modules())
        self._why_retired = ""
        self._group = context._group

        # Since the last average:
        self._forwards_without_backward: set[object] = set()
        self._accumulated_weights: set[float | None] = set()
        # In the running pass:
        self._has_reached_an_output = False
        self._keeps_graph = False

    def before_forward(self) -> object:
        """Returns what `after_forward` needs."""
        forward = object()
        if is_in_backward():
            return forward
        self._backward.forget_failed_pass()
        self._follow_regroup()
        self.buffers.catch_up()
        if torch.is_grad_enabled():
            self._require_same_parameters()
        if torch.is_grad_enabled() and self._module.training:
            self._forwards_without_backward.add(forward)
        return forward

    def after_forward(self, forward: object, outputs: list[torch.Tensor]) -> None:
        nodes = [output.grad_fn for output in outputs if output.grad_fn is not None]
        for node in nodes:
            node.register_prehook(functools.partial(uncompiled(Replica._on_output), self, forward))
        # Without a hook it stays in the count, which is the same on ranks that are in step.
        if not nodes and not self._would_average():
            self._forwards_without_backward.discard(forward)

    def begin(self, overlaps: bool) -> None:
        self._follow_regroup()
        self._keeps_graph = keeps_graph()
        self._gradients.begin(self._weight(), overlaps and self._may_overlap)

    def finish(self, has_no_pass: bool = False) -> None:
        """Collective. Leaves the mean gradients, or else raises and leaves none."""
        try:
            with torch.no_grad():
                self._gradients.average(self._weight())
                self._reconcile(has_no_pass)
        except BaseException:
            self._gradients.discard()
            raise
        finally:
            self._start_afresh()

    def abandon(self) -> None:
        skipped = (
            set() if self._gradients.discard() else {*self._forwards_without_backward, object()}
        )
        self._start_afresh()
        self._forwards_without_backward = skipped

    def clear_gradients(self) -> None:
        for slot in self._gradients.slots:
            if self._accumulated_weights and slot.parameter.grad is not None:
                raise ArgumentError(
                    "cannot sit out with gradients from no_sync; call average_gradients instead, "
                    "or zero_grad first"
                )
            slot.take_gradient_away()
        self._accumulated_weights.clear()

    @property
    def gradient_order(self) -> list[str]:
        return self._gradients.order

    def enter_group(self, gradient_order: list[str]) -> None:
        """After a regroup, with the same order on all ranks. Without one, a pass finds it anew."""
        self._group = self.context._group
        self._gradients.adopt(gradient_order)
        self.buffers.start_over()
        self._start_afresh()

    def _follow_regroup(self) -> None:
        if self._group != self.context._group:
            self.enter_group([])

    def _would_average(self) -> bool:
        return self.syncs and any(slot.parameter.requires_grad for slot in self._gradients.slots)

    def _weight(self) -> float:
        return 1 if self.weight is None else self.weight

    def _start_afresh(self) -> None:
        self._forwards_without_backward.clear()
        self._accumulated_weights.clear()
        self._has_reached_an_output = False

    def _reconcile(self, has_no_pass: bool) -> None:
        """Collective. The hosts tell each other what they know, so that none waits for its GPU."""
        gradients = self._gradients
        own = StepReport(
            unused=[at for at, slot in enumerate(gradients.trained) if not slot.is_used],
            late=gradients.find_late(),
            resized=self.buffers.find_resized(),
            forwards_without_backward=len(self._forwards_without_backward),
            has_no_pass=has_no_pass,
            has_no_weight=self.weight == 0,
            reuses_gradients=self.reuses_gradients,
            refusal=gradients.refusal,
        )
        if not self._has_reached_an_output:
            own.oddity = "has not come through the wrapper"
        elif not self._module.training:
            own.oddity = "is in eval mode"
        if self._accumulated_weights - {None, self.weight}:
            own.refusal = (
                "passes that accumulate have different weights; sum their losses, and put one "
                "`weighted` around them all"
            )
        reports = exchange(self.context, own)
        self.reuses_gradients = any(report.reuses_gradients for report in reports)

        counted = [report for report in reports if not report.has_no_weight]
        if late := sorted({position for report in counted for position in report.late}):
            gradients.add_late(late, self._weight())
        gradients.publish(set.intersection(*(set(report.unused) for report in counted)))
        resized = [report.resized for report in reports]
        self.buffers.send(counted[0].ranks[0], resized, defers=self._keeps_graph)

    def _on_output(self, forward: object, _gradients: object) -> None:
        self._forwards_without_backward.discard(forward)
        if self._why_retired and reaches_every_leaf():
            raise ArgumentError(self._why_retired)
        self._backward.watch()
        # A rank takes part even if it has used no parameter.
        if self._would_average():
            self._has_reached_an_output = True
            if reaches_every_leaf():
                self._backward.join(self)

    def _on_gradient(self, slot: Slot) -> None:
        # The program's own hooks may change the gradient, so this one moves behind them.
        handle = self._hooks[slot][1]
        hooks = handle.hooks_dict_ref() or {}
        is_last = next(reversed(hooks)) == handle.id
        if not is_last:
            hooks[handle.id] = hooks.pop(handle.id)
        if self.syncs:
            self._backward.join(self)
        if not slot.is_handed_over:
            slot.fill_set_aside(slot.parameter.grad)
        if self.syncs:
            self._gradients.note_arrival(slot, is_final=is_last)
        else:
            self._accumulated_weights.add(self.weight)
            self._gradients.move_in(slot)

    def _claim_parameters(self) -> list[Slot]:
        """Takes them from any earlier replica. Two replicas may share those that are frozen."""
        for name, parameter in self._parameters.items():
            former = _owner_of(parameter)
            if former is not None and (parameter.requires_grad or former._module is self._module):
                former._retire(name)
        slots = [
            Slot(name, parameter)
            for name, parameter in self._parameters.items()
            if parameter.is_floating_point() or parameter.is_complex()
            if not parameter.is_inference() and _owner_of(parameter) is None
        ]
        for slot in slots:
            _OWNERS[slot.parameter] = weakref.ref(self)
        return slots

    def _retire(self, name: str) -> None:
        self._why_retired = (
            f"cannot train through this wrapper, as its parameter {name!r} has been wrapped "
            "again; wrap modules that share parameters together"
        )
        _remove_hooks(self._hooks)
        if self._save_guard is not None:
            self._save_guard.remove()

    def _add_hooks(self, slot: Slot) -> tuple[RemovableHandle, RemovableHandle]:
        parameter = slot.parameter
        before = unserializable_hook(functools.partial(uncompiled(_before_gradient), slot))
        after = functools.partial(uncompiled(_after_gradient), weakref.ref(self), slot)
        # A frozen parameter takes no hook, but keeps those that it has for when it is trained.
        was_trained = parameter.requires_grad
        parameter.requires_grad_(True)
        handles = (
            parameter.register_hook(before),
            parameter.register_post_accumulate_grad_hook(after),
        )
        parameter.requires_grad_(was_trained)
        return handles

    def _note_structure(self) -> None:
        self._tables = [
            table
            for child in self._module.modules()
            for table in (child._parameters, child._modules)
        ]
        self._entries = [entry for table in self._tables for entry in table.values()]

    def _require_same_parameters(self) -> None:
        """A new parameter would have no hook, and so be trained on each rank alone."""
        entries = [id(entry) for table in self._tables for entry in table.values()]
        if entries == list(map(id, self._entries)):
            return
        known = set(map(id, self._parameters.values()))
        for name, parameter in self._tensors.parameters().items():
            if isinstance(parameter, nn.Parameter) and id(parameter) not in known:
                raise ArgumentError(
                    f"parameter {name!r} has been added or replaced since its module was wrapped; "
                    "wrap the module again"
                )
        self._note_structure()


def _owner_of(parameter: nn.Parameter) -> Replica | None:
    owner: Replica | None = _OWNERS.get(parameter, lambda: None)()
    return None if owner is None or owner._why_retired else owner


def _before_gradient(slot: Slot, _gradient: object) -> None:
    slot.shield()


def _after_gradient(replica: "weakref.ref[Replica]", slot: Slot, _parameter: object) -> None:
    if (owner := replica()) is not None:
        owner._on_gradient(slot)


def _remove_hooks(hooks: _Hooks) -> None:
    for handles in hooks.values():
        for handle in handles:
            handle.remove()
