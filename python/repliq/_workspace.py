from collections.abc import Sequence
from typing import Literal

from . import _core
from ._arguments import (
    DTypeLike,
    Size,
    StreamLike,
    stream_on,
    to_bytes,
    to_choice,
    to_dtype,
    to_shape,
)
from ._array import Array
from ._context import Context, DeviceLike


class Workspace:
    """A named buffer that one thread allocates from, and that is freed all at once and used again.

    It learns its size from its first cycle. docs/workspaces.md explains the keywords.
    """

    def __init__(
        self,
        context: Context,
        name: str,
        *,
        device: DeviceLike = None,
        initial_bytes: Size = 0,
        max_bytes: Size | None = None,
        spill: Literal["external", "reallocate", "fail"] = "external",
    ) -> None:
        self._context = context._core
        self._device = context.device(device)
        self._core = _core.Workspace(
            context._core,
            name,
            self._device,
            to_bytes(initial_bytes),
            None if max_bytes is None else to_bytes(max_bytes),
            to_choice(_core.Spill, spill),
        )

    def open(self, *, stream: StreamLike = None) -> "WorkspaceScope":
        """Begins a cycle, for a `with` block. Its GPU work goes on `stream`."""
        return WorkspaceScope(self._context, self._core.open(stream_on(self._device, stream)))

    def stats(self) -> _core.WorkspaceStats:
        return self._core.stats()


class WorkspaceScope:
    """After its end its arrays are expired. What another library has made of one stays valid, and
    the workspace takes another buffer for as long as that lives.
    """

    def __init__(self, context: _core.Context, core: _core.WorkspaceScope) -> None:
        self._context = context
        self._core = core

    def allocate(
        self, dtype: DTypeLike, shape: int | Sequence[int], *, zeroed: bool = False
    ) -> Array:
        return Array(self._context, self._core.allocate(to_dtype(dtype), to_shape(shape), zeroed))

    def detach(self, array: Array) -> Array:
        """A copy that outlives the cycle."""
        return Array(self._context, _core.detach(self._context, array._core))

    def close(self) -> None:
        self._core.close()

    def __enter__(self) -> "WorkspaceScope":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
