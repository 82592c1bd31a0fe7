"""The state of a newcomer's optimizers, which it fetches during its first passes."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ._optimizer_state import load_optimizer
from ._working_copy import StagedPull


class ArrivingState:
    """Until `load`, whatever uses an optimizer's `state` waits for it."""

    def __init__(
        self,
        optimizers: list[torch.optim.Optimizer],
        states: list[dict[str, Any]],
        staged: StagedPull,
    ) -> None:
        self._staged: StagedPull | None = staged
        self._awaited = list(zip(optimizers, states, strict=True))
        for optimizer in filter(_has_plain_state, optimizers):
            vars(optimizer)["state"] = _StandIn(optimizer, self.load)
        self.needs_load_now = not all(map(_has_plain_state, optimizers))

    def load(self) -> None:
        if self._staged is None:
            return
        self._staged.apply()
        awaited, self._staged, self._awaited = self._awaited, None, []
        for optimizer, state in awaited:
            if not _has_plain_state(optimizer):
                load_optimizer(optimizer, state)
            elif isinstance(vars(optimizer)["state"], _StandIn):
                # The step may have changed their options by now.
                groups = optimizer.param_groups
                load_optimizer(optimizer, state)
                optimizer.param_groups = groups

    def drop(self) -> bool:
        """Says whether it had yet to be loaded."""
        staged, self._staged = self._staged, None
        for optimizer, _ in self._awaited:
            if isinstance(vars(optimizer).get("state"), _StandIn):
                optimizer.state = collections.defaultdict(dict)
        return staged is not None


class _StandIn:
    def __init__(self, optimizer: torch.optim.Optimizer, load: Callable[[], None]) -> None:
        self._optimizer, self._load = optimizer, load

    def _state(self) -> dict[Any, Any]:
        self._load()
        return self._optimizer.state

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state(), name)

    def __getitem__(self, key: Any) -> Any:
        return self._state()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._state()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._state()[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._state())

    def __len__(self) -> int:
        return len(self._state())

    def __contains__(self, key: object) -> bool:
        return key in self._state()

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._state().__reduce__()


def _has_plain_state(optimizer: torch.optim.Optimizer) -> bool:
    """Whether all of it lies in `state`, so that no use of it can go unnoticed."""
    return (
        type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict
        and not optimizer._optimizer_load_state_dict_pre_hooks
        and not optimizer._optimizer_load_state_dict_post_hooks
    )
