"""Knows whether anything but PyTorch's own optimizers can have come by their state."""

import contextlib
from collections.abc import Iterator

import torch

from ._optimizer_state import loads_plainly
from ._tripwire import Tripwire


class PrivateState:
    """A state that the program has never looked up cannot be written early, not even by a library
    that keeps a raw pointer. So it needs no checksum for as long as it stays private.
    """

    def __init__(self, optimizers: list[torch.optim.Optimizer], wire: Tripwire) -> None:
        self._optimizers, self._wire = optimizers, wire
        self._is_armed = False
        self._may_resume = False

    @property
    def is_private(self) -> bool:
        """A program that loads or assigns a state passes the wire, but leaves it unguarded."""
        return self._is_armed and all(map(self._wire.is_guarding, self._optimizers))

    def start(self) -> None:
        """Once the loop's hooks are in place. A state that is there already may be known."""
        self._may_resume = all(
            type(each).__module__.startswith("torch.optim.")
            and self._wire.can_guard(each)
            and not each.state
            for each in self._optimizers
        )
        self._arm()

    def stop(self) -> None:
        """For good, since the program may now have an address."""
        self._wire.disarm(self.stop)
        self._is_armed = self._may_resume = False

    def pause(self) -> None:
        """While PyTorch or repliq uses the state."""
        was_private = self.is_private and all(map(_runs_no_other_code, self._optimizers))
        self.stop()
        self._may_resume = was_private

    def resume(self) -> None:
        """After an optimizer's step, during which another thread may have taken a reference."""
        self._may_resume = self._may_resume and all(map(self._wire.can_guard, self._optimizers))
        self._arm()

    def _arm(self) -> None:
        if self._may_resume:
            self._wire.arm(self._optimizers, self.stop)
            self._is_armed = True
        self._may_resume = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self._arm()


def _runs_no_other_code(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it has no hooks but the loop's, which could use the state during a pause."""
    of_loop = (
        optimizer._optimizer_step_pre_hooks,
        optimizer._optimizer_step_post_hooks,
        optimizer._optimizer_state_dict_pre_hooks,
    )
    if any(len(each) > 1 for each in of_loop) or optimizer._optimizer_state_dict_post_hooks:
        return False
    return loads_plainly(optimizer)
