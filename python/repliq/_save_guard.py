"""Keeps weights that a failed average has reached from being saved."""

from torch import nn
from torch.utils.hooks import RemovableHandle

from ._context import Context


class _SaveGuard:
    def __init__(self, context: Context | None) -> None:
        self._context = context

    def __call__(self, *_: object) -> None:
        if self._context is not None:
            self._context.synchronize()

    def __reduce__(self) -> tuple[object, ...]:
        """To pickle or copy the module is to save it too. The copy has no context to ask."""
        self()
        return _SaveGuard, (None,)


def guard_saves(context: Context, module: nn.Module) -> RemovableHandle | None:
    """On a GPU, makes the module's `state_dict` wait for queued averages, and raise their error."""
    if context.device().kind == "host":
        return None
    handle: RemovableHandle = module.register_state_dict_pre_hook(_SaveGuard(context))
    return handle
