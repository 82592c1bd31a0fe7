"""Follows PyTorch's backward passes, for all of a context's data-parallel models."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch

from ._context import Context


@functools.cache
def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, hidden from torch.compile. As a decorator that would load the compiler."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return]


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def keeps_graph() -> bool:
    return is_in_backward() and torch._C._autograd._get_current_graph_task_keep_graph()


def reaches_every_leaf() -> bool:
    """Whether the running pass is a plain `backward`, and no `grad` or one with `inputs`."""
    return bool(torch.autograd._is_checkpoint_valid())


class Participant(Protocol):
    def begin(self, overlaps: bool) -> None: ...

    def finish(self) -> None: ...

    def abandon(self) -> None: ...


class Backward:
    """The models that the running pass has reached, which it finishes in that order at its end.

    A context makes one collective call at a time, so only the first model's overlaps the pass.
    """

    def __init__(self) -> None:
        self.models_made = 0
        self._joined: list[Participant] = []
        self._callback: weakref.ref[Callable[[], None]] | None = None
        self._lock = threading.RLock()

    @staticmethod
    def of(context: Context) -> "Backward":
        backward: Backward = context._attached.setdefault(Backward, Backward())
        return backward

    def watch(self) -> None:
        """From a hook. The passes that reentrant checkpoints start later belong to this one."""
        if self._callback is None:
            callback = functools.partial(uncompiled(Backward._finish), self)
            # A pass that raises frees its callbacks without calling them.
            self._callback = weakref.ref(callback, lambda _: self._abandon())
            torch.autograd.Variable._execution_engine.queue_callback(callback)

    def join(self, model: Participant) -> None:
        if model not in self._joined:
            self.watch()
            self._joined.append(model)
            model.begin(overlaps=len(self._joined) == 1)

    def forget_failed_pass(self) -> None:
        """Before a forward pass, in case something still holds the last pass's callbacks."""
        if not is_in_backward():
            self._abandon()

    def _finish(self) -> None:
        try:
            while self._joined:
                self._joined.pop(0).finish()
        finally:
            self._abandon()

    def _abandon(self) -> None:
        with self._lock:
            self._callback = None
            while self._joined:
                self._joined.pop(0).abandon()
