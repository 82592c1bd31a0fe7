"""All that a training step changes: how to take an attempt back, and give it to newcomers."""

import copy
import io
import json
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import nn

from ._context import Context
from ._core import UNSAVED
from ._data_parallel import DataParallel
from ._errors import ArgumentError, NotFoundError
from ._loan import Loan, device
from ._optimizer_state import load_optimizer, map_tensors, travels_in_place
from ._shards import Shard
from ._store import COMMIT_OF_SHARDS, Store


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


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
        self._memory: _Memory | None = None

    def require_nothing_accumulated(self) -> None:
        if any(replica._accumulated_weights for replica in self._replicas):
            raise ArgumentError(
                "the step has left gradients from no_sync, which the loss of a rank would drop; "
                "put all the passes of an optimizer's step into one `with step:` block"
            )

    def remember(self, everything: bool) -> None:
        small = [each for each in self._others if not isinstance(each, nn.Module)]
        self._memory = _Memory(
            self._modules, self.optimizers, small, device(self.context), everything
        )

    def forget(self) -> None:
        self._memory = None

    def roll_back(self) -> bool:
        """Says whether all is as it was at `remember`."""
        memory, self._memory = self._memory, None
        for module in self._modules:
            module.zero_grad()
        return memory is not None and memory.restore()

    def share(self, is_whole: bool, number: int, loop: int) -> int:
        """Collective. Gives the state to the ranks that lack it, and returns the step's number.

        Each rank that has it commits a part, and goes on. The others fetch from them all at once.
        """
        context = self.context
        claims = context.all_gather(json.dumps([number, loop] if is_whole else None).encode())
        sources = [rank for rank, claim in enumerate(claims) if json.loads(claim)]
        if not sources:
            raise NotFoundError("the job has lost its state: no rank that is left has all of it")
        number, their_loop = json.loads(claims[sources[0]])
        if len(sources) < context.ranks:
            store = Store(context, "training state", lazy=True, writer=sources[0])
            outline = self._commit(store, sources)
            if not is_whole:
                self._take(store, outline, their_loop == loop)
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

        def set_aside(path: str, tensor: torch.Tensor) -> torch.Tensor:
            if not travels_in_place(tensor, place):
                return tensor
            tensors[path] = tensor
            return torch.empty_like(tensor, device="meta")

        with store._input_to(COMMIT_OF_SHARDS):
            if context.rank in sources:
                tensors = self._model_tensors()
                optimizers = [each.state_dict() for each in self.optimizers]
                outline = [map_tensors(set_aside, optimizers, "optimizers")]
                tensors = _part_of(tensors, sources.index(context.rank), len(sources))
            if context.rank == sources[0]:
                others = [each.state_dict() for each in self._others]
                torch.save([*outline, map_tensors(set_aside, others, "state")], pickled)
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
        if (len(optimizers), len(others)) != (len(self.optimizers), len(self._others)):
            raise ArgumentError("the job has given steps other optimizers, or other state")
        optimizers = map_tensors(make_room, optimizers, "optimizers")
        others = map_tensors(make_room, others, "state")
        Loan(self.context).of(tensors).pull(layout)
        for optimizer, state in zip(self.optimizers, optimizers, strict=True):
            load_optimizer(optimizer, state)
        for other, state in zip(self._others, others, strict=True):
            other.load_state_dict(state)


def _part_of(tensors: Mapping[str, torch.Tensor], part: int, parts: int) -> dict[str, torch.Tensor]:
    """One of `parts` of about equal size. Tied names stay together."""
    loads, owners = [0] * parts, dict[int, int]()
    for name in sorted(tensors, key=lambda name: (-tensors[name].nbytes, name)):
        if id(tensors[name]) not in owners:
            owners[id(tensors[name])] = lightest = loads.index(min(loads))
            loads[lightest] += tensors[name].nbytes
    return {name: tensor for name, tensor in tensors.items() if owners[id(tensor)] == part}


class _Memory:
    """What a step may change before its optimizer does, and with `everything` all the rest too."""

    def __init__(
        self,
        modules: list[nn.Module],
        optimizers: list[torch.optim.Optimizer],
        small: list[Stateful],
        place: torch.device,
        everything: bool,
    ) -> None:
        children = [child for module in modules for child in module.modules()]
        parameters = {
            p: None for child in children for p in child._parameters.values() if p is not None
        }
        parameters |= {
            p: None for each in optimizers for g in each.param_groups for p in g["params"]
        }
        self._buffers = [
            (child, name, buffer, buffer.detach().clone())
            for child in children
            for name, buffer in child._buffers.items()
            if buffer is not None and name not in child._non_persistent_buffers_set
        ]
        self._values = [(p, p.detach().clone()) for p in parameters] if everything else []
        self._writes = [] if everything else [(p, p._version) for p in parameters]
        self._optimizers = [
            (each, copy.deepcopy(each.state_dict())) for each in optimizers if everything
        ]
        self._groups = [
            (group, copy.deepcopy({key: value for key, value in group.items() if key != "params"}))
            for each in optimizers
            for group in each.param_groups
        ]
        self._small = [(each, copy.deepcopy(each.state_dict())) for each in small]
        self._place = place
        self._random = torch.get_rng_state()
        self._gpu_random = torch.cuda.get_rng_state(place) if place.type == "cuda" else None

    @torch.no_grad()
    def restore(self) -> bool:
        """Says whether it could."""
        for child, name, buffer, values in self._buffers:
            child._buffers[name] = buffer.copy_(values)
        for parameter, values in self._values:
            parameter.copy_(values)
        for group, options in self._groups:
            group.update(options)
        for optimizer, state in self._optimizers:
            load_optimizer(optimizer, state)
        for other, state in self._small:
            other.load_state_dict(state)
            # A gradient scaler remembers, outside its state, that it has unscaled.
            getattr(other, "_per_optimizer_states", {}).clear()
        torch.set_rng_state(self._random)
        if self._gpu_random is not None:
            torch.cuda.set_rng_state(self._gpu_random, self._place)
        return all(parameter._version == writes for parameter, writes in self._writes)
