"""Moves the models and the optimizers from the ranks that have them to those that do not."""

import contextlib
import hashlib
import io
import logging
import os
import pickle
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ._core import UNSAVED
from ._errors import AgreedError, ArgumentError, FatalError
from ._loan import device
from ._optimizer_state import (
    load_onto,
    load_optimizer,
    loads_without_reading,
    map_tensors,
    set_aside,
    tensors_in,
)
from ._parts import fingerprints, part_of
from ._reductions import MULTICAST, Multicast, Role, multicast, start_multicast
from ._tensor_multicast import Forms, Payload, forms_of
from ._training_state import Tensors, TrainingState


class _Parts(NamedTuple):
    """A source's tensors."""

    buffers: Tensors
    parameters: Tensors
    rest: Tensors
    """The modules in `state`, parameters outside the models, and gradients that wait for a step."""
    optimizers: Tensors


class _Offer(NamedTuple):
    """What a source tells the other ranks."""

    held: list[str]
    """The names, among its share, of the frozen tensors that every target has already."""
    digest: bytes
    """Of the forms of its parameters and optimizers. Only one with the first's can send."""
    forms: list[Forms]
    """Those of its parts, and only from the first source, as is the outline."""
    outline: bytes
    """The state dicts and the gradients, with meta tensors in the place of large ones."""


class StateTransfer:
    """All sources send a share of the parameters, and then, during the next step's passes, of the
    optimizers' state. The rest may differ between ranks, and so comes from the first source.
    """

    def __init__(self, training: TrainingState) -> None:
        self._training = training
        self._context = training.context
        self.room = Tensors()
        """Memory that a newcomer has prepared for the optimizers' state."""
        self._is_target = False
        self._may_overlap = False
        # The optimizers' state, while it is on its way.
        self._pending: tuple[Multicast, Payload] | None = None
        self._is_incomplete = False
        _TRANSFERS.add(self)

    def run(self, sources: list[int], held: dict[str, str]) -> None:
        """Collective. `held` has the fingerprints that all other ranks have in common."""
        context, training = self._context, self._training
        self._is_target = self._is_incomplete = context.rank not in sources
        # Before this holds any part of their state itself.
        self._may_overlap = all(map(training.state_wire.can_guard, training.optimizers))
        with context._input_to("all_gather"):
            own, offer = (None, None) if self._is_target else self._offer(sources, held)
        every = context.all_gather(pickle.dumps(offer))
        offers: list[_Offer] = [pickle.loads(every[rank]) for rank in sources]
        left_out = {name for each in offers for name in each.held}
        if offer is None or own is None:
            with self._leaving_on_failure():
                self._take(offers[0], left_out)
            return
        is_first = context.rank == sources[0]
        # The optimizer's state is each rank's own for a parameter whose gradient is.
        is_alike = offer.digest == offers[0].digest and not training.trains_unaveraged()
        try:
            self._give(own, offers[0].forms, left_out, is_first, is_first or is_alike)
        except AgreedError as error:
            logging.getLogger("repliq").warning("the state cannot be passed on: %s", error)
            context.all_gather(b"")  # It raises once the targets have left.

    def is_arriving(self) -> bool:
        """Whether the optimizers' state is on its way to this rank."""
        return self._is_target and self._pending is not None

    def finish(self) -> None:
        """Waits for the optimizers' state, if that is on its way."""
        self._wait()
        self._training.state_wire.disarm(self._wait)

    def abandon(self) -> bool:
        """Before a regroup. Says whether this rank's state is left incomplete."""
        with contextlib.suppress(FatalError):
            self._wait()
        self._training.state_wire.disarm(self._wait)
        if self.is_arriving():
            with self._training.privacy.paused():
                for optimizer in self._training.optimizers:
                    optimizer.state.clear()
        is_incomplete, self._pending, self._is_incomplete = self._is_incomplete, None, False
        return is_incomplete

    def _wait(self) -> None:
        if (pending := self._pending) is None:
            return
        try:
            pending[0].wait()
        except FatalError:
            # A source has lost nothing, and its next collective call raises.
            if self._is_target:
                raise
        self._pending, self._is_incomplete = None, False

    def _offer(self, sources: list[int], held: dict[str, str]) -> tuple[_Parts, _Offer]:
        context, training = self._context, self._training
        model, (states, of_optimizers) = training.model_tensors(), training.optimizer_states()
        share = part_of(
            {name: model[name] for name in model.keys() & held},
            sources.index(context.rank),
            len(sources),
        )
        same = [name for name, own in fingerprints(context, share).items() if own == held[name]]

        parameters = {n: each for n, each in model.items() if isinstance(each, torch.nn.Parameter)}
        buffers = {name: each for name, each in model.items() if name not in parameters}
        parts = _Parts(buffers, Tensors(parameters), {}, of_optimizers)
        positions = training.shared_parameters()
        gradients = training.gradients.offer(list(positions.values()))
        rest = (
            [each.state_dict() for each in training.other_modules],
            [parameter.detach() for parameter in training.trained_outside()],
            {at: gradients[p] for at, p in positions.items() if p in gradients},
        )
        outline = [states, *set_aside(rest, device(context), parts.rest, "rest")]
        forms = [forms_of(part) for part in parts]
        digest = hashlib.sha256(repr([forms[1], forms[3]]).encode()).digest()
        if context.rank != sources[0]:
            return parts, _Offer(same, digest, [], b"")
        torch.save(outline, pickled := io.BytesIO())
        return parts, _Offer(same, digest, forms, pickled.getvalue())

    def _give(
        self, own: _Parts, forms: list[Forms], left_out: set[str], is_first: bool, sends: bool
    ) -> None:
        with self._context._input_to(MULTICAST):
            buffers, parameters, rest, optimizers = (
                Payload(self._context, *each, left_out) for each in zip(forms, own, strict=True)
            )
        role: Role = "source" if sends else "bystander"
        self._multicast(buffers, "source" if is_first else "bystander")
        self._multicast(parameters, role)
        self._multicast(rest, "source" if is_first else "bystander")
        self._start(optimizers, role)
        self._guard()

    def _take(self, offer: _Offer, left_out: set[str]) -> None:
        context, training = self._context, self._training
        for name, (module, field) in training.unset_buffers().items():
            if form := offer.forms[0].get(name):
                setattr(module, field, form.allocate(device(context)))
        model = training.model_tensors()
        _match(model, offer.forms[0] | offer.forms[1])
        room, self.room = training.reusable_optimizer_tensors() | self.room, {}
        buffers, parameters, rest, optimizers = (
            Payload(context, *each, left_out)
            for each in zip(offer.forms, _Parts(model, model, {}, room), strict=True)
        )
        for payload in (buffers, parameters, rest):
            self._multicast(payload, "target")
            payload.write_back()
        self._start(optimizers, "target")

        states, others, outside, gradients = load_onto(device(context), offer.outline)
        own = [[len(group["params"]) for group in o.param_groups] for o in training.optimizers]
        theirs = [[len(group["params"]) for group in each["param_groups"]] for each in states]
        own_outside = training.trained_outside()
        forms = [[(p.dtype, p.shape) for p in each] for each in (outside, own_outside)]
        if (theirs, len(others), forms[0]) != (own, len(training.other_modules), forms[1]):
            raise ArgumentError(
                "a newcomer cannot join the job, which has other optimizers, parameter groups or "
                "state; make them all before the first step"
            )
        others, outside, gradients = _filled((others, outside, gradients), "rest", rest)
        for parameter, values in zip(own_outside, outside, strict=True):
            parameter.detach().copy_(values)
        for other, state in zip(training.other_modules, others, strict=True):
            other.load_state_dict(state)
        shared = training.shared_parameters()
        training.gradients.assign(
            list(shared.values()), {shared[at]: each for at, each in gradients.items()}
        )
        with training.privacy.paused():
            self._load_optimizers(_filled(states, "optimizers", optimizers), optimizers)

    def _load_optimizers(self, states: list[Any], payload: Payload) -> None:
        """Where they keep the very tensors that they are given, those need not be filled yet."""
        optimizers = self._training.optimizers
        if all(map(loads_without_reading, optimizers)):
            for optimizer, state in zip(optimizers, states, strict=True):
                load_optimizer(optimizer, state)
            kept = tensors_in([entry for each in optimizers for entry in each.state.values()])
            if kept.issuperset(payload.tensors.values()):
                return self._guard()
        self.finish()
        for optimizer, state in zip(optimizers, states, strict=True):
            load_optimizer(optimizer, state)

    def _multicast(self, payload: Payload, role: Role) -> None:
        if payload.tensors:
            with self._context._input_to(MULTICAST):
                copy = payload.lend()
            multicast(copy, role)

    def _start(self, payload: Payload, role: Role) -> None:
        with self._context._input_to(MULTICAST):
            copy = payload.lend()
        self._pending = start_multicast(copy, role), payload

    def _guard(self) -> None:
        """Makes any use of the optimizers' state wait for the end of its multicast."""
        if self._may_overlap:
            self._training.state_wire.arm(self._training.optimizers, self._wait)
        else:
            self._wait()

    @contextlib.contextmanager
    def _leaving_on_failure(self) -> Iterator[None]:
        """A rank that cannot take the state must not hold up those that have it."""
        try:
            yield
        except FatalError:
            raise
        except Exception as error:
            self._context._core.fail(f"it cannot take the job's state: {error}")
            raise


_TRANSFERS: "weakref.WeakSet[StateTransfer]" = weakref.WeakSet()


def _before_fork() -> None:
    """A child, which may be there to save a checkpoint, could not wait for a multicast."""
    for transfer in list(_TRANSFERS):
        with contextlib.suppress(FatalError):
            transfer.finish()


os.register_at_fork(before=_before_fork)


def _match(model: Tensors, forms: Forms) -> None:
    """Raises unless a target's model is like the job's, but for the sizes of its buffers."""
    for name in model | forms:
        tensor, form = model.get(name), forms.get(name)
        is_resized = tensor is not None and form is not None and form.shape != tensor.shape
        if UNSAVED in name and (tensor is None or form is None or is_resized):
            continue  # Such as a cache, which each rank fills by itself.
        if tensor is not None and form is not None:
            # Training resizes some buffers, such as those of a quantization observer.
            if is_resized and not isinstance(tensor, torch.nn.Parameter):
                tensor.resize_(form.shape)
            # Gradients are averaged in the order of their parameters' axes.
            if form.fits(tensor) and (not tensor.requires_grad or form.strides == tensor.stride()):
                continue
        own = "missing" if tensor is None else forms_of({name: tensor})[name]
        raise ArgumentError(
            f"a newcomer cannot join the job: {name} is {own} here, and {form or 'missing'} there"
        )


def _filled(outline: Any, path: str, payload: Payload) -> Any:
    """With the payload's tensors in the place of meta tensors."""
    return map_tensors(lambda name, like: payload[name] if like.is_meta else like, outline, path)
