"""A rank that trains with repliq.torch.steps, and the same training in one plain process."""

import contextlib
import copy
import json
import os
import signal
import sys
import time
from pathlib import Path

import repliq
import repliq._briefing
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


FROZEN_BYTES = 8 << 20


def make(seed, place="cpu"):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(8, 300), nn.ReLU(), nn.Linear(300, 64), nn.BatchNorm1d(64))
    optimizer = torch.optim.SGD(module.double().parameters(), lr=0.01, momentum=0.9)
    # Every process has the first, a newcomer lacks the next two, and each step changes the last.
    size = FROZEN_BYTES // 4
    frozen = torch.ones(size), torch.rand(size), torch.rand(size), torch.rand(size // 8)
    for name, values in zip(["same", "left", "right", "drifting"], frozen, strict=True):
        module.register_parameter(name, nn.Parameter(values, requires_grad=False))
    return module.to(place), optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)


@torch.no_grad()
def prepare(module, optimizer, step, passes):
    """It changes a parameter, an option and the optimizer's state, and once, what is trained."""
    if step % passes == 0:
        optimizer.zero_grad()
    module[0].bias.mul_(0.9)
    module.drifting[0] += 1
    optimizer.param_groups[0]["momentum"] = 0.9 - step % 3 / 10
    if passes > 1 and module[0].weight in optimizer.state:
        module[0].bias.add_(optimizer.state[module[0].weight]["momentum_buffer"][:, 0] / 100)
    if step == passes:
        module[2].bias.requires_grad_(False)


def loss_of(model, step, rank):
    batch = torch.rand(4, 8, generator=torch.Generator().manual_seed(100 * step + rank))
    batch = batch.to(next(model.parameters()).device, torch.float64)
    return (model(batch) - batch[:, :1]).square().mean()


def outcome(module, optimizer, scheduler, ranks):
    state = optimizer.state_dict()["state"]
    return {
        "model": module.state_dict(),
        "optimizer": state,
        "rate": scheduler.get_last_lr(),
        "ranks": ranks,
    }


def replay(sizes, passes):
    module, optimizer, scheduler = make(0)
    for step, ranks in enumerate(sizes):
        prepare(module, optimizer, step, passes)
        # Buffers are those of rank 0.
        shared = {id(each): each for each in module.parameters(recurse=False)}
        others = [copy.deepcopy(module, dict(shared)) for _ in range(1, ranks)]
        for rank, replica in enumerate([module, *others]):
            (loss_of(replica, step, rank) / ranks).backward()
        for own, *theirs in zip(
            module.parameters(), *(each.parameters() for each in others), strict=True
        ):
            if own.requires_grad:
                own.grad += sum(each.grad for each in theirs)
        if step % passes == passes - 1:
            optimizer.step()
            scheduler.step()
    return outcome(module, optimizer, scheduler, sizes)


def hold_up_briefing(folder):
    """The newcomer lets the job make three more steps, and prints what it is then served."""

    def follow(*arguments, **options):
        count = Path(folder, "steps").stat().st_size
        while Path(folder, "steps").stat().st_size < count + 3:
            time.sleep(0.01)
        follower = repliq.follow(*arguments, **options)
        print(json.dumps(list(follower)))
        return follower

    repliq._briefing.follow = follow


def train(
    folder,
    undo=False,
    passes=1,
    dies=None,
    stumbles=None,
    raises=None,
    is_slow=False,
    logs_gradient=False,
):
    """Until the last three steps have had three ranks. The optimizer has every `passes`th."""
    context = repliq.Context(survive=True)
    if is_slow:
        hold_up_briefing(folder)
    seed = os.getpid() if context.is_newcomer else 0
    module, optimizer, scheduler = make(seed, repliq.torch.device(context))
    model, record = repliq.torch.DataParallel(context, module), Record()

    idle = repliq.torch.DataParallel(context, torch.nn.Linear(1, 1).to(module[0].weight.device))
    store = repliq.Store(context, "weights", lazy=True)

    def wait_for_all_at(moment):
        """Survivors run a step again if they hear of a loss before they know of its commit."""
        while len(list(Path(folder).glob(f"{step.number} {moment} *"))) < context.ranks:
            time.sleep(0.01)

    def may_die(moment):
        Path(folder, f"{step.number} {moment} {os.getpid()}").touch()
        has_grown = record.ranks[-2:] == [2, 3]
        if dies in ([step.number, moment], ["a join" if has_grown else None, moment]):
            wait_for_all_at(moment if moment == "after the optimizer" else "the start")
            print("dying", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    module[0].weight.register_hook(lambda _: may_die("backward"))
    for step in repliq.torch.steps(
        [model, idle], optimizer, 10**6, state=[scheduler, record], undo=undo
    ):
        with contextlib.suppress(OSError), step:
            record.ranks.append(context.ranks)
            may_die("the start")
            if step.number == 0:
                idle(torch.ones_like(idle.module.bias)).backward()
            if logs_gradient and context.rank == 0 and step.number > 0:
                print(
                    f"gradient before step {step.number}:",
                    module[0].weight.grad.norm().item(),
                    flush=True,
                )
            prepare(module, optimizer, step.number, passes)
            loss_of(model, step.number, context.rank).backward()
            may_die("before the commit")
            if applies := step.number % passes == passes - 1:
                optimizer.step()
            may_die("after the optimizer")
            if undo:
                context.all_gather(b"")
            if step.number == stumbles:
                while not context.failed:
                    time.sleep(0.01)
                store["w"] = torch.ones(1)
            if step.number == raises:
                wait_for_all_at("after the optimizer")
                raise OSError
            if applies:
                scheduler.step()
        if step.is_done and record.ranks[-3:] == [3, 3, 3] and step.number > 2 * passes + 3:
            assert idle.module.bias.grad.item() == 1
            break
        if step.is_done and context.rank == 0:
            with open(f"{folder}/steps", "a") as steps:
                steps.write(".")
        time.sleep(0.05 if context.ranks < 3 else 0)
    print(json.dumps(context.counters()))
    torch.save(outcome(module, optimizer, scheduler, record.ranks), f"{folder}/{os.getpid()}.pt")


if __name__ == "__main__":
    train(sys.argv[1], **json.loads(sys.argv[2]))
