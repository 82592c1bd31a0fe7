"""Working copies over PyTorch's tensors, for calls that are made at every step."""

from collections.abc import Mapping

import torch

from . import _core
from ._array import borrow_all
from ._context import Context, DeviceLike
from ._dtensors import local_of
from ._working_copy import WorkingCopy


def device(context: Context, device: DeviceLike = None) -> torch.device:
    """One of the context's devices, or its first, as PyTorch calls it."""
    chosen = context.device(device)
    return torch.device("cpu") if chosen.kind == "host" else torch.device("cuda", chosen.ordinal)


def layout_of(tensor: torch.Tensor) -> tuple[object, ...]:
    local = local_of(tensor)
    return local.data_ptr(), tensor.dtype, tensor.shape, local.stride()


class Loan:
    """Lends tensors by their addresses, and lends them anew only when one has moved.

    It keeps no tensor alive, so PyTorch can free a gradient and put the next in the same place.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._layouts: list[object] = []
        self._copy: WorkingCopy | None = None

    def of(self, tensors: Mapping[str, torch.Tensor]) -> WorkingCopy:
        """The result is for one call, on the current stream, while the caller has the tensors."""
        layouts: list[object] = [
            (name, layout_of(tensor) if tensor.layout == torch.strided else None)
            for name, tensor in tensors.items()
        ]
        if self._copy is None or not self._copy.valid or layouts != self._layouts:
            real = {n: torch.view_as_real(t) if t.is_complex() else t for n, t in tensors.items()}
            views = borrow_all(self._context._core, real, None, to_write=True)
            core = _core.WorkingCopy.lend_addresses(self._context._core, views)
            self._copy, self._layouts = WorkingCopy(self._context, core), layouts
        return self._copy
