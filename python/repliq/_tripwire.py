"""Notices the first use of tensors that a program hardly ever touches."""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch

from ._backward import uncompiled
from ._module_tensors import has_plain_memory

Callback = Callable[[], None]

# Within this, the use of a tensor trips no wire.
unnoticed = torch._C.DisableTorchFunctionSubclass


class _Wired(torch.Tensor):
    """PyTorch gives this class every call on its tensors, also of `data`, `numpy` or `data_ptr`."""

    trip: ClassVar[Callback]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        cls.trip()
        return func(*args, **(kwargs or {}))


def can_wire(tensor: torch.Tensor) -> bool:
    """Whether it is a plain tensor, and no view or array elsewhere shares its memory."""
    if type(tensor) is not torch.Tensor and not isinstance(tensor, _Wired):
        return False
    with unnoticed():
        # One of the storage's two owners is the object through which this asks.
        return (
            has_plain_memory(tensor)
            and tensor._use_count() == 1
            and torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) == 2
        )


class Tripwire:
    """While it is armed its tensors have a subclass, so it works however a program reaches them.

    The first use of any, on any thread, runs all callbacks in order and disarms it.
    """

    def __init__(self) -> None:
        trip = functools.partial(uncompiled(Tripwire._trip), self)
        self._class = type("Tensor", (_Wired,), {"trip": staticmethod(trip)})
        self._tensors: list[torch.Tensor] = []
        self._callbacks: list[Callback] = []
        self._lock = threading.RLock()

    def arm(self, tensors: Iterable[torch.Tensor], callback: Callback) -> None:
        """For tensors of which `can_wire` holds."""
        with self._lock:
            self._callbacks.append(callback)
            for tensor in tensors:
                tensor.__class__ = self._class
                self._tensors.append(tensor)

    def disarm(self, callback: Callback) -> None:
        """Once this returns, that callback has run or never will."""
        with self._lock:
            if callback in self._callbacks:
                self._callbacks.remove(callback)
            while self._tensors and not self._callbacks:
                self._tensors.pop().__class__ = torch.Tensor

    def _trip(self) -> None:
        with self._lock, unnoticed():
            while self._callbacks:
                callback = self._callbacks[0]
                try:
                    callback()
                finally:
                    self.disarm(callback)
