"""Notices the first use of an optimizer's state, which a program hardly ever makes itself."""

import collections
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ._backward import uncompiled

Callback = Callable[[], None]

_IMMUTABLE = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size}
_CONTAINERS = {dict, collections.defaultdict, list, tuple, collections.deque}


class _HiddenState:
    """The class attribute that Python turns to when an optimizer has no `state` of its own."""

    def __get__(self, optimizer: torch.optim.Optimizer | None, kind: type) -> Any:
        if optimizer is None:
            raise AttributeError("state")
        if (wire := _WIRES.get(optimizer)) is not None:
            wire.trip()
        if "state" not in vars(optimizer):
            raise AttributeError("state")
        return vars(optimizer)["state"]


# Each optimizer whose state is hidden, and the wire that has it.
_WIRES: "weakref.WeakKeyDictionary[torch.optim.Optimizer, Tripwire]" = weakref.WeakKeyDictionary()
_HIDDEN_STATE = _HiddenState()


class Tripwire:
    """While it is armed, it keeps some optimizers' `state` out of their attributes.

    The first lookup of any, on any thread, runs the callbacks in order and disarms it, so a program
    only ever sees the state itself. If a callback raises, it stays armed.
    """

    def __init__(self) -> None:
        self._states: dict[torch.optim.Optimizer, Any] = {}
        self._callbacks: list[Callback] = []
        self._lock = threading.RLock()
        self.trip = functools.partial(uncompiled(Tripwire._run_callbacks), self)
        if "state" not in vars(torch.optim.Optimizer):
            torch.optim.Optimizer.state = _HIDDEN_STATE  # type: ignore[assignment]

    def can_guard(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether `optimizer.state` is the only way to reach any of it, but for bare addresses."""
        if self.is_guarding(optimizer):
            return True
        if _references_to_fields(optimizer) != _SOLE_FIELDS:  # A wrapper may share them.
            return False
        kind, fields = type(optimizer), vars(optimizer)
        return (
            "state" in fields
            and inspect.getattr_static(kind, "state", None) is _HIDDEN_STATE
            and kind.__getstate__ is torch.optim.Optimizer.__getstate__
            and set(_references(fields, ["state"])) <= _SOLE
        )

    def is_guarding(self, optimizer: torch.optim.Optimizer) -> bool:
        return optimizer in self._states and "state" not in vars(optimizer)

    def state_of(self, optimizer: torch.optim.Optimizer) -> Any:
        """Without tripping it."""
        return self._states[optimizer] if self.is_guarding(optimizer) else optimizer.state

    def arm(self, optimizers: Iterable[torch.optim.Optimizer], callback: Callback) -> None:
        with self._lock:
            self._callbacks.append(callback)
            for optimizer in optimizers:
                if not self.is_guarding(optimizer):
                    _WIRES[optimizer] = self
                    self._states[optimizer] = vars(optimizer).pop("state")

    def disarm(self, callback: Callback) -> None:
        """Once this returns, that callback has run or never will."""
        with self._lock:
            if callback in self._callbacks:
                self._callbacks.remove(callback)
            while self._states and not self._callbacks:
                optimizer, state = self._states.popitem()
                vars(optimizer).setdefault("state", state)  # The program may have set another.
                del _WIRES[optimizer]

    def _run_callbacks(self) -> None:
        # The use may be inside a transform of torch.func, which is not meant for the callbacks.
        with self._lock, torch._C._DisableFuncTorch():
            while self._callbacks:
                callback = self._callbacks[0]
                callback()
                self.disarm(callback)


def _references(container: Any, keys: Iterable[Any]) -> Iterator[tuple[object, ...]]:
    """For all that can change below those keys, how often it and its memory are referred to."""
    for key in keys:
        value = container[key]
        kind = type(value)
        if kind is torch.Tensor and value.layout == torch.strided:
            storage = value.untyped_storage()
            yield (
                sys.getrefcount(value),
                weakref.getweakrefcount(value),
                value._use_count(),
                sys.getrefcount(storage),
                torch._C._storage_Use_Count(storage._cdata),
                storage.resizable(),  # Otherwise the memory is borrowed, say from NumPy.
            )
        elif kind in _CONTAINERS:
            yield (sys.getrefcount(value),)
            yield from _references(value, value if isinstance(value, dict) else range(len(value)))
        elif kind not in _IMMUTABLE:
            yield ()


def _references_to_fields(value: object) -> int:
    return sys.getrefcount(vars(value))


# The counts for what only its container refers to. They depend on the interpreter.
_SOLE = set(_references({"state": {"entry": torch.empty(1, device="cpu")}}, ["state"]))
_SOLE_FIELDS = _references_to_fields(_HiddenState())
