"""Keeps weights that may be wrong or stale from being saved."""

import contextlib
from collections.abc import Callable, Iterator

from torch import nn
from torch.utils.hooks import RemovableHandle

from ._context import Context


class SaveGuard:
    """A hook for `state_dict`, whose `check` raises if the state must not be saved."""

    def __init__(self, check: Callable[[], None] | None) -> None:
        self._check = check

    def __call__(self, *_: object) -> None:
        if self._check is not None:
            self._check()

    def watch(self, module: nn.Module) -> RemovableHandle:
        # A scripted module refuses its own method of this name, but does call the hooks.
        handle: RemovableHandle = nn.Module.register_state_dict_pre_hook(module, self)
        return handle

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        check, self._check = self._check, None
        try:
            yield
        finally:
            self._check = check

    def __reduce__(self) -> tuple[object, ...]:
        """To pickle or copy the module is to save it too. The copy has no context to ask."""
        self()
        return SaveGuard, (None,)


def guard_saves(context: Context, module: nn.Module) -> RemovableHandle | None:
    """On a GPU, makes the module's `state_dict` wait for queued averages, and raise their error."""
    if context.device().kind == "host":
        return None
    return SaveGuard(context.synchronize).watch(module)
