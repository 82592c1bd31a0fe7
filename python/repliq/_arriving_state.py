"""The state of a newcomer's optimizers, which it fetches during its first passes."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ._optimizer_state import load_optimizer, loads_plainly, with_inner
from ._working_copy import StagedPull


class ArrivingState:
    """Until `load`, whatever uses an optimizer's `state` waits for it."""

    def __init__(
        self,
        optimizers: list[torch.optim.Optimizer],
        states: list[dict[str, Any]],
        staged: StagedPull,
        on_load: Callable[[torch.optim.Optimizer], None],
    ) -> None:
        self._on_load = on_load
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
                _StandIn.remove_from(optimizer)
                # The step may have changed their options by now.
                pairs = zip(optimizer.param_groups, state["param_groups"], strict=True)
                groups = [own | {"params": sent["params"]} for own, sent in pairs]
                load_optimizer(optimizer, state | {"param_groups": groups})
                self._on_load(optimizer)

    def drop(self) -> bool:
        """Says whether it had yet to be loaded."""
        staged, self._staged = self._staged, None
        for optimizer, _ in self._awaited:
            _StandIn.remove_from(optimizer)
        return staged is not None


class _StandIn:
    def __init__(self, optimizer: torch.optim.Optimizer, load: Callable[[], None]) -> None:
        self._optimizer, self._load, self._replaced = optimizer, load, optimizer.state

    @staticmethod
    def remove_from(optimizer: torch.optim.Optimizer) -> None:
        if isinstance(stand_in := vars(optimizer).get("state"), _StandIn):
            optimizer.state = stand_in._replaced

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
    return loads_plainly(optimizer) and len(with_inner([optimizer])) == 1
