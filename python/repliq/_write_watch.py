"""Finds out which tensors have been written since some moment."""

from collections.abc import Callable, Iterable

import torch

from ._arguments import stream_on
from ._context import Context
from ._loan import device
from ._module_tensors import bounds_in_storage, has_plain_memory


def can_read(place: torch.device, tensor: torch.Tensor) -> bool:
    """Whether a context on that device can make a checksum of it."""
    return (tensor.is_cpu or tensor.device == place) and has_plain_memory(tensor)


def _extent_of(tensor: torch.Tensor) -> tuple[int, int, bool]:
    first, end = (0, tensor.nbytes) if tensor.is_contiguous() else bounds_in_storage(tensor)
    return tensor.data_ptr(), end - first, tensor.is_cpu


def _start_checksums(
    context: Context, tensors: Iterable[torch.Tensor]
) -> Callable[[], dict[torch.Tensor, object]]:
    """Reads them on the current stream, and returns a function that waits for the result.

    That leaves out any tensor that it cannot read. It runs in every step, and so goes by addresses.
    """
    place = device(context)
    forms = {t: (t.dtype, t.shape, t.stride()) for t in tensors if can_read(place, t)}
    stream = stream_on(context.device(), None)
    pending = context._core.checksums(list(map(_extent_of, forms)), stream, torch.get_num_threads())
    return lambda: dict(zip(forms, zip(forms.values(), pending.get(), strict=True), strict=True))


class WriteWatch:
    """PyTorch counts a tensor's writes, but not those through `data`, NumPy or a library's kernel.

    So their values are compared by checksum too.
    """

    def __init__(self, context: Context, tensors: list[torch.Tensor]) -> None:
        self._context = context
        self._before = _start_checksums(context, tensors)
        self._counts = [(each, each._version) for each in tensors if not each.is_inference()]

    def counted_writes(self) -> list[torch.Tensor]:
        return [tensor for tensor, count in self._counts if tensor._version != count]

    def changed(self) -> list[torch.Tensor]:
        """It reads the values again. A write that has left them as they were is no change."""
        before = self._before()
        now = _start_checksums(self._context, before)()
        differing = [tensor for tensor, checksum in before.items() if now.get(tensor) != checksum]
        return differing + [tensor for tensor in self.counted_writes() if tensor not in before]
