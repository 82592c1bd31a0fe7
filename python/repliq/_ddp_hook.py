"""A communication hook, for programs that must keep DistributedDataParallel."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from ._context import Context
from ._loan import Loan
from ._reductions import average


class _Averager:
    """Averages buckets in the order given, on a thread and a stream that leave backward free."""

    def __init__(self, device: torch.device) -> None:
        self.thread = ThreadPoolExecutor(1, "repliq-hook")
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.loans: dict[tuple[int, int], Loan] = {}


# DistributedDataParallel checks the name `bucket`, and compares the annotations as objects.
def average_hook(
    context: Context,
    bucket: dist.GradBucket,  # type: ignore[name-defined]
) -> torch.futures.Future[torch.Tensor]:
    """For `ddp.register_comm_hook(context, repliq.torch.average_hook)`.

    The context must have the ranks of the process group, and make no other call during backward.
    """
    gradients, index, is_last = bucket.buffer(), bucket.index(), bucket.is_last()
    if _Averager not in context._attached:
        context._attached[_Averager] = _Averager(gradients.device)
    averager: _Averager = context._attached[_Averager]
    loan = averager.loans.setdefault((index, gradients.numel()), Loan(context))
    stream = averager.stream
    if stream is not None:
        stream.wait_stream(torch.cuda.current_stream(gradients.device))
    devices: list[int | str | torch.device] = [] if stream is None else [gradients.device]
    result: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=devices)

    def run() -> None:
        try:
            with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
                with context._input_to("average"):
                    copy = loan.of({f"bucket {index}": gradients})
                average(copy)
                if is_last:  # A hook has no other way to keep a wrong gradient from being saved.
                    context.synchronize()
                result.set_result(gradients)
        except Exception as error:
            result.set_exception(error)  # type: ignore[arg-type]

    averager.thread.submit(run)
    # DistributedDataParallel takes a Python exception for a value, unless a callback raises it.
    return result.then(lambda finished: finished.wait())
