"""Keeps the buffers of a data-parallel module those of one rank."""

import torch

from ._context import Context
from ._loan import Loan
from ._module_tensors import ModuleTensors
from ._reductions import broadcast, name_broadcast

# The new shapes of buffers outside the state dict. One that has gone has none.
Resized = dict[str, list[int] | None]


class Buffers:
    def __init__(self, context: Context, tensors: ModuleTensors, saved: set[str]) -> None:
        self._context = context
        self._tensors = tensors
        self._saved = saved
        self._loan = Loan(context)
        self._current: dict[str, torch.Tensor] = {}
        self._unsaved_shapes: dict[str, list[int]] = {}
        # Buffers outside the state dict whose shapes have come to differ between the ranks.
        self._caches: set[str] = set()
        # Each buffer that has yet to take its value, with how often it had been written.
        self._deferred: list[tuple[torch.Tensor, int, torch.Tensor]] = []
        self.find_resized()

    def start_over(self) -> None:
        """For a new group, whose ranks have yet to compare their shapes."""
        self._unsaved_shapes, self._caches, self._deferred = {}, set(), []

    def find_resized(self) -> Resized:
        """Looks the buffers up, as a module may replace them. This comes before each `send`."""
        self._current = self._tensors.buffers()
        before = self._unsaved_shapes
        now = {n: list(b.shape) for n, b in self._current.items() if n not in self._saved}
        self._unsaved_shapes = now
        return {name: now.get(name) for name in before | now if before.get(name) != now.get(name)}

    def send(self, root: int, resized: list[Resized], defers: bool) -> None:
        """Collective. `resized` has what the ranks have found.

        A graph that is kept for another backward pass may have saved the buffers. So if it
        `defers`, the values wait for `catch_up`.
        """
        for name in {name for each in resized for name in each}:
            if len({str(each.get(name, "as before")) for each in resized}) > 1:
                self._caches.add(name)
        buffers = {name: each for name, each in self._current.items() if name not in self._caches}
        self._deferred = []
        if not buffers:
            return
        with self._context._input_to(name_broadcast(root)):
            if defers and root != self._context.rank:
                clones = {id(each): each.clone() for each in buffers.values()}
                self._deferred = [(b, _writes_to(b), clones[id(b)]) for b in buffers.values()]
                buffers = {name: clones[id(each)] for name, each in buffers.items()}
            copy = self._loan.of(buffers)
        broadcast(copy, root=root)

    def catch_up(self) -> None:
        deferred, self._deferred = self._deferred, []
        for buffer, writes, value in deferred:
            if _writes_to(buffer) == writes:
                buffer.data.copy_(value)

    def caches(self) -> list[str]:
        return [name for name in self._tensors.buffers() if name in self._caches]


def _writes_to(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
