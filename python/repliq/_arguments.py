"""Python's ways to say things, in those of _core."""

import datetime
import enum
import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeVar

from . import _core
from ._errors import ArgumentError


class HasCudaStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


StreamLike = int | HasCudaStream | None
"""A cudaStream_t as a number, a torch.cuda.Stream, or None for PyTorch's current stream if it is in
use, and otherwise the default stream."""
Size = int | str
"""Bytes, or a text such as "512MiB"."""
DTypeLike = Any
"""A name such as "bfloat16", or a dtype of NumPy or PyTorch."""

Choice = TypeVar("Choice", bound=enum.Enum)

LEGACY_STREAM = 1
_LONGEST = datetime.timedelta(days=3650)


def stream_handle(stream: StreamLike) -> int:
    handle = getattr(stream, "cuda_stream", 0 if stream is None else stream)
    if not isinstance(handle, int) or not 0 <= handle < 2**64:
        raise ArgumentError(f"{stream!r} is not a CUDA stream")
    return 0 if handle == LEGACY_STREAM else handle


def _torch_cuda() -> Any:
    """PyTorch's CUDA module if the program has started using it, or else None."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch is not None and torch.cuda.is_initialized() else None


def current_gpu() -> int | None:
    cuda = _torch_cuda()
    return None if cuda is None else int(cuda.current_device())


def captures_graphs() -> bool:
    """Whether the program has used `torch.cuda.graph`, and left it the choice of a stream."""
    cuda = _torch_cuda()
    return cuda is not None and cuda.graph.default_capture_stream is not None


def current_stream(device: _core.Device) -> int:
    cuda = None if device.kind == "host" else _torch_cuda()
    return 0 if cuda is None else int(cuda.current_stream(device.ordinal).cuda_stream)


def is_pooled_stream(device: _core.Device, handle: int | None) -> bool:
    """Whether it is PyTorch's current stream, and one of those that PyTorch never destroys."""
    cuda = None if device.kind == "host" else _torch_cuda()
    if cuda is None:
        return False
    current = cuda.current_stream(device.ordinal)
    # The id of an external stream is its handle, and so is even.
    return bool(current.cuda_stream == handle and current.stream_id % 2 == 1)


def stream_on(device: _core.Device, stream: StreamLike) -> _core.Stream:
    return to_stream(current_stream(device) if stream is None else stream)


def to_stream(stream: StreamLike) -> _core.Stream:
    return _core.Stream(stream_handle(stream))


def to_bytes(size: Size) -> int:
    if isinstance(size, str):
        return _core.parse_size(size)
    if not 0 <= operator.index(size) < 2**64:
        raise ArgumentError(f"{size} is not a size in bytes")
    return size


def to_duration(seconds: float) -> datetime.timedelta:
    if isinstance(seconds, str) or not seconds >= 0:
        raise ArgumentError(f"{seconds!r} is not a number of seconds")
    return datetime.timedelta(seconds=min(seconds, _LONGEST.total_seconds()))


def to_choice(choices: type[Choice], name: str) -> Choice:
    if name not in choices.__members__:
        raise ArgumentError(f"{name!r} is not one of {', '.join(choices.__members__)}")
    return choices[name]


def to_dtype(dtype: DTypeLike) -> _core.DType:
    return to_choice(_core.DType, getattr(dtype, "__name__", str(dtype)).removeprefix("torch."))


def to_shape(shape: int | Sequence[int]) -> list[int]:
    return [
        operator.index(extent) for extent in (shape if isinstance(shape, Iterable) else [shape])
    ]


def to_name(name: object, what: str = "an array's name") -> str:
    if not isinstance(name, str):
        raise ArgumentError(f"{what} is a str, not {name!r}")
    try:
        name.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"the name {name!r} is not Unicode text") from error
    return name


def to_names(names: Iterable[str]) -> list[str]:
    return [to_name(name) for name in ([names] if isinstance(names, str) else names)]
