"""Finds out which tensors have been written since some moment."""

from collections.abc import Callable, Iterable

import torch

from . import _core
from ._arguments import stream_on
from ._array import borrow
from ._context import Context
from ._loan import device, layout_of
from ._module_tensors import bounds_in_storage, has_plain_memory


class Checksums:
    """Makes checksums of tensors. It runs in every step, and so caches its views of them."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.place = device(context)
        self._views: dict[object, _core.Array] = {}

    def can_read(self, tensor: torch.Tensor) -> bool:
        return (tensor.is_cpu or tensor.device == self.place) and has_plain_memory(tensor)

    def start(self, tensors: Iterable[torch.Tensor]) -> Callable[[], dict[torch.Tensor, object]]:
        """Reads them on the current stream, and returns a function that waits for the result.

        That leaves out any tensor that it cannot read.
        """
        layouts = {tensor: layout_of(tensor) for tensor in tensors if self.can_read(tensor)}
        self._views = {
            layout: self._views.get(layout) or self._view_of(tensor)
            for tensor, layout in layouts.items()
        }
        views = [self._views[layout] for layout in layouts.values()]
        stream = stream_on(self.context.device(), None)
        pending = self.context._core.checksums(views, stream, torch.get_num_threads())
        return lambda: {
            tensor: (layout[1:], checksum)
            for (tensor, layout), checksum in zip(layouts.items(), pending.get(), strict=True)
        }

    def _view_of(self, tensor: torch.Tensor) -> _core.Array:
        first, end = bounds_in_storage(tensor)
        raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        raw.set_(tensor.untyped_storage(), first, (end - first,), (1,))
        return borrow(self.context._core, "a watched tensor", raw, None)


class WriteWatch:
    """PyTorch counts a tensor's writes, but not those through `data`, NumPy or a library's kernel.

    So their values are compared by checksum too.
    """

    def __init__(self, checksums: Checksums, tensors: list[torch.Tensor]) -> None:
        self._checksums = checksums
        self._before = checksums.start(tensors)
        self._counts = [(each, each._version) for each in tensors if not each.is_inference()]

    def counted_writes(self) -> list[torch.Tensor]:
        return [tensor for tensor, count in self._counts if tensor._version != count]

    def changed(self) -> list[torch.Tensor]:
        """It reads the values again. A write that has left them as they were is no change."""
        before = self._before()
        now = self._checksums.start(before)()
        differing = [tensor for tensor, checksum in before.items() if now.get(tensor) != checksum]
        return differing + [tensor for tensor in self.counted_writes() if tensor not in before]
