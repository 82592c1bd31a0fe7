"""One rank for survive.py. After each step it prints the time, and how many ranks took part."""

import copy
import os
import socket
import sys
import time
from datetime import timedelta
from typing import Any

import torch
from results import CHECK_ONLY

WIDTH, LAYERS, BATCH = (64 if CHECK_ONLY else 1443), 12, 32
module = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
mode = sys.argv[1]
if "frozen" in mode:
    module[:-1].requires_grad_(False)
trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)


def announce_step(ranks: int) -> None:
    """In one write, so that a kill cannot leave half a line."""
    os.write(sys.stdout.fileno(), f"{time.monotonic()} {ranks}\n".encode())


def compute_gradients(model: torch.nn.Module) -> None:
    model(torch.rand(BATCH, WIDTH)).square().mean().backward()


def with_repliq(compares: bool) -> None:
    """If it `compares`, every other step is in a context without `survive`, and prints 0 ranks."""
    import repliq.torch

    def work(model: torch.nn.Module, descent: torch.optim.Optimizer) -> None:
        descent.zero_grad()
        compute_gradients(model)
        descent.step()

    if compares:
        plain = repliq.torch.DataParallel(repliq.Context(), copy.deepcopy(module))
        plain_optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-5, fused=True)
    context = repliq.Context(survive=True)
    model = repliq.torch.DataParallel(context, module)
    for step in repliq.torch.steps(model, optimizer, 10**9):
        if "saves" in mode and step.number == 1:
            optimizer.state_dict()
        with step:
            work(model, optimizer)
        if step.is_done:
            announce_step(context.ranks)
        if compares:
            work(plain, plain_optimizer)
            announce_step(0)


def with_torchft(is_tuned: bool) -> None:
    """It averages one flat gradient, as torchft's own DDP wrapper does not outlive a kill."""
    import torchft

    def load(state: dict[str, Any]) -> None:
        module.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    host = socket.gethostname()
    store = torch.distributed.TCPStore(host, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        load,
        lambda: {"model": module.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=store.port,
        replica_id=os.environ["RANK"],
        heartbeat_interval=timedelta(milliseconds=50 if is_tuned else 100),
    )
    sizes = [parameter.numel() for parameter in trained]
    flat = torch.zeros(sum(sizes))
    for parameter, part in zip(trained, flat.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    while True:
        manager.start_quorum()
        flat.zero_()
        compute_gradients(module)
        manager.allreduce(flat).wait()
        if manager.should_commit():
            optimizer.step()
            announce_step(manager.num_participants())


with_torchft("tuned" in mode) if "torchft" in mode else with_repliq("both" in mode)
