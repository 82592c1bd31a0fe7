"""A rank that trains with repliq.torch.steps, and the same training in one plain process."""

import contextlib
import copy
import json
import os
import signal
import sys
import time

import repliq
import repliq.torch
import torch
from torch import nn


class Record:
    """How many ranks each step had."""

    def __init__(self):
        self.ranks = []

    def state_dict(self):
        return {"ranks": self.ranks}

    def load_state_dict(self, state):
        self.ranks = list(state["ranks"])


def make(seed):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(8, 300), nn.ReLU(), nn.Linear(300, 64), nn.BatchNorm1d(64))
    optimizer = torch.optim.SGD(module.double().parameters(), lr=0.01, momentum=0.9)
    return module, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)


@torch.no_grad()
def prepare(module, optimizer, step):
    """It changes a parameter, and once, which ones are trained."""
    optimizer.zero_grad()
    module[0].bias.mul_(0.9)
    if step == 1:
        module[2].bias.requires_grad_(False)


def loss_of(model, step, rank):
    batch = torch.rand(4, 8, generator=torch.Generator().manual_seed(100 * step + rank)).double()
    return (model(batch) - batch[:, :1]).square().mean()


def outcome(module, optimizer, scheduler, ranks):
    state = optimizer.state_dict()["state"]
    return {
        "model": module.state_dict(),
        "optimizer": state,
        "rate": scheduler.get_last_lr(),
        "ranks": ranks,
    }


def replay(sizes):
    module, optimizer, scheduler = make(0)
    for step, ranks in enumerate(sizes):
        prepare(module, optimizer, step)
        # Buffers are those of rank 0.
        others = [copy.deepcopy(module) for _ in range(1, ranks)]
        for rank, replica in enumerate([module, *others]):
            (loss_of(replica, step, rank) / ranks).backward()
        for own, *theirs in zip(
            module.parameters(), *(each.parameters() for each in others), strict=True
        ):
            if own.requires_grad:
                own.grad += sum(each.grad for each in theirs)
        optimizer.step()
        scheduler.step()
    return outcome(module, optimizer, scheduler, sizes)


def train(folder, undo=False, dies=None, stumbles=None, raises=None):
    """Until the last three steps have had three ranks."""
    context = repliq.Context(survive=True)
    module, optimizer, scheduler = make(os.getpid() if context.is_newcomer else 0)
    model, record = repliq.torch.DataParallel(context, module), Record()

    store = repliq.Store(context, "weights", lazy=True)

    def may_die(moment):
        if dies == [step.number, moment]:
            print("dying", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    module[0].weight.register_hook(lambda _: may_die("backward"))
    for step in repliq.torch.steps(model, optimizer, 10**6, state=[scheduler, record], undo=undo):
        with contextlib.suppress(OSError), step:
            record.ranks.append(context.ranks)
            prepare(module, optimizer, step.number)
            loss_of(model, step.number, context.rank).backward()
            may_die("before the commit")
            optimizer.step()
            may_die("after the optimizer")
            if undo:
                context.all_gather(b"")
            if step.number == stumbles:
                while not context.failed:
                    time.sleep(0.01)
                store["w"] = torch.ones(1)
            if step.number == raises:
                raise OSError
            scheduler.step()
        if step.is_done and record.ranks[-3:] == [3, 3, 3] and step.number > 5:
            break
        time.sleep(0.05 if context.ranks < 3 else 0)
    torch.save(outcome(module, optimizer, scheduler, record.ranks), f"{folder}/{os.getpid()}.pt")


if __name__ == "__main__":
    train(sys.argv[1], **json.loads(sys.argv[2]))
