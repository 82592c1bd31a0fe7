"""Notices the first use of an optimizer's state, which a program hardly ever makes itself."""

import collections
import functools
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


class Tripwire:
    """While it is armed, a stand-in takes the place of some optimizers' `state`.

    The first use of any, on any thread, runs the callbacks in order and disarms it. If a callback
    raises, it stays armed.
    """

    def __init__(self) -> None:
        self._stand_ins: dict[torch.optim.Optimizer, _StandIn] = {}
        self._callbacks: list[Callback] = []
        self._lock = threading.RLock()
        self.trip = functools.partial(uncompiled(Tripwire._run_callbacks), self)

    def can_guard(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether `optimizer.state` is the only way to reach any of it, but for bare addresses."""
        if self.is_guarding(optimizer):
            return True
        return "state" in vars(optimizer) and set(_references(vars(optimizer), ["state"])) <= _SOLE

    def is_guarding(self, optimizer: torch.optim.Optimizer) -> bool:
        return vars(optimizer).get("state") is self._stand_ins.get(optimizer, self)

    def state_of(self, optimizer: torch.optim.Optimizer) -> Any:
        """Without tripping it."""
        return self._stand_ins[optimizer]._state if self.is_guarding(optimizer) else optimizer.state

    def arm(self, optimizers: Iterable[torch.optim.Optimizer], callback: Callback) -> None:
        with self._lock:
            self._callbacks.append(callback)
            for optimizer in optimizers:
                if not self.is_guarding(optimizer):
                    stand_in = self._stand_ins[optimizer] = _StandIn(optimizer.state, self.trip)
                    vars(optimizer)["state"] = stand_in

    def disarm(self, callback: Callback) -> None:
        """Once this returns, that callback has run or never will."""
        with self._lock:
            if callback in self._callbacks:
                self._callbacks.remove(callback)
            if not self._callbacks:
                for optimizer in filter(self.is_guarding, self._stand_ins):
                    vars(optimizer)["state"] = self._stand_ins[optimizer]._state
                self._stand_ins.clear()

    def _run_callbacks(self) -> None:
        # The use may be inside a transform of torch.func, which is not meant for the callbacks.
        with self._lock, torch._C._DisableFuncTorch():
            while self._callbacks:
                callback = self._callbacks[0]
                callback()
                self.disarm(callback)


def _passing_on(name: str) -> Any:
    return lambda stand_in, *arguments: stand_in.__getattr__(name)(*arguments)


class _StandIn:
    def __init__(self, state: Any, trip: Callback) -> None:
        self._state, self._trip = state, trip

    def __getattr__(self, name: str) -> Any:
        self._trip()
        return getattr(self._state, name)

    # Python looks these up on the type. `isinstance` asks for the first.
    __class__: Any = property(lambda self: self.__getattr__("__class__"))
    __getitem__, __setitem__ = _passing_on("__getitem__"), _passing_on("__setitem__")
    __delitem__, __contains__ = _passing_on("__delitem__"), _passing_on("__contains__")
    __iter__, __reversed__ = _passing_on("__iter__"), _passing_on("__reversed__")
    __len__, __repr__ = _passing_on("__len__"), _passing_on("__repr__")
    __eq__, __or__ = _passing_on("__eq__"), _passing_on("__or__")
    __reduce_ex__ = _passing_on("__reduce_ex__")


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


# The counts for what only its container refers to. They depend on the interpreter.
_SOLE = set(_references({"state": {"entry": torch.empty(1, device="cpu")}}, ["state"]))
