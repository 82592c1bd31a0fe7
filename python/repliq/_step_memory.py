"""What it takes to put a training step back."""

import copy
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import nn

from ._attributes import Attributes
from ._context import Context
from ._loan import device
from ._optimizer_state import load_optimizer, loads_plainly, parameters_of
from ._tripwire import Tripwire
from ._undo_log import UndoLog
from ._write_watch import WriteWatch

# Names a tensor alike on all ranks: a parameter by its position, and any other by its path.
Key = int | str
_OPTIMIZER = "optimizer "


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def is_scaler(state: Stateful) -> bool:
    return hasattr(state, "_per_optimizer_states")


def load_between_steps(stateful: Stateful, state: Any) -> None:
    stateful.load_state_dict(state)
    # A gradient scaler remembers, outside its state, how far it has come in a step.
    getattr(stateful, "_per_optimizer_states", {}).clear()


def random_state(place: torch.device) -> list[torch.Tensor]:
    on_gpu = [torch.cuda.get_rng_state(place)] if place.type == "cuda" else []
    return [torch.get_rng_state(), *on_gpu]


def set_random_state(state: list[torch.Tensor], place: torch.device) -> None:
    torch.set_rng_state(state[0])
    if place.type == "cuda":
        torch.cuda.set_rng_state(state[1], place)


def _numbers_of(optimizer: torch.optim.Optimizer) -> dict[str, float]:
    """Those among its attributes, such as a wrapper's count of its passes."""
    return {name: each for name, each in vars(optimizer).items() if isinstance(each, int | float)}


@dataclass
class Habits:
    """What the job has learned of its blocks. A newcomer takes it over."""

    attempts: int = 0
    written_early: set[Key] = field(default_factory=set)
    """The tensors that blocks have been seen to write before the optimizer's step."""

    def is_thorough(self) -> bool:
        """Whether this attempt compares all values, even if it succeeds.

        The period is a prime, so that it comes to meet a write that has another.
        """
        return self.attempts <= 8 or self.attempts % 61 == 0

    def adopt(self, other: "Habits") -> None:
        self.attempts = other.attempts
        self.written_early |= other.written_early


class StepMemory:
    """It copies what is small. Parameters and the optimizers' tensors it only watches, unless
    blocks are known to write them early.

    If the optimizers' state `is_out_of_reach`, no write gets there without a lookup. It is then
    left alone until the tripwire tells of one.
    """

    def __init__(
        self,
        modules: list[nn.Module],
        parameters: list[nn.Parameter],
        optimizers: list[torch.optim.Optimizer],
        small: list[Stateful],
        habits: Habits | None,
        context: Context,
        state_wire: Tripwire,
        is_out_of_reach: bool,
    ) -> None:
        """With no `habits` it copies everything."""
        self.keys: dict[torch.Tensor, Key] = {}
        self._habits = habits
        self._optimizers = optimizers
        self._log = UndoLog()
        self._place, self._context = device(context), context
        self._is_thorough = habits is None or habits.is_thorough()
        self._wire = state_wire
        written_early = () if habits is None else habits.written_early
        if habits is None or any(str(key).startswith(_OPTIMIZER) for key in written_early):
            state_wire.trip()
            is_out_of_reach = False
        for module in modules:
            self._log.note_module(module)
            for buffer in module._buffers.values():
                if buffer is not None:
                    self._log.note_values(buffer)
        for optimizer in optimizers:
            groups = optimizer.param_groups
            for container in (groups, *groups, *(group["params"] for group in groups)):
                self._log.note_container(container)
        self._numbers = {each: _numbers_of(each) for each in optimizers}
        self._state_dicts = {
            each: copy.deepcopy(each.state_dict())
            for each in optimizers
            if habits is None and not loads_plainly(each)
        }

        passed = self._copy_or_pass({each: at for at, each in enumerate(parameters)})
        known = None if habits is None else habits.written_early
        self.attributes = Attributes(modules, self._log, self.keys, known)
        self.keys = {**self.attributes.names, **self.keys}
        watched = [each for each in passed if not nn.parameter.is_lazy(each)]
        is_first = habits is not None and habits.attempts == 1  # Nothing has been learned yet.
        for parameter in watched:
            if is_first and parameter.requires_grad:
                self._log.note_values(parameter, on_host=True)
            else:
                self._log.note_memory(parameter)
        self._small = [(each, copy.deepcopy(each.state_dict())) for each in small]
        self._random = random_state(self._place)

        self._states = {o: state_wire.state_of(o) for o in optimizers if o not in self._state_dicts}
        self._watches = [WriteWatch(context, watched)]
        self._on_use: list[WriteWatch] = []
        if is_out_of_reach:
            state_wire.arm(optimizers, self._before_use_of_state)
        else:
            self._watch_states()

    def _watch_states(self) -> None:
        if tensors := self._copy_or_pass(self._find_in_states()):
            self._watches.append(WriteWatch(self._context, tensors))

    def _before_use_of_state(self) -> None:
        self._watch_states()
        self._on_use = self._watches[1:]

    def stop_watching(self) -> None:
        self._wire.disarm(self._before_use_of_state)

    def find_written(self) -> list[torch.Tensor]:
        """For an attempt that succeeds. It reads values again only where that is rare."""
        self.stop_watching()
        compared = self._watches if self._is_thorough else self._on_use
        counted = [tensor for watch in self._watches for tensor in watch.counted_writes()]
        changed = [tensor for watch in compared for tensor in watch.changed()]
        return counted + changed + self.attributes.written()

    def _copy_or_pass(self, keys: dict[torch.Tensor, Key]) -> list[torch.Tensor]:
        """Returns the tensors that it has not copied."""
        self.keys |= keys
        passed = []
        for tensor, key in keys.items():
            if self._habits is None or key in self._habits.written_early:
                self._log.note_values(tensor)
            else:
                passed.append(tensor)
        return passed

    def _find_in_states(self) -> dict[torch.Tensor, Key]:
        """The tensors of the optimizers' states. It notes the containers on the way."""
        keys: dict[torch.Tensor, Key] = {}
        for number, optimizer in enumerate(self._optimizers):
            if isinstance(state := self._states.get(optimizer), dict):
                self._log.note_container(state)
                name = f"{_OPTIMIZER}{number}'s state"
                positions: dict[Any, int] = {p: at for at, p in enumerate(parameters_of(optimizer))}
                for key, entry in state.items():
                    self._log.note_all_in(entry, f"{name}[{positions.get(key)}]", keys)
        return keys

    @torch.no_grad()
    def restore(self) -> list[torch.Tensor]:
        """Returns the tensors that it could not put back."""
        self.stop_watching()
        written = self.attributes.written()
        with self.attributes.restoring():
            self._log.undo()
        for optimizer, numbers in self._numbers.items():
            for name in _numbers_of(optimizer):
                del vars(optimizer)[name]
            vars(optimizer).update(numbers)
        for optimizer, state in self._states.items():
            if "state" in vars(optimizer):
                optimizer.state = state  # Its load_state_dict makes a new one.
        for optimizer, state in self._state_dicts.items():
            load_optimizer(optimizer, state)
        for other, state in self._small:
            load_between_steps(other, state)
        set_random_state(self._random, self._place)
        return written + [tensor for watch in self._watches for tensor in watch.changed()]
