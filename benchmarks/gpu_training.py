"""What training GPT-2 on one GPU costs with DataParallel and with steps, where nothing travels.

Usage: gpu_training.py MEETING_FILE. It is one rank, and so shows the overhead of a step alone.
"""

import copy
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
from torch import nn

BATCH, TOKENS = (1, 8) if CHECK_ONLY else (16, 1024)
WARM_UP, ROUNDS, STEPS_IN_A_ROUND = (0, 1, 1) if CHECK_ONLY else (3, 9, 4)
SHAPE = {"n_layer": 1, "n_embd": 12} if CHECK_ONLY else {}

Train = Callable[[], None]


def plain_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: torch.Tensor) -> None:
    optimizer.zero_grad()
    with torch.autocast(batch.device.type, torch.bfloat16):
        loss = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()


def trainer(model: nn.Module, batch: torch.Tensor, survives: bool = False) -> Train:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    if not survives:
        return lambda: plain_step(model, optimizer, batch)
    assert isinstance(model, repliq.torch.DataParallel)
    steps = iter(repliq.torch.steps(model, optimizer, sys.maxsize))

    def whole_step() -> None:
        with next(steps):
            plain_step(model, optimizer, batch)

    return whole_step


def milliseconds_of_a_step(train: Train, place: torch.device) -> float:
    """The host may run ahead of the GPU within a round, as it does in training."""
    wait = torch.get_device_module(place).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(STEPS_IN_A_ROUND):
        train()
    wait()
    return 1e3 * (time.perf_counter() - start) / STEPS_IN_A_ROUND


def main(meeting: str) -> None:
    context, surviving = repliq.Context(alone=True), repliq.Context(alone=True, survive=True)
    place = repliq.torch.device(context)
    backend = dist.get_default_backend_for_device(place)
    dist.init_process_group(backend, init_method=f"file://{meeting}", rank=0, world_size=1)
    config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **SHAPE)
    with place:
        network = transformers.GPT2LMHeadModel(config)
        batch = torch.randint(config.vocab_size, (BATCH, TOKENS))
    models = {
        "DataParallel": repliq.torch.DataParallel(context, copy.deepcopy(network)),
        "steps": repliq.torch.DataParallel(surviving, copy.deepcopy(network)),
        "DDP": nn.parallel.DistributedDataParallel(
            copy.deepcopy(network), gradient_as_bucket_view=True
        ),
        "alone": copy.deepcopy(network),
    }
    trainers = {name: trainer(model, batch, name == "steps") for name, model in models.items()}
    times: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(WARM_UP + ROUNDS):
        for name, train in trainers.items():
            times[name].append(milliseconds_of_a_step(train, place))

    with torch.no_grad():
        untrained = network(batch[:1], labels=batch[:1]).loss
        for name, model in models.items():
            loss = getattr(model, "module", model)(batch[:1], labels=batch[:1]).loss
            assert loss < untrained, f"{name} has learned nothing"
    ms = {name: statistics.median(taken[WARM_UP:]) for name, taken in times.items()}
    note = f"{BATCH} x {TOKENS} tokens; {ms['alone']:.4g} ms unwrapped"
    report("train.gpt2.1gpu", {"repliq": ms["DataParallel"], "DDP": ms["DDP"]}, note)
    without = {"repliq": ms["steps"], "without survive": ms["DataParallel"]}
    report("survive.overhead.1gpu", without, note)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
