"""What keeps one rank's copy of a data-parallel model in step with the others."""

import collections
import functools
import json
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from ._backward import Backward, is_in_backward, reaches_every_leaf, uncompiled
from ._context import Context
from ._core import ErrorCode
from ._errors import ArgumentError, make_error
from ._gradients import Gradients, Slot
from ._loan import Loan
from ._module_tensors import ModuleTensors
from ._reductions import broadcast, name_broadcast

# For each parameter, the replica that has wrapped it last.
_OWNERS = WeakIdKeyDictionary()


@dataclass
class _Report:
    """What a rank tells the others after a backward pass. In most steps that is nothing."""

    unused: list[int] = field(default_factory=list)
    late: list[int] = field(default_factory=list)
    # The new shapes of buffers outside the state dict. One that has gone has none.
    resized: dict[str, list[int] | None] = field(default_factory=dict)
    forwards_without_backward: int = 0
    has_no_weight: bool = False
    sits_out: bool = False
    refusal: str = ""

    def encode(self) -> bytes:
        unusual = {key: value for key, value in vars(self).items() if value}
        return json.dumps(unusual).encode() if unusual else b""


class Replica:
    def __init__(self, context: Context, module: nn.Module, ignore: Iterable[str]) -> None:
        """Collective. Gives the module the parameters and buffers of rank 0's."""
        self.syncs = True
        self.weight = 1.0
        self.sits_out = False
        # Buffers outside the state dict whose shapes have come to differ between the ranks.
        self.caches: set[str] = set()
        self.context = context
        self._module = module
        with context._input_to(name_broadcast(0)):
            self._tensors = ModuleTensors(module, ignore)
            everything = self._tensors.find()
            copy = Loan(context).of(everything)
        broadcast(copy)
        torch.autograd.graph.increment_version(
            [tensor for tensor in everything.values() if not tensor.is_inference()]
        )
        self._saved = set(everything)
        self._buffers = Loan(context)
        self._unsaved_shapes: dict[str, list[int]] = {}
        self._find_resized(self._tensors.buffers())

        self._backward = Backward.of(context)
        self._backward.models_made += 1
        number = self._backward.models_made
        self._parameters = self._tensors.parameters()
        self._note_structure()
        slots = [
            Slot(name, parameter)
            for name, parameter in self._parameters.items()
            if (parameter.is_floating_point() or parameter.is_complex())
            and not parameter.is_inference()
        ]
        self._gradients = Gradients(context, slots, f" of model {number}" if number > 1 else "")
        self._hooks = {slot: self._add_hooks(slot) for slot in slots}
        weakref.finalize(self, _remove_hooks, self._hooks).atexit = False
        self._forwards_without_backward: set[object] = set()

    def after_forward(self, outputs: list[torch.Tensor]) -> None:
        self._backward.forget_failed_pass()
        self._require_same_parameters()
        nodes = [output.grad_fn for output in outputs if output.grad_fn is not None]
        forward = object()
        if nodes and self.syncs and self._module.training and not is_in_backward():
            self._forwards_without_backward.add(forward)
        for node in nodes:
            node.register_prehook(functools.partial(uncompiled(Replica._on_output), self, forward))

    def begin(self, overlaps: bool) -> None:
        self._gradients.begin(self.weight, overlaps)

    def finish(self) -> None:
        """Collective. Leaves the mean gradients, or else raises and leaves none."""
        try:
            with torch.no_grad():
                self._gradients.average(self.weight)
                self._reconcile()
        except BaseException:
            self._gradients.discard()
            raise
        finally:
            self._forwards_without_backward.clear()

    def abandon(self) -> None:
        if self._gradients.discard():
            self._forwards_without_backward.clear()
        else:
            self._forwards_without_backward.add(object())

    def own_caches(self) -> list[str]:
        return [name for name in self._tensors.buffers() if name in self.caches]

    def clear_gradients(self) -> None:
        for slot in self._gradients.slots:
            slot.parameter.grad = None

    def _reconcile(self) -> None:
        """Collective. The hosts tell each other what they know, so that none waits for its GPU."""
        gradients = self._gradients
        buffers = {n: b for n, b in self._tensors.buffers().items() if n not in self.caches}
        own = _Report(
            unused=[at for at, slot in enumerate(gradients.trained) if not slot.is_used],
            late=gradients.find_late(),
            resized=self._find_resized(buffers),
            forwards_without_backward=len(self._forwards_without_backward),
            has_no_weight=self.weight == 0,
            sits_out=self.sits_out,
            refusal=gradients.refusal,
        )
        # Each distinct report, with the ranks that gave it.
        ranks_of = collections.defaultdict(list)
        for rank, text in enumerate(self.context.all_gather(own.encode())):
            ranks_of[text].append(rank)
        reports = [
            (_Report(**json.loads(text or b"{}")), ranks) for text, ranks in ranks_of.items()
        ]
        _require_in_step(reports)

        counted = [(report, ranks) for report, ranks in reports if not report.has_no_weight]
        if late := sorted({position for report, _ in counted for position in report.late}):
            gradients.add_late(late, self.weight)
        gradients.publish(set.intersection(*(set(report.unused) for report, _ in counted)))

        for name in {name for report, _ in reports for name in report.resized}:
            if len({str(report.resized.get(name, "as before")) for report, _ in reports}) > 1:
                self.caches.add(name)
        if buffers := {name: each for name, each in buffers.items() if name not in self.caches}:
            root = counted[0][1][0]
            with self.context._input_to(name_broadcast(root)):
                copy = self._buffers.of(buffers)
            broadcast(copy, root=root)

    def _find_resized(self, buffers: dict[str, torch.Tensor]) -> dict[str, list[int] | None]:
        before = self._unsaved_shapes
        now = {name: list(each.shape) for name, each in buffers.items() if name not in self._saved}
        self._unsaved_shapes = now
        return {name: now.get(name) for name in before | now if before.get(name) != now.get(name)}

    def _on_output(self, forward: object, _gradients: object) -> None:
        self._forwards_without_backward.discard(forward)
        self._backward.watch()
        # A rank takes part even if it has used no parameter.
        is_trained = any(slot.parameter.requires_grad for slot in self._gradients.slots)
        if self.syncs and is_trained and reaches_every_leaf():
            self._backward.join(self)

    def _on_gradient(self, slot: Slot) -> None:
        if self.syncs:
            self._backward.join(self)
            self._gradients.note_arrival(slot)
        else:
            self._gradients.move_in(slot)

    def _add_hooks(self, slot: Slot) -> list[RemovableHandle]:
        parameter = slot.parameter
        if (former := _OWNERS.get(parameter, lambda: None)()) is not None:
            former._release(parameter)
        _OWNERS[parameter] = replica = weakref.ref(self)
        before = unserializable_hook(functools.partial(uncompiled(_before_gradient), slot))
        after = functools.partial(uncompiled(_after_gradient), replica, slot)
        # A frozen parameter takes no hook, but keeps those that it has for when it is trained.
        was_trained = parameter.requires_grad
        parameter.requires_grad_(True)
        handles = [
            parameter.register_hook(before),
            parameter.register_post_accumulate_grad_hook(after),
        ]
        parameter.requires_grad_(was_trained)
        return handles

    def _release(self, parameter: nn.Parameter) -> None:
        (slot,) = (slot for slot in self._hooks if slot.parameter is parameter)
        _remove_hooks({slot: self._hooks.pop(slot)})
        self._gradients.slots.remove(slot)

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


def _before_gradient(slot: Slot, _gradient: object) -> None:
    slot.shield()


def _after_gradient(replica: "weakref.ref[Replica]", slot: Slot, _parameter: object) -> None:
    if (owner := replica()) is not None:
        owner._on_gradient(slot)


def _remove_hooks(hooks: dict[Slot, list[RemovableHandle]]) -> None:
    for handles in hooks.values():
        for handle in handles:
            handle.remove()


def _require_in_step(reports: list[tuple[_Report, list[int]]]) -> None:
    """Raises the same AgreedError on every rank, or none."""
    for report, ranks in reports:
        if report.refusal:
            message = f"rank {ranks[0]}: {report.refusal}"
            raise make_error("agreed", ErrorCode.invalid_argument, message, ranks)
    counts = [(r.forwards_without_backward, ranks) for r, ranks in reports if not r.sits_out]
    fewest = min(counts, default=(0, []))[0]
    if ahead := sorted(rank for count, ranks in counts if count > fewest for rank in ranks):
        message = (
            f"rank {ahead[0]} has skipped a backward pass, and is a step ahead of the others. To "
            "leave out a batch, call sit_out; to evaluate, use torch.no_grad or eval"
        )
        raise make_error("agreed", ErrorCode.mismatch, message, ahead)
