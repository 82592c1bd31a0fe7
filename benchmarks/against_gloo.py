"""GPT-2's tensors between the modules of two ranks, by repliq.torch and by torch.distributed.

Under torchrun, the baseline is repliq's own time in an earlier run under mpirun.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable

import repliq
import repliq.torch
import torch
import torch.distributed as dist
import transformers
from results import CHECK_ONLY, report

WARM_UP, ROUNDS = 2, 1 if CHECK_ONLY else 7
Work = Callable[[], object]

context = repliq.Context(devices="host")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group(
    "gloo", init_method=f"file://{sys.argv[1]}", rank=context.rank, world_size=context.ranks
)
config = transformers.GPT2Config(n_layer=1, n_embd=24) if CHECK_ONLY else transformers.GPT2Config()
model = transformers.GPT2LMHeadModel(config)
tensors = [parameter.detach() for parameter in model.parameters()]
weights = repliq.torch.lend(context, model)


def race(
    case: str,
    contenders: dict[str, tuple[Work, list[torch.Tensor]]],
    result: Callable[[int], float],
) -> None:
    """Each contender has the tensors that it works on. `result` is what rank 0's value becomes."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    value = 0
    for _ in range(WARM_UP + ROUNDS):
        for name, (work, targets) in contenders.items():
            value += 1
            for tensor in targets:
                tensor.fill_(value + context.rank)
            dist.barrier()
            start = time.perf_counter()
            work()
            dist.barrier()
            times[name].append(1e3 * (time.perf_counter() - start))
            if any(bound != result(value) for tensor in targets for bound in tensor.aminmax()):
                sys.exit(f"{name} gave rank {context.rank} the wrong values")
    if context.rank != 0:
        return
    medians = {name: statistics.median(each[WARM_UP:]) for name, each in times.items()}
    if dist.is_torchelastic_launched():
        with open(os.environ["BENCH_JSON_LINES"]) as earlier:
            (row,) = (row for row in map(json.loads, earlier) if row["case"] == case)
        case += ".torchrun"
        medians["repliq under mpirun"] = row["ours"]
    report(case, medians, f"our cold run {times['repliq'][0]:.4g} ms")


def broadcast() -> None:
    store = repliq.Store(context, "weights")

    def per_tensor() -> None:
        for pending in [dist.broadcast(tensor, 0, async_op=True) for tensor in tensors]:
            pending.wait()

    def coalesced() -> None:  # As DistributedDataParallel does it.
        dist._broadcast_coalesced(dist.group.WORLD, tensors, 250 * 2**20, 0)

    contenders = {
        "repliq": (lambda: weights.broadcast(store), tensors),
        "Gloo per tensor": (per_tensor, tensors),
        "Gloo coalesced": (coalesced, tensors),
    }
    race("torch.broadcast.gpt2", contenders, lambda value: value)


def average(case: str, ours: Work) -> None:
    gradients = [torch.zeros_like(tensor) for tensor in tensors]
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        parameter.grad = gradient
    ours()  # DataParallel moves the gradients into memory of its own.
    kept = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    # Gloo gets this for nothing, with no copy in or out.
    flat = torch.zeros(sum(tensor.numel() for tensor in tensors))

    def all_reduce(parts: list[torch.Tensor]) -> None:
        pending = [dist.all_reduce(part, async_op=True) for part in parts]
        for part, each in zip(parts, pending, strict=True):
            each.wait()
            part /= context.ranks

    contenders = {
        "repliq": (ours, kept),
        "Gloo per tensor": (lambda: all_reduce(gradients), gradients),
        "Gloo flat": (lambda: all_reduce([flat]), [flat]),
    }
    race(case, contenders, lambda value: value + (context.ranks - 1) / 2)


broadcast()
average("torch.average.gpt2.lent", weights.average_gradients)
average("torch.average.gpt2", repliq.torch.DataParallel(context, model).average_gradients)
dist.destroy_process_group()
