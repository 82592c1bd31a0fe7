"""What the ranks tell each other after a backward pass, and the errors that follow from it."""

import collections
import json
from dataclasses import dataclass, field

from ._buffers import Resized
from ._context import Context
from ._core import ErrorCode
from ._errors import make_error


@dataclass
class StepReport:
    """In most steps every field is empty, and so is the message."""

    unused: list[int] = field(default_factory=list)
    late: list[int] = field(default_factory=list)
    resized: Resized = field(default_factory=dict)
    forwards_without_backward: int = 0
    # What sets the pass apart from one of training, such as "is in eval mode".
    oddity: str = ""
    has_no_pass: bool = False
    has_no_weight: bool = False
    reuses_gradients: bool = False
    refusal: str = ""
    # The ranks that gave this same report.
    ranks: list[int] = field(default_factory=list)


def exchange(context: Context, own: StepReport) -> list[StepReport]:
    """Collective. Returns the distinct reports, or raises one AgreedError on every rank."""
    unusual = {key: value for key, value in vars(own).items() if value}
    ranks_of = collections.defaultdict(list)
    for rank, text in enumerate(
        context.all_gather(json.dumps(unusual).encode() if unusual else b"")
    ):
        ranks_of[text].append(rank)
    reports = [
        StepReport(**json.loads(text or b"{}"), ranks=ranks) for text, ranks in ranks_of.items()
    ]

    def fail(code: ErrorCode, culprits: list[StepReport], cause: str) -> None:
        ranks = sorted(rank for report in culprits for rank in report.ranks)
        raise make_error("agreed", code, f"rank {ranks[0]}{cause}", ranks)

    if refusing := [report for report in reports if report.refusal]:
        fail(ErrorCode.invalid_argument, refusing, f": {refusing[0].refusal}")
    passes = [report for report in reports if not report.has_no_pass]
    if len({report.oddity for report in passes}) > 1:
        odd = [report for report in passes if report.oddity]
        cause = (
            f" is in a backward pass that {odd[0].oddity}, unlike other ranks. For gradients on "
            "one rank alone, use torch.autograd.grad or no_sync"
        )
        fail(ErrorCode.mismatch, odd, cause)
    fewest = min((report.forwards_without_backward for report in passes), default=0)
    if ahead := [report for report in passes if report.forwards_without_backward > fewest]:
        cause = (
            " has skipped a backward pass, and is a step ahead of the others. To leave out a "
            "batch, call sit_out; to evaluate, use torch.no_grad or eval"
        )
        fail(ErrorCode.mismatch, ahead, cause)
    return reports
