"""Gives the training state to the ranks of a new group that lack it."""

import hashlib
import io
import json
from typing import NamedTuple

import torch

from ._errors import ArgumentError, NotFoundError, local_error
from ._loan import device
from ._optimizer_state import load_onto
from ._parts import fingerprints, frozen_among
from ._state_transfer import StateTransfer
from ._step_memory import load_between_steps, random_state, set_random_state
from ._training_state import TrainingState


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
    """The ranks find out which of them have the state, the *sources*, and those send it on."""

    def __init__(self, training: TrainingState, loop: int) -> None:
        """`loop` counts the context's calls of `steps`."""
        self._training = training
        self._context = training.context
        self._loop = loop
        self.transfer = StateTransfer(training)
        self.fingerprints: dict[str, str] | None = None
        """Those of a newcomer's frozen tensors, if it has prepared them."""
        # Whether the ranks draw the same random numbers, as far as this one has seen.
        self._shares_random = False
        self._has_taken = False
        self._sources: list[int] = []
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
        self._sources = sources
        self._updates, self._next_check = 0, 2 * len(training.optimizers)
        self._has_taken |= context.rank not in sources

        # A collective call between two steps may have returned on only some ranks.
        small, pickled = training.small_state(), io.BytesIO()
        with context._input_to("all_gather"):
            if context.rank == sources[0]:
                orders = [replica.gradient_order for replica in training.replicas]
                random = random_state(place) if self._shares_random else None
                states = [each.state_dict() for each in small]
                torch.save([orders, random, training.habits, states], pickled)
        sent = context.all_gather(pickled.getvalue())[sources[0]]
        if context.rank not in sources and first.loop != self._loop:
            raise ArgumentError(
                "a newcomer cannot join the job, which is in a later call of steps; make one call "
                "for the whole training"
            )
        if lacking:
            self.transfer.run(sources, dict(set.intersection(*lacking)))
        orders, random, habits, states = load_onto(place, sent)
        self._shares_random = random is not None
        training.habits.adopt(habits)
        if context.rank != sources[0]:
            for each, state in zip(small, states, strict=True):
                load_between_steps(each, state)
            if random is not None:
                set_random_state(random, place)
        for replica, order in zip(training.replicas, orders, strict=True):
            replica.enter_group(order)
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
        own = self._training.trained_fingerprints()
        every = [json.loads(each) for each in self._context.all_gather(json.dumps(own).encode())]
        early = self._training.names_written_early()
        # Early writes may differ between ranks by design, unless all sources have come out alike.
        can_tell = len(self._sources) > 1 and self._context.rank not in self._sources
        for name, fingerprint in own.items():
            witnesses = references if name not in early else self._sources if can_tell else []
            theirs = {every[rank].get(name, fingerprint) for rank in witnesses}
            if len(theirs) != 1 or fingerprint in theirs:
                continue
            message = (
                f"{name} has come to differ from the job's since this rank took its state: the "
                "steps depend on something else, such as the counter of an optimizer's wrapper, or "
                "random numbers that are not PyTorch's. Pass that to `steps` too"
            )
            self._context._core.fail(message)
            raise local_error("mismatch", message)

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
