"""All that a training step changes: how to take an attempt back, and give it to newcomers."""

import io
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ._context import Context
from ._core import UNSAVED
from ._data_parallel import DataParallel
from ._errors import ArgumentError, NotFoundError
from ._loan import Loan, device
from ._optimizer_state import load_optimizer, map_tensors, set_aside
from ._shards import Shard
from ._step_memory import Stateful, StepMemory
from ._store import COMMIT_OF_SHARDS, Store


class TrainingState:
    def __init__(
        self,
        models: list[DataParallel],
        optimizers: list[torch.optim.Optimizer],
        others: list[Stateful],
    ) -> None:
        for other in others:
            if not (hasattr(other, "state_dict") and hasattr(other, "load_state_dict")):
                raise ArgumentError(
                    f"{other!r} cannot be state: it needs state_dict and load_state_dict"
                )
        self.models, self.optimizers, self._others = models, optimizers, others
        self._replicas = [model._require_original() for model in models]
        self.context: Context = self._replicas[0].context
        self._modules = [*models, *(each for each in others if isinstance(each, nn.Module))]
        self._memory: StepMemory | None = None
        # Those that steps have been seen to write before the optimizer does.
        self._written_early: set[nn.Parameter] = set()

    def submodules(self) -> list[nn.Module]:
        return list(dict.fromkeys(child for module in self._modules for child in module.modules()))

    def _small_state(self) -> list[Stateful]:
        """All but the tensors of the modules and the optimizers."""
        return [
            *(each for each in self._others if not isinstance(each, nn.Module)),
            _Options(self.optimizers),
            _Extras(self.submodules()),
        ]

    def require_nothing_accumulated(self) -> None:
        if any(replica._accumulated_weights for replica in self._replicas):
            raise ArgumentError(
                "the step has left gradients from no_sync, which the loss of a rank would drop; "
                "put all the passes of an optimizer's step into one `with step:` block"
            )

    def remember(self, everything: bool) -> None:
        self._memory = StepMemory(
            self.submodules(),
            self.optimizers if everything else [],
            self._small_state(),
            [p for each in self.optimizers for group in each.param_groups for p in group["params"]],
            None if everything else self._written_early,
            device(self.context),
        )

    def note_early_writes(self) -> None:
        """From the next step on, such parameters are copied, so that they can be put back."""
        if self._memory is not None:
            self._written_early.update(self._memory.unprotected_writes())

    def forget(self) -> None:
        self._memory = None

    def roll_back(self) -> bool:
        """Says whether all is as it was at `remember`."""
        self.note_early_writes()
        memory, self._memory = self._memory, None
        for module in self._modules:
            module.zero_grad()
        return memory is not None and memory.restore()

    def share(self, is_whole: bool, number: int, loop: int) -> int:
        """Collective. Gives the state to the ranks that lack it, and returns the step's number.

        Each rank that has it commits a part, and goes on. The others fetch from them all at once.
        """
        context = self.context
        own = json.dumps([number if is_whole else -1, loop]).encode()
        claims = [json.loads(claim) for claim in context.all_gather(own)]
        number, their_loop = max(claims)
        if number < 0:
            raise NotFoundError(
                "the job has lost its state: every rank that is left is a newcomer, or was cut "
                "short in a step that had changed parameters; undo=True lets that be run again"
            )
        sources = [rank for rank, claim in enumerate(claims) if claim[0] == number]
        if len(sources) < context.ranks:
            store = Store(context, "training state", lazy=True, writer=sources[0])
            outline = self._commit(store, sources)
        # A collective call between two steps may have returned on only some ranks.
        small, pickled = self._small_state(), io.BytesIO()
        with context._input_to("all_gather"):
            if context.rank == sources[0]:
                torch.save([each.state_dict() for each in small], pickled)
        sent = context.all_gather(pickled.getvalue())[sources[0]]
        if context.rank not in sources:
            self._take(store, outline, their_loop == loop)
        if context.rank != sources[0]:
            states = torch.load(
                io.BytesIO(sent), _keeping_host(device(context)), weights_only=False
            )
            for each, state in zip(small, states, strict=True):
                each.load_state_dict(state)
        return int(number)

    def _model_tensors(self) -> dict[str, torch.Tensor]:
        """Without the caches, whose shapes are each rank's own."""
        return {
            f"model {index}: {name}": tensor
            for index, replica in enumerate(self._replicas)
            for name, tensor in replica._tensors.find().items()
            if name.removeprefix(UNSAVED) not in replica.buffers.caches()
        }

    def _commit(self, store: Store, sources: list[int]) -> bytes:
        """Collective. Returns the first source's state, less the tensors that are in the store."""
        context, place = self.context, device(self.context)
        pickled = io.BytesIO()
        tensors: dict[str, torch.Tensor] = {}
        with store._input_to(COMMIT_OF_SHARDS):
            if context.rank in sources:
                tensors = self._model_tensors()
                optimizers = [each.state_dict() for each in self.optimizers]
                outline = [set_aside(optimizers, place, tensors, "optimizers")]
                tensors = _part_of(tensors, sources.index(context.rank), len(sources))
            if context.rank == sources[0]:
                others = [each.state_dict() for each in self._modules[len(self.models) :]]
                torch.save([*outline, set_aside(others, place, tensors, "state")], pickled)
            real = {n: torch.view_as_real(t) if t.is_complex() else t for n, t in tensors.items()}
        store.commit_shards(Shard(n, t.detach(), t.shape, [0] * t.ndim) for n, t in real.items())
        return context.all_gather(pickled.getvalue())[sources[0]]

    def _take(self, store: Store, outline: bytes, is_in_same_loop: bool) -> None:
        if not is_in_same_loop:
            raise ArgumentError(
                "a newcomer cannot join the job, which is in a later call of steps; make one call "
                "for the whole training"
            )
        place, layout = device(self.context), store.snapshot()
        tensors = {
            name: tensor
            for name, tensor in self._model_tensors().items()
            if UNSAVED not in name or (name in layout and layout[name].shape == tuple(tensor.shape))
        }

        def make_room(path: str, like: torch.Tensor) -> torch.Tensor:
            if like.is_meta:
                tensors[path] = torch.empty_like(like, device=place)
            return tensors.get(path, like)

        optimizers, others = torch.load(io.BytesIO(outline), weights_only=False)
        modules = self._modules[len(self.models) :]
        groups = [len(each["param_groups"]) for each in optimizers]
        if (groups, len(others)) != (
            [len(each.param_groups) for each in self.optimizers],
            len(modules),
        ):
            raise ArgumentError(
                "a newcomer cannot join the job, which has other optimizers, parameter groups or "
                "state; make them all before the first step"
            )
        optimizers = map_tensors(make_room, optimizers, "optimizers")
        others = map_tensors(make_room, others, "state")
        Loan(self.context).of(tensors).pull(layout)
        for optimizer, state in zip(self.optimizers, optimizers, strict=True):
            load_optimizer(optimizer, state)
        for other, state in zip(modules, others, strict=True):
            other.load_state_dict(state)


class _Options:
    """Those of the optimizers' groups, such as their rates."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self._optimizers = optimizers

    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self._optimizers for group in each.param_groups]

    def state_dict(self) -> list[dict[str, Any]]:
        return [{k: v for k, v in group.items() if k != "params"} for group in self._groups()]

    def load_state_dict(self, state: list[dict[str, Any]], /) -> None:
        for group, options in zip(self._groups(), state, strict=False):
            group.update(options)


class _Extras:
    """The extra state of modules, and which of their parameters are trained."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = [
            each for each in modules if type(each).get_extra_state is not nn.Module.get_extra_state
        ]
        self._parameters = [
            p for each in modules for p in each._parameters.values() if p is not None
        ]

    def state_dict(self) -> tuple[list[Any], bytes]:
        extras = [each.get_extra_state() for each in self._modules]
        return extras, bytes(parameter.requires_grad for parameter in self._parameters)

    def load_state_dict(self, state: tuple[list[Any], bytes], /) -> None:
        for module, extra in zip(self._modules, state[0], strict=True):
            module.set_extra_state(extra)
        for parameter, is_trained in zip(self._parameters, state[1], strict=True):
            if parameter.requires_grad != is_trained:
                parameter.requires_grad_(bool(is_trained))


def _keeping_host(place: torch.device) -> Callable[[Any, str], Any]:
    """For torch.load: what lay on another rank's GPU goes to this rank's."""
    return lambda storage, tag: storage if tag == "cpu" else storage.to(device=place)


def _part_of(tensors: Mapping[str, torch.Tensor], part: int, parts: int) -> dict[str, torch.Tensor]:
    """One of `parts` of about equal size. Tied names stay together."""
    loads, owners = [0] * parts, dict[int, int]()
    for name in sorted(tensors, key=lambda name: (-tensors[name].nbytes, name)):
        if id(tensors[name]) not in owners:
            owners[id(tensors[name])] = lightest = loads.index(min(loads))
            loads[lightest] += tensors[name].nbytes
    return {name: tensor for name, tensor in tensors.items() if owners[id(tensor)] == part}
