"""Gives the training state to the ranks of a new group that lack it."""

import hashlib
import io
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ._arriving_state import ArrivingState
from ._core import UNSAVED
from ._errors import ArgumentError, NotFoundError, local_error
from ._loan import Loan, device
from ._optimizer_state import map_tensors, set_aside
from ._parts import as_real, fingerprints, form_of, frozen_among, part_of
from ._shards import Shard
from ._step_memory import load_between_steps, random_state, set_random_state
from ._store import COMMIT_OF_SHARDS, Store
from ._training_state import Tensors, TrainingState


class _Claim(NamedTuple):
    """What a rank says that it has."""

    number: int
    """The step at whose start its state is, or -1."""
    loop: int
    frozen: dict[str, str]
    """Only from a rank without the state."""
    has_failed: bool
    """Whether its last group has ended with an error."""
    has_taken: bool
    """Whether it has ever taken the state from others."""
    random: str


class CatchUp:
    """Each rank that has the state, a *source*, commits a part of it and goes on. The others fetch
    from them all at once: first the model, and then, during their passes, the optimizers' state.
    Tensors of the model that they have already are left out.
    """

    def __init__(self, training: TrainingState, loop: int) -> None:
        """`loop` counts the context's calls of `steps`."""
        self._training = training
        self._context = training.context
        self._loop = loop
        # What a newcomer has prepared: memory for the optimizers, and the frozen tensors' digests.
        self.room = Tensors()
        self.fingerprints: dict[str, str] | None = None
        self._arriving: ArrivingState | None = None
        self._is_taking = False
        # Whether the ranks draw the same random numbers, as far as this one has seen.
        self._shares_random = False
        self._has_taken = False
        # The ranks with which the others compare their parameters, and after how many updates.
        self._references: list[int] = []
        self._next_check = 0
        self._updates = 0

    def run(self, number: int | None, has_failed: bool) -> int:
        """Collective. Takes the step at whose start this rank's state is, and returns the job's.

        `has_failed` says whether this rank's last group has ended with an error.
        """
        context, training, place = self._context, self._training, device(self._context)
        own = json.dumps(self._claim(number, has_failed)).encode()
        claims = [_Claim(*json.loads(each)) for each in context.all_gather(own)]
        first = max(claims, key=lambda claim: claim.number)
        if first.number < 0:
            raise NotFoundError(
                "the job has lost its state: every rank that is left is a newcomer, or was cut "
                "short in a step that cannot be put back"
                + (training.spoiled or "; undo=True lets every step be run again")
            )
        sources = [rank for rank, claim in enumerate(claims) if claim.number == first.number]
        if len(sources) > 1 and any(claims[rank].has_failed for rank in sources):
            sources = self._alike_among(sources)
        if len(sources) > 1:
            self._shares_random = all(claims[rank].random == first.random for rank in sources)
        lacking = [set(each.frozen.items()) for at, each in enumerate(claims) if at not in sources]
        self._references = [rank for rank in sources if not claims[rank].has_taken] or sources[:1]
        self._updates, self._next_check = 0, 2 * len(training.optimizers)
        self._is_taking = context.rank not in sources
        self._has_taken |= self._is_taking
        if lacking:
            store = Store(context, "training state", lazy=True, writer=sources[0])
            outline, left_out = self._commit(store, sources, dict(set.intersection(*lacking)))

        # A collective call between two steps may have returned on only some ranks.
        small, pickled = training.small_state(), io.BytesIO()
        with context._input_to("all_gather"):
            if context.rank == sources[0]:
                orders = [replica.gradient_order for replica in training.replicas]
                random = random_state(place) if self._shares_random else None
                states = [each.state_dict() for each in small]
                torch.save([orders, random, training.habits, states], pickled)
        sent = io.BytesIO(context.all_gather(pickled.getvalue())[sources[0]])
        if context.rank not in sources:
            if first.loop != self._loop:
                raise ArgumentError(
                    "a newcomer cannot join the job, which is in a later call of steps; make one "
                    "call for the whole training"
                )
            self._take(store, outline, left_out)
        orders, random, habits, states = torch.load(sent, _keeping_host(place), weights_only=False)
        self._shares_random = random is not None
        training.habits.adopt(habits)
        if context.rank != sources[0]:
            for each, state in zip(small, states, strict=True):
                load_between_steps(each, state)
            if random is not None:
                set_random_state(random, place)
        for replica, order in zip(training.replicas, orders, strict=True):
            replica.enter_group(order)
        self._is_taking = False
        return first.number

    def note_update(self) -> None:
        """An optimizer has made its step."""
        self._updates += 1

    def check(self) -> None:
        """Collective, between steps. At doubling intervals, compares the ranks' parameters.

        A rank that has taken the state raises, and so leaves the job, if its parameters have moved
        away from those of the ranks that never had to.
        """
        references = self._references
        if len(references) == self._context.ranks or self._updates < self._next_check:
            return
        self._next_check = 2 * max(self._updates, 1)
        own = self._training.trained_fingerprints(less_early=True)
        every = [json.loads(each) for each in self._context.all_gather(json.dumps(own).encode())]
        theirs = every[references[0]]
        differing = [name for name in own if theirs.get(name, own[name]) != own[name]]
        if differing and all(every[rank] == theirs for rank in references):
            name = differing[0]
            message = (
                f"{name} has come to differ from the job's since this rank took its state: the "
                "steps depend on something else, such as the counter of an optimizer's wrapper, or "
                "random numbers that are not PyTorch's. Pass that to `steps` too"
            )
            self._context._core.fail(message)
            raise local_error("mismatch", message)

    def finish(self) -> None:
        """Waits for the optimizers' state, if that is on its way."""
        if self._arriving is not None:
            self._arriving.load()
            self._arriving = None

    def abandon(self) -> bool:
        """Before a regroup, which no fetch outlives. Says whether the state is left incomplete."""
        arriving, self._arriving = self._arriving, None
        return (arriving is not None and arriving.drop()) or self._is_taking

    def _claim(self, number: int | None, has_failed: bool) -> _Claim:
        frozen, self.fingerprints = self.fingerprints, None
        if number is None:
            if frozen is None:
                frozen = fingerprints(self._context, frozen_among(self._training.model_tensors()))
            return _Claim(-1, self._loop, frozen, has_failed, True, "")
        random = bytes(torch.cat(random_state(device(self._context))).tolist())
        digest = hashlib.sha256(random).hexdigest()
        return _Claim(number, self._loop, {}, has_failed, self._has_taken, digest)

    def _alike_among(self, ranks: list[int]) -> list[int]:
        """Collective. Those with the first one's trained parameters and modules of `state`.

        A failure may have cut short a call between two steps that was writing them.
        """
        own = {}
        if self._context.rank in ranks:
            own = self._training.trained_fingerprints() | self._training.other_fingerprints()
        every = self._context.all_gather(hashlib.sha256(json.dumps(own).encode()).digest())
        return [rank for rank in ranks if every[rank] == every[ranks[0]]]

    def _commit(
        self, store: Store, sources: list[int], held: dict[str, str]
    ) -> tuple[bytes, set[str]]:
        """Collective. `held` has the fingerprints that all other ranks have in common.

        Returns the first source's state less its large tensors, and the names that were left out.
        """
        context, training = self._context, self._training
        pickled, tensors, same = io.BytesIO(), Tensors(), list[str]()
        with store._input_to(COMMIT_OF_SHARDS):
            if context.rank in sources:
                model, share = training.model_tensors(), (sources.index(context.rank), len(sources))
                tensors = part_of({name: model.pop(name) for name in model.keys() & held}, *share)
                same = [n for n, own in fingerprints(context, tensors).items() if own == held[n]]
                tensors = {name: tensors[name] for name in tensors.keys() - same}
                states, of_optimizers = training.optimizer_states()
                tensors |= part_of(model, *share) | part_of(of_optimizers, *share)
            if context.rank == sources[0]:
                gradients = training.gradients()
                rest = (
                    [each.state_dict() for each in training.other_modules],
                    {at: gradients[p] for at, p in enumerate(training.trained()) if p in gradients},
                )
                torch.save([states, *set_aside(rest, device(context), tensors, "rest")], pickled)
            real = {name: as_real(tensor) for name, tensor in tensors.items()}
        store.commit_shards(Shard(n, t, t.shape, [0] * t.ndim) for n, t in real.items())
        reports = context.all_gather(json.dumps(same).encode())
        left_out = {name for report in reports for name in json.loads(report)}
        return context.all_gather(pickled.getvalue())[sources[0]], left_out

    def _take(self, store: Store, outline: bytes, left_out: set[str]) -> None:
        training, version = self._training, store.snapshot()
        states, others, gradients = torch.load(io.BytesIO(outline), weights_only=False)
        own = [[len(group["params"]) for group in o.param_groups] for o in training.optimizers]
        theirs = [[len(group["params"]) for group in each["param_groups"]] for each in states]
        if (theirs, len(others)) != (own, len(training.other_modules)):
            raise ArgumentError(
                "a newcomer cannot join the job, which has other optimizers, parameter groups or "
                "state; make them all before the first step"
            )
        shapes = {name: tuple(version._core.info(name).shape) for name in version._every_name()}
        tensors = {
            name: tensor
            for name, tensor in training.model_tensors().items()
            if name not in left_out
            if UNSAVED not in name or shapes.get(name) == tuple(as_real(tensor).shape)
        }
        # Training resizes some buffers, such as those of a quantization observer.
        for name, tensor in tensors.items():
            if not isinstance(tensor, torch.nn.Parameter) and not tensor.is_complex():
                if (shape := shapes.get(name, tensor.shape)) != tensor.shape:
                    tensor.resize_(shape)
        others, gradients = self._make_room((others, gradients), "rest", tensors)
        Loan(self._context).of(tensors).pull(version)
        for other, state in zip(training.other_modules, others, strict=True):
            other.load_state_dict(state)
        trained = training.trained()
        training.set_gradients({trained[at]: each for at, each in gradients.items()})

        tensors = {}
        states = self._make_room(states, "optimizers", tensors)
        self.room.clear()
        staged = Loan(self._context).of(tensors).stage(version)
        self._arriving = ArrivingState(training.optimizers, states, staged, training.note_arrival)
        if self._arriving.needs_load_now:
            self.finish()

    def _make_room(self, outline: Any, path: str, tensors: Tensors) -> Any:
        """Puts real tensors in the place of meta tensors, and adds them to `tensors`."""

        def replace(name: str, like: torch.Tensor) -> torch.Tensor:
            if not like.is_meta:
                return like
            room = self.room.get(name)
            if room is None or form_of(room) != form_of(like):
                room = torch.empty_like(like, device=device(self._context))
            tensors[name] = room
            return room

        return map_tensors(replace, outline, path)


def _keeping_host(place: torch.device) -> Callable[[Any, str], Any]:
    """For torch.load: what lay on another rank's GPU goes to this rank's."""
    return lambda storage, tag: storage if tag == "cpu" else storage.to(device=place)
