"""Whole training steps of a network of 25M parameters, with DataParallel and with DDP over Gloo.

Usage: against_ddp.py MEETING_FILE [BATCH]. By default the batch is one at which
DDP spends about half of a step on its gradients' traffic.
"""

import copy
import statistics
import sys
import time

import repliq
import repliq.torch
import torch
import torch.distributed as dist
from results import CHECK_ONLY, report
from torch import nn

WIDTH, LAYERS = 16 if CHECK_ONLY else 1448, 12
WARM_UP, ROUNDS = 3, 1 if CHECK_ONLY else 9

torch.set_num_threads(1)
context = repliq.Context(devices="host")
dist.init_process_group(
    "gloo", init_method=f"file://{sys.argv[1]}", rank=context.rank, world_size=context.ranks
)
torch.manual_seed(0)
network = nn.Sequential(
    *(part for _ in range(LAYERS) for part in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))
)
torch.manual_seed(1 + context.rank)


class Trainer:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(self, batch: torch.Tensor) -> float:
        """Returns the milliseconds that the slowest rank took."""
        dist.barrier()
        start = time.perf_counter()
        self._optimizer.zero_grad()
        nn.functional.mse_loss(self.model(batch), batch).backward()
        self._optimizer.step()
        elapsed = torch.tensor(1e3 * (time.perf_counter() - start))
        dist.all_reduce(elapsed, dist.ReduceOp.MAX)
        return elapsed.item()


def ddp(megabytes: int) -> Trainer:
    return Trainer(
        nn.parallel.DistributedDataParallel(
            copy.deepcopy(network), gradient_as_bucket_view=True, bucket_cap_mb=megabytes
        )
    )


def choose_batch(alone: Trainer) -> int:
    """The size at which a step without traffic takes half as long as one with DDP."""
    baseline = ddp(25)

    def time_of(trainer: Trainer, size: int) -> float:
        return statistics.median(trainer.step(torch.randn(size, WIDTH)) for _ in range(3))

    size, fixed = 128, time_of(alone, 1)
    for _ in range(3):
        for_each_row = max(time_of(alone, size) - fixed, 1e-3) / size
        size = min(max(round((time_of(baseline, size) / 2 - fixed) / for_each_row), 4), 4096)
    return size


alone = Trainer(copy.deepcopy(network))
size = int(sys.argv[2]) if len(sys.argv) > 2 else choose_batch(alone)
trainers = {
    "repliq": Trainer(repliq.torch.DataParallel(context, copy.deepcopy(network))),
    "DDP with 25 MB buckets": ddp(25),
    "DDP with 4 MB buckets": ddp(4),
    "alone": alone,
}
times: dict[str, list[float]] = {name: [] for name in trainers}
for _ in range(WARM_UP + ROUNDS):
    batch = torch.randn(size, WIDTH)
    for name, trainer in trainers.items():
        times[name].append(trainer.step(batch))

ours, theirs, *_ = (list(trainer.model.parameters()) for trainer in trainers.values())
torch.testing.assert_close(ours, theirs)
assert not torch.equal(ours[-1], list(network.parameters())[-1]), "nothing was trained"
if context.rank == 0:
    each = context.ranks // context.nodes
    layout = f"{context.nodes}hosts" if each == 1 else f"{context.nodes}x{each}hosts"
    medians = {name: statistics.median(taken[WARM_UP:]) for name, taken in times.items()}
    note = f"batch {size}; {medians.pop('alone'):.4g} ms with no traffic"
    report(f"train.mlp.{layout if context.nodes > 1 else f'{each}ranks'}", medians, note)
dist.destroy_process_group()
