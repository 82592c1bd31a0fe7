"""Arrays, and how they cross to and from other libraries by DLPack."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from . import _core
from ._arguments import (
    LEGACY_STREAM,
    StreamLike,
    current_stream,
    is_pooled_stream,
    stream_handle,
    stream_on,
    to_name,
    to_stream,
)
from ._errors import ArgumentError, NotAnArrayError

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_NO_STREAM = -1
_VERSION = (1, 1)


class ArrayLike(Protocol):
    """A NumPy array, a PyTorch tensor, or anything else that speaks DLPack."""

    def __dlpack_device__(self) -> tuple[Any, int]: ...


class Array:
    """Memory of repliq's, from a store, a working copy or a workspace.

    What `numpy.from_dlpack` or `torch.from_dlpack` makes of it
    keeps the memory alive. A working copy's or a workspace's array is shared
    with it. A store's is protected from it: on the host by a private mapping, so that a write
    changes that one view, and on a GPU by a copy.
    """

    def __init__(
        self,
        context: _core.Context,
        core: _core.Array,
        written: Callable[[], _core.Mark | None] = lambda: None,
        aliased: bool = False,
    ) -> None:
        self._context = context
        self._core = core
        self._written = written
        self._aliased = aliased

    @property
    def dtype(self) -> str:
        return self._core.dtype.name

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._core.shape)

    @property
    def device(self) -> _core.Device:
        return self._core.device

    @property
    def nbytes(self) -> int:
        return self._core.bytes

    @property
    def writable(self) -> bool:
        return self._core.writable

    def alias(self) -> "Array":
        """The same array, which crosses as with `copy=False`. Never write to a GPU replica's."""
        return Array(self._context, self._core, self._written, aliased=True)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_CPU, 0) if self.device.kind == "host" else (_CUDA, self.device.ordinal)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        on_host = self.device.kind == "host"
        if copy is None and self._aliased:
            copy = False
        to_host = dl_device is not None and tuple(dl_device) != self.__dlpack_device__()
        if to_host and (dl_device != (_CPU, 0) or copy is False):
            raise BufferError(f"cannot export {self!r} to DLPack device {dl_device}")
        if stream not in (None, _NO_STREAM) and (on_host or stream == 0):
            raise BufferError(f"DLPack does not allow stream {stream} for {self!r}")
        return _core.export_array(
            self._context,
            self._core,
            self._written(),
            None if stream == _NO_STREAM else to_stream(stream),
            stream_lasts=is_pooled_stream(self.device, stream),
            to_host=to_host,
            copy=copy,
            versioned=max_version is not None and max_version[0] >= 1,
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        import numpy

        return numpy.array(numpy.from_dlpack(self, device="cpu", copy=copy), dtype, copy=None)

    def __repr__(self) -> str:
        return f"<repliq.Array {self.dtype}{list(self.shape)} on {repr(self.device)[1:-1]}>"


def _device_of(
    context: _core.Context, value: ArrayLike, preferred: _core.Device | None
) -> _core.Device | None:
    kind, ordinal = value.__dlpack_device__()
    if kind in (_CPU, _CUDA_HOST):
        return preferred if preferred is not None and preferred.kind == "host" else None
    if kind not in (_CUDA, _CUDA_MANAGED):
        raise ArgumentError(f"it is on DLPack's device type {int(kind)}, neither CPU nor CUDA")
    for device in context.devices if preferred is None else [preferred]:
        if device.kind == "cuda" and device.ordinal == ordinal:
            return device
    raise ArgumentError(f"it is on cuda:{ordinal}, and not on {preferred or context.devices}")


def _capsule_of(value: Any, place: _core.Device | None, stream: StreamLike) -> Any:
    torch = sys.modules.get("torch")
    if stream is None and torch and type(value) is torch.Tensor and value.layout == torch.strided:
        # It is used on PyTorch's current stream, so __dlpack__'s slow work on streams is needless.
        return torch.to_dlpack(value)
    consumer = None
    with contextlib.ExitStack() as scope:
        if place is not None and place.kind == "cuda":
            handle = current_stream(place) if stream is None else stream_handle(stream)
            consumer = handle or LEGACY_STREAM
            if _is_tensor(value):  # PyTorch exports only from its current device.
                scope.enter_context(sys.modules["torch"].cuda.device(place.ordinal))
        try:
            return value.__dlpack__(stream=consumer, max_version=_VERSION, copy=False)
        except TypeError:  # From before DLPack 1.
            return value.__dlpack__(stream=consumer)


def _is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _made_plain(value: Any, may_copy: bool) -> Any:
    """Without what DLPack cannot say. PyTorch would drop a pending negation without a word."""
    if may_copy and "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].generic):
        return value.__array__()
    if not _is_tensor(value):
        return value
    if not may_copy and (value.is_neg() or value.is_conj()):
        raise ArgumentError("it is a negated or conjugated view")
    return value.detach().resolve_conj().resolve_neg()


def borrow(
    context: _core.Context,
    name: str,
    value: ArrayLike,
    stream: StreamLike,
    device: _core.Device | None = None,
    to_write: bool = False,
) -> _core.Array:
    """A view that keeps `value`'s memory alive, and that work on `stream` will find ready."""
    name = to_name(name)
    try:
        if isinstance(value, Array) and value._context is context:
            order = stream_on(value.device, stream)
            _core.order_after_writes(context, value._core, value._written(), order)
            return value._core
        value = _made_plain(value, may_copy=not to_write)
        if hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__"):
            place = _device_of(context, value, device)
            return _core.import_array(_capsule_of(value, place, stream), place)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"cannot use array {name!r}: {error}") from error
    raise NotAnArrayError(
        f"cannot use {name!r}: it is of type {type(value).__name__}, which is no DLPack array"
    )


def borrow_all(
    context: _core.Context,
    values: Mapping[str, ArrayLike],
    stream: StreamLike,
    device: _core.Device | None = None,
    to_write: bool = False,
) -> list[_core.NamedArray]:
    if not isinstance(values, Mapping):
        raise NotAnArrayError(f"expected a mapping of names to arrays, not {type(values).__name__}")
    if isinstance(core := getattr(values, "_core", None), _core.WorkingCopy) and core.is_sharded:
        raise ArgumentError("a sharded working copy has no whole arrays; call its `commit`")
    views = {n: borrow(context, n, value, stream, device, to_write) for n, value in values.items()}
    return [_core.NamedArray(name, view) for name, view in views.items()]
