"""Each error is of one cause and, if a collective call raised it, also Agreed or Fatal."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from . import _core


class Error(Exception):
    """A call failed and changed nothing. `code` names the cause, as in docs/errors.md."""

    code = "other"

    def __str__(self) -> str:  # KeyError's would quote the message.
        return str(self.args[0]) if self.args else ""


class AgreedError(Error):
    """A collective call failed, and every rank got this same error. It can be tried again."""

    ranks: tuple[int, ...] = ()
    """The ranks that failed or, after a mismatch, that differ from rank 0."""


class FatalError(Error):
    """The context's collective calls are over. Resident arrays can still be read and saved."""


class ArgumentError(Error, ValueError):
    """A bad argument, such as an array of the wrong shape, dtype or device."""

    code = "invalid_argument"


class NotAnArrayError(ArgumentError, TypeError):
    """An object that does not speak DLPack."""


class NotFoundError(Error, KeyError):
    """No array has that name."""

    code = "not_found"


class NotWriterError(Error):
    """Another rank is the store's writer, or this process only follows it."""

    code = "not_writer"


class ExpiredError(Error):
    """An array was used after its workspace's cycle."""

    code = "expired"


class PinLimitError(Error):
    """Snapshots would pin more than the store allows."""

    code = "pin_limit"


class EvictedError(Error):
    """An array is not resident, and its version is no longer kept for this reader."""

    code = "evicted"


class FileError(Error, OSError):
    """A checkpoint or a trace could not be read or written."""

    code = "file"


class OutOfMemoryError(Error, MemoryError):
    """An allocator could not serve a request, even after giving up its cache."""

    code = "out_of_memory"


class DeviceError(Error):
    """There is no GPU, or a CUDA call failed."""

    code = "device"


class MismatchError(Error):
    """Ranks disagree about a collective call."""

    code = "mismatch"


class TimedOutError(Error, TimeoutError):
    """A wait on another rank passed its deadline."""

    code = "timeout"


class TransportError(Error):
    """MPI, TCP or NCCL failed, or a rank was lost."""

    code = "transport"


class RankLostError(Error):
    """A job with `survive` has lost ranks, and can regroup. It is a FatalError until then."""

    code = "rank_lost"
    ranks: tuple[int, ...] = ()
    """Those that are lost. They are the same on every survivor."""


_CAUSES = {cause.code: cause for cause in Error.__subclasses__() if cause.code != Error.code}


@functools.cache
def _class_of(kind: str, code: str) -> type[Error]:
    cause = _CAUSES.get(code, Error)
    if kind == "local":
        return cause
    base = AgreedError if kind == "agreed" else FatalError

    def reduce(error: Error) -> tuple[Any, ...]:
        return _rebuild, (kind, code, *error.args), vars(error)

    members = {"__module__": "repliq", "__reduce__": reduce}
    return type(base.__name__.removesuffix("Error") + cause.__name__, (base, cause), members)


def _rebuild(kind: str, code: str, message: str) -> Error:
    return _class_of(kind, code)(message)


def local_error(code: str, message: str) -> Error:
    error = _rebuild("local", code, message)
    error.code = code
    return error


def make_error(kind: str, code: _core.ErrorCode, message: str, ranks: Sequence[int]) -> Error:
    """What _core raises for a C++ exception."""
    error = _rebuild(kind, code.name, message)
    error.code = code.name
    if isinstance(error, AgreedError | RankLostError):
        error.ranks = tuple(ranks)
    return error


@contextlib.contextmanager
def errors_for_all(refuse: Callable[[str], None]) -> Iterator[None]:
    """Around what prepares a collective call, as the other ranks would wait for one that raised.

    `refuse` joins that call with the error instead, and raises the AgreedError.
    """
    try:
        yield
    except Exception as error:
        refuse(str(error).encode(errors="replace").decode())
        raise
