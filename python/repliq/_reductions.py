"""Collective calls on working copies. Each rank passes one for each of its devices."""

from collections.abc import Sequence
from dataclasses import dataclass

from . import _core
from ._arguments import StreamLike, stream_on, to_name
from ._context import Context, DeviceLike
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


def _gather(
    call: str, copies: Copies, weight: float, stream: StreamLike
) -> tuple[Context, list[_core.Contribution]]:
    listed = copies if isinstance(copies, Sequence) else [copies]
    parts = [e if isinstance(e, Contribution) else Contribution(e, weight, stream) for e in listed]
    if not parts or not all(isinstance(part.copy, WorkingCopy) for part in parts):
        raise ArgumentError(f"{call} needs a WorkingCopy for each device")
    context = parts[0].copy.context
    with context._input_to(call):
        return context, [
            _core.Contribution(p.copy._core, float(p.weight), stream_on(p.copy.device, p.stream))
            for p in parts
        ]


def average(copies: Copies, *, weight: float = 1, stream: StreamLike = None) -> None:
    """Replaces each array by the weighted mean over the job.

    A mean of integers is rounded to nearest even. A dtype with no arithmetic, such as bool or
    float8, is an error.
    """
    _, parts = _gather("average", copies, weight, stream)
    _core.average(parts)


def sum(copies: Copies, *, weight: float = 1, stream: StreamLike = None) -> None:
    """The same with the weighted sum. One that overflows an integer dtype is an error."""
    _, parts = _gather("sum", copies, weight, stream)
    _core.sum(parts)


def verify(copies: Copies, *, stream: StreamLike = None) -> VerifyReport:
    """Names each array, rank and device that differs from most."""
    _, parts = _gather(VERIFY, copies, 1, stream)
    return verify_report(_core.verify(parts))


class Reduction:
    """An average or a sum that another thread runs, from the last array to the first.

    A `with` block waits for it at its end. After an exception it is dropped instead, and then the
    other ranks get an AgreedError. Until then, other collective calls on the context raise.
    """

    def __init__(self, context: Context, core: _core.Reduction) -> None:
        self._context = context
        self._core = core
        self._waited = False

    def ready(self, name: str, device: DeviceLike = None) -> None:
        """Says that the array is final, once the work now on its stream is done."""
        if device is None:
            self._core.ready(to_name(name))
        else:
            self._core.ready_on(to_name(name), self._context.device(device))

    def wait(self) -> None:
        """Says so of the rest, and then ends as `average` does."""
        self._waited = True
        self._core.wait()

    def __enter__(self) -> "Reduction":
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is not None:
            self._core.drop()
        elif not self._waited:
            self.wait()


def start_average(copies: Copies, *, weight: float = 1, stream: StreamLike = None) -> Reduction:
    context, parts = _gather("start_average", copies, weight, stream)
    return Reduction(context, _core.start_average(parts))


def start_sum(copies: Copies, *, weight: float = 1, stream: StreamLike = None) -> Reduction:
    context, parts = _gather("start_sum", copies, weight, stream)
    return Reduction(context, _core.start_sum(parts))
