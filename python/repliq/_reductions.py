"""Collective calls on working copies. Each rank passes one for each of its devices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from . import _core
from ._arguments import StreamLike, stream_on, to_name
from ._context import DeviceLike
from ._errors import ArgumentError
from ._reports import VerifyReport, verify_report
from ._working_copy import WorkingCopy


@dataclass(frozen=True)
class Contribution:
    """One device's part, for a rank with several whose weights or streams differ."""

    copy: WorkingCopy
    weight: float = 1
    stream: StreamLike = None


VERIFY = "verify of working copies"
Copies = WorkingCopy | Sequence[WorkingCopy | Contribution]


class _Parts:
    """One rank's arguments to a call."""

    def __init__(self, call: str, copies: Copies, weight: float, stream: StreamLike) -> None:
        listed = copies if isinstance(copies, Sequence) else [copies]
        self._parts = [
            each if isinstance(each, Contribution) else Contribution(each, weight, stream)
            for each in listed
        ]
        if not listed or not all(isinstance(part.copy, WorkingCopy) for part in self._parts):
            raise ArgumentError(f"{call} needs a WorkingCopy for each device")
        self.context = self._parts[0].copy.context
        with self.context._input_to(call):
            self._streams = [stream_on(part.copy.device, part.stream) for part in self._parts]
            self.core = [
                _core.Contribution(part.copy._core, float(part.weight), stream)
                for part, stream in zip(self._parts, self._streams, strict=True)
            ]

    def note_writes(self) -> None:
        for part, stream in zip(self._parts, self._streams, strict=True):
            part.copy._note_write(stream)


def average(copies: Copies, *, weight: float = 1, stream: StreamLike = None) -> None:
    """Replaces each array by the weighted mean over the job. On a GPU it is queued on `stream`.

    A mean of integers is rounded to nearest even. A dtype with no arithmetic, such as bool or
    float8, is an error.
    """
    parts = _Parts("average", copies, weight, stream)
    _core.average(parts.core)
    parts.note_writes()


def sum(copies: Copies, *, weight: float = 1, stream: StreamLike = None) -> None:
    """The same with the weighted sum. One that overflows an integer dtype is an error."""
    parts = _Parts("sum", copies, weight, stream)
    _core.sum(parts.core)
    parts.note_writes()


def name_broadcast(root: int) -> str:
    return f"broadcast of working copies from rank {root}"


def broadcast(copies: Copies, *, root: int = 0, stream: StreamLike = None) -> None:
    """Gives every array, of any dtype, the bits that it has on `root`. It needs no store."""
    parts = _Parts(name_broadcast(root), copies, 1, stream)
    _core.broadcast(parts.core, root)
    parts.note_writes()


MULTICAST = "multicast"
Role = Literal["source", "target", "bystander"]


def _arguments_of_multicast(
    copies: Copies, role: Role, stream: StreamLike
) -> tuple[_Parts, _core.MulticastRole]:
    parts = _Parts(MULTICAST, copies, 1, stream)
    with parts.context._input_to(MULTICAST):
        if role not in _core.MulticastRole.__members__:
            raise ArgumentError(f'the role must be "source", "target" or "bystander", not {role!r}')
    return parts, _core.MulticastRole[role]


def multicast(copies: Copies, role: Role, *, stream: StreamLike = None) -> None:
    """Gives the ranks whose role is "target" the bits of every array, and waits for that.

    Each "source" must have the same bits, and sends a share. Only the targets are written, and a
    "bystander" is not read either.
    """
    parts, known = _arguments_of_multicast(copies, role, stream)
    _core.multicast(parts.core, known)


class Multicast:
    """A multicast whose payload another thread moves. Later collective calls run after it.

    Until `wait`, or the end of a `with` block, a source may only read its arrays, and a target must
    leave them alone.
    """

    def __init__(self, core: _core.Multicast) -> None:
        self._core = core

    def wait(self) -> None:
        self._core.wait()

    def __enter__(self) -> "Multicast":
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()


def start_multicast(copies: Copies, role: Role, *, stream: StreamLike = None) -> Multicast:
    parts, known = _arguments_of_multicast(copies, role, stream)
    return Multicast(_core.start_multicast(parts.core, known))


def verify(copies: Copies, *, stream: StreamLike = None) -> VerifyReport:
    """Names each array, rank and device that differs from most."""
    return verify_report(_core.verify(_Parts(VERIFY, copies, 1, stream).core))


class Reduction:
    """An average or a sum that another thread runs, from the last array to the first.

    A `with` block waits for it at its end. After an exception it is dropped instead, and then the
    other ranks get an AgreedError. Until then, other collective calls on the context raise.
    """

    def __init__(self, parts: _Parts, core: _core.Reduction) -> None:
        self._parts = parts
        self._core = core
        self._waited = False

    def ready(self, name: str, device: DeviceLike = None) -> None:
        """Says that the array is final, once the work now on its stream is done."""
        if device is None:
            self._core.ready(to_name(name))
        else:
            self._core.ready_on(to_name(name), self._parts.context.device(device))

    def wait(self) -> None:
        """Says so of the rest, and then ends as `average` does."""
        self._waited = True
        self._core.wait()
        self._parts.note_writes()

    def __enter__(self) -> "Reduction":
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is not None:
            self._core.drop()
        elif not self._waited:
            self.wait()


def start_average(copies: Copies, *, weight: float = 1, stream: StreamLike = None) -> Reduction:
    parts = _Parts("start_average", copies, weight, stream)
    return Reduction(parts, _core.start_average(parts.core))


def start_sum(copies: Copies, *, weight: float = 1, stream: StreamLike = None) -> Reduction:
    parts = _Parts("start_sum", copies, weight, stream)
    return Reduction(parts, _core.start_sum(parts.core))
