"""Arrays, and how they cross to and from other libraries by DLPack."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from . import _core
from ._arguments import LEGACY_STREAM, StreamLike, stream_handle, to_name, to_stream
from ._errors import ArgumentError, NotAnArrayError

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_NO_STREAM = -1
_VERSION = (1, 1)


class ArrayLike(Protocol):
    """A NumPy array, a PyTorch tensor, or anything else that speaks DLPack."""

    def __dlpack_device__(self) -> tuple[Any, int]: ...


class Array:
    """Memory of repliq's, for `numpy.from_dlpack` or `torch.from_dlpack`.

    What those return keeps the memory alive. A working copy's or a workspace's array is shared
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


def _capsule_of(value: Any, stream: int | None) -> Any:
    try:
        return value.__dlpack__(stream=stream, max_version=_VERSION, copy=False)
    except TypeError:  # From before DLPack 1.
        return value.__dlpack__(stream=stream)


def borrow(
    context: _core.Context,
    name: str,
    value: ArrayLike,
    stream: StreamLike,
    device: _core.Device | None = None,
) -> _core.Array:
    """A view that keeps `value`'s memory alive, and that work on `stream` will find ready."""
    name = to_name(name)
    if not (hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__")):
        raise NotAnArrayError(
            f"cannot use {name!r}: it is of type {type(value).__name__}, which is no DLPack array"
        )
    try:
        if isinstance(value, Array) and value._context is context:
            _core.order_after_writes(context, value._core, value._written(), to_stream(stream))
            return value._core
        if getattr(value, "requires_grad", False):
            value = value.detach()  # type: ignore[attr-defined]
        place = _device_of(context, value, device)
        on_gpu = place is not None and place.kind == "cuda"
        consumer = stream_handle(stream) or LEGACY_STREAM
        return _core.import_array(_capsule_of(value, consumer if on_gpu else None), place)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"cannot use array {name!r}: {error}") from error


def borrow_all(
    context: _core.Context,
    values: Mapping[str, ArrayLike],
    stream: StreamLike,
    device: _core.Device | None = None,
) -> list[_core.NamedArray]:
    if not isinstance(values, Mapping):
        raise NotAnArrayError(f"expected a mapping of names to arrays, not {type(values).__name__}")
    views = [(name, borrow(context, name, value, stream, device)) for name, value in values.items()]
    return [_core.NamedArray(name, view) for name, view in views]
