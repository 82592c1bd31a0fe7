"""All that a training step changes, and how to take an attempt back."""

from typing import Any, NoReturn

import torch
from torch import nn

from ._context import Context
from ._core import UNSAVED
from ._data_parallel import DataParallel
from ._errors import ArgumentError, local_error
from ._loan import device
from ._optimizer_state import in_same_tensors, parameters_of, set_aside, with_inner
from ._parts import fingerprints
from ._private_state import PrivateState
from ._step_gradients import StepGradients
from ._step_memory import Habits, Key, Stateful, StepMemory, is_scaler
from ._tripwire import Tripwire
from ._write_watch import can_read

Tensors = dict[str, torch.Tensor]


class TrainingState:
    def __init__(
        self,
        models: list[DataParallel],
        optimizers: list[torch.optim.Optimizer],
        others: list[Stateful],
        undo: bool,
    ) -> None:
        self.undo = undo
        """Whether every step starts with a copy of everything."""
        for other in others:
            if not (hasattr(other, "state_dict") and hasattr(other, "load_state_dict")):
                raise ArgumentError(
                    f"{other!r} cannot be state: it needs state_dict and load_state_dict"
                )
        self.optimizers = optimizers = with_inner(optimizers)
        for optimizer in optimizers:
            if not hasattr(optimizer, "_optimizer_state_dict_pre_hooks"):
                raise ArgumentError(
                    f"{type(optimizer).__name__} takes no hooks, as it is no complete PyTorch "
                    "optimizer; pass the optimizer that it wraps"
                )
        self.replicas = [model._require_original() for model in models]
        self.context: Context = self.replicas[0].context
        self.other_modules = [each for each in others if isinstance(each, nn.Module)]
        self._others = [each for each in others if not isinstance(each, nn.Module)]
        in_state = [each for each in others if isinstance(each, torch.optim.Optimizer)]
        self._known_optimizers = with_inner(optimizers + in_state)
        self._modules = [*models, *self.other_modules]
        self._memory: StepMemory | None = None
        self.state_wire = Tripwire()
        """For the optimizers' state."""
        self.privacy = PrivateState(optimizers, self.state_wire)
        self.habits = Habits()
        # An optimizer in `state` may make its step at any point of a block.
        early = {p for o in self._known_optimizers if o not in optimizers for p in parameters_of(o)}
        if any(map(is_scaler, self._others)):  # When it skips the optimizer, every write is early.
            early |= {p for module in self.other_modules for p in module.parameters()}
        self.habits.written_early |= {at for at, p in enumerate(self.parameters()) if p in early}
        # The end of an error message, if the last attempt has changed a tensor for good.
        self.spoiled = ""
        self.gradients = StepGradients(self.replicas, may_watch=not undo)

    def submodules(self) -> list[nn.Module]:
        return list(dict.fromkeys(child for module in self._modules for child in module.modules()))

    def trained(self) -> list[nn.Parameter]:
        return [p for each in self._known_optimizers for p in parameters_of(each)]

    def parameters(self, submodules: list[nn.Module] | None = None) -> list[nn.Parameter]:
        """The modules' and the optimizers', each once, in an order that is alike on all ranks."""
        tables = (module._parameters for module in submodules or self.submodules())
        own = [p for table in tables for p in table.values() if p is not None]
        return list(dict.fromkeys(own + self.trained()))

    def ignored_ids(self) -> set[int]:
        return {each for replica in self.replicas for each in replica._tensors.ignored_ids()}

    def shared_parameters(self) -> dict[int, nn.Parameter]:
        """Those that no model ignores, by their positions."""
        ignored = self.ignored_ids()
        return {at: p for at, p in enumerate(self.parameters()) if id(p) not in ignored}

    def trained_outside(self) -> list[nn.Parameter]:
        """Those that no model has, such as a learned temperature or a copy in full precision."""
        inside = {p for replica in self.replicas for p in replica._module.parameters()}
        return [parameter for parameter in self.trained() if parameter not in inside]

    def trains_unaveraged(self) -> bool:
        is_any_ignored = not self.ignored_ids().isdisjoint(map(id, self.trained()))
        return is_any_ignored or bool(self.trained_outside())

    def small_state(self) -> list[Stateful]:
        """All but the tensors of the modules and the optimizers."""
        return [*self._others, _Options(self.optimizers), _Extras(self.submodules())]

    def model_tensors(self) -> Tensors:
        """Without the caches, whose shapes are each rank's own."""
        tensors = Tensors()
        for index, replica in enumerate(self.replicas):
            caches = set(replica.buffers.caches())
            for name, tensor in replica._tensors.find().items():
                if name.removeprefix(UNSAVED) not in caches:
                    tensors[f"model {index}: {name}"] = tensor
        return tensors

    def optimizer_states(self) -> tuple[list[dict[str, Any]], Tensors]:
        """Their state dicts, and the large tensors that have been set aside from those."""
        with self.privacy.paused():
            states, tensors = [each.state_dict() for each in self.optimizers], Tensors()
        return set_aside(states, device(self.context), tensors, "optimizers"), tensors

    def reusable_optimizer_tensors(self) -> Tensors:
        """To receive another state in. There are none if a write to them could show elsewhere."""
        is_sole = all(map(self.state_wire.can_guard, self.optimizers))
        return self.optimizer_states()[1] if is_sole else {}

    def unset_buffers(self) -> dict[str, tuple[nn.Module, str]]:
        """The modules' attributes that are buffers, but None so far."""
        return {
            f"model {index}: {replica._tensors.name_of(f'{path}.{field}')}": (module, field)
            for index, replica in enumerate(self.replicas)
            for path, module in replica._module.named_modules()
            for field, buffer in module._buffers.items()
            if buffer is None
        }

    def trained_fingerprints(self) -> dict[str, str]:
        trained = {name: each for name, each in self.model_tensors().items() if each.requires_grad}
        return fingerprints(self.context, trained)

    def names_written_early(self) -> set[str]:
        early = {p for at, p in enumerate(self.parameters()) if at in self.habits.written_early}
        return {name for name, each in self.model_tensors().items() if each in early}

    def other_fingerprints(self) -> dict[str, str]:
        """Of the modules in `state`."""
        tensors = {
            f"state {index}: {name}": tensor
            for index, module in enumerate(self.other_modules)
            for name, tensor in module.state_dict().items()
            if torch.is_tensor(tensor) and can_read(device(self.context), tensor)
        }
        return fingerprints(self.context, tensors)

    def require_known(self, optimizer: torch.optim.Optimizer) -> None:
        """For one that is about to make a step in a block."""
        if optimizer in self._known_optimizers:
            return
        own = {parameter for module in self._modules for parameter in module.parameters()}
        if not own.isdisjoint(parameters_of(optimizer)):
            raise ArgumentError(
                f"a {type(optimizer).__name__} trains the model, but `steps` was not given it, and "
                "so could neither put its state back nor pass it on"
            )

    def require_nothing_unaveraged(self) -> None:
        if any(replica._accumulated_weights for replica in self.replicas):
            raise ArgumentError(
                "the step has left gradients from no_sync, which the loss of a rank would drop; "
                "put the passes that share an average into one `with step:` block"
            )

    def remember(self, is_state_arriving: bool) -> None:
        self.habits.attempts += 1
        self.spoiled = ""
        submodules = self.submodules()
        parameters = self.parameters(submodules)
        self.gradients.remember(parameters)
        self._memory = StepMemory(
            submodules,
            parameters,
            self.optimizers,
            self.small_state(),
            None if self.undo else self.habits,
            self.context,
            self.state_wire,
            is_out_of_reach=self.privacy.is_private or is_state_arriving,
        )

    def note_early_writes(self) -> None:
        """Before a commit."""
        if (memory := self._memory) is not None:
            self.habits.written_early |= {memory.keys[each] for each in memory.find_written()}

    def forget(self) -> None:
        if self._memory is not None:
            self._memory.stop_watching()
        self.gradients.forget()
        self._memory = None

    def roll_back(self) -> bool:
        """Says whether all is as it was at `remember`."""
        memory, self._memory = self._memory, None
        if memory is None:
            return False
        changed = memory.restore()
        self.gradients.roll_back(self.parameters())
        self.habits.written_early |= {memory.keys[tensor] for tensor in changed}
        if not changed:
            return True
        ignored = self.ignored_ids() | set(map(id, memory.attributes.watched))
        tensor = next((each for each in changed if id(each) in ignored), changed[0])
        self._note_spoiled(memory, tensor)
        if id(tensor) in ignored:
            self._leave("no other rank can put back a plain attribute, or what is ignored")
        return False

    def _note_spoiled(self, memory: StepMemory, tensor: torch.Tensor) -> None:
        names: dict[torch.Tensor, Key] = dict.fromkeys(
            self.trained(), "a parameter outside the model"
        )
        names |= {p: name for each in self._modules for name, p in each.named_parameters()}
        self.spoiled = (
            f". The block had changed {names.get(tensor, memory.keys[tensor])} before any step of "
            "an optimizer; change it only after one, or pass undo=True"
        )

    def _leave(self, reason: str) -> NoReturn:
        self.context._core.fail(reason + self.spoiled)
        raise local_error("mismatch", reason + self.spoiled)


class _Options:
    """Those of the optimizers' groups, such as their rates."""

    # A gradient scaler sets these on a fused optimizer, and removes them only if its step returns.
    _OF_SCALERS = ("grad_scale", "found_inf")

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self._optimizers = optimizers

    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self._optimizers for group in each.param_groups]

    def state_dict(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        groups = [{k: v for k, v in group.items() if k != "params"} for group in self._groups()]
        fields = [vars(each) for each in self._optimizers]
        return groups, [{k: each[k] for k in self._OF_SCALERS if k in each} for each in fields]

    def load_state_dict(self, state: tuple[list[dict[str, Any]], list[dict[str, Any]]], /) -> None:
        for group, options in zip(self._groups(), state[0], strict=False):
            group.update(in_same_tensors(group, options))
        for optimizer, fields in zip(self._optimizers, state[1], strict=True):
            for name in self._OF_SCALERS:
                vars(optimizer).pop(name, None)
            vars(optimizer).update(fields)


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
