"""A rank whose steps depend on more than its state dicts. Rank 2 dies once, in step 2."""

import contextlib
import copy
import os
import signal
import sys
import time

import repliq
import repliq._briefing
import repliq.torch
import torch
from torch import nn


class Quirky(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.used, self.idle = nn.Linear(2, 2), nn.Linear(2000, width)
        self.register_buffer("range", torch.zeros(0))
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.register_buffer("full_steps", torch.zeros(()))
        self.register_buffer("first_number", None)

    def forward(self, number):
        if self.first_number is None:
            self.first_number = torch.full_like(self.full_steps, number)
        self.idle.bias.data += self.first_number
        self.range.resize_(3).fill_(number)
        return self.used(torch.ones_like(self.used.bias)).square().sum() + (
            self.idle.weight.sum() if number == 0 else 0
        )


def run_out_of_memory(*_):
    raise RuntimeError("no memory")


def train(folder, quirk):
    repliq._briefing._Briefing._prepare = run_out_of_memory
    # Small chunks keep the optimizer's state on its way for long.
    context = repliq.Context(survive=True, chunk_bytes=8192)
    torch.manual_seed(0)
    is_odd = context.is_newcomer and quirk == "a wider layer"
    module = Quirky(1000 + is_odd).to(repliq.torch.device(context))
    model = repliq.torch.DataParallel(context, module)
    rate, average = torch.tensor(0.01), copy.deepcopy(module.used).requires_grad_(False)
    average.twin = average.weight
    outside = [nn.Parameter(module.full_steps.new_ones(size)) for size in (1, 1 << 18)]
    optimizer = torch.optim.AdamW([*model.parameters(), *outside], lr=rate)
    seat, counter, raises = context.rank, 0, context.rank == 1

    for step in repliq.torch.steps(model, optimizer, 10**6, state=[average]):
        with contextlib.suppress(OSError), step:
            rate.fill_(0.1 / (10 + step.number))
            optimizer.zero_grad(set_to_none=False)
            module.full_steps += step.number > 2 and context.ranks == 3
            if module.full_steps == 1:  # The state is on its way to the newcomer.
                momentum = optimizer.state[module.idle.weight]["exp_avg"].data.mul_(0.5)
                module.used.weight.data += momentum[0, 0]
            with torch.no_grad():
                module.used.bias += counter * (module.full_steps == 3) / 1000
            (model(step.number) + sum(each.sum() for each in outside)).backward()
            if step.number == 2 and seat == 2:
                print("dying", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            if step.number == 2 and seat == 1 and context.ranks == 3:
                module.used.weight.data.add_(1)  # No rank can put this back.
            if raises and module.full_steps == 5:
                raises = False
                raise OSError
            optimizer.step()
            counter += quirk == "a private counter"
            with torch.no_grad():
                module.used.bias += torch.rand_like(module.used.bias) / 1000
        if step.is_done and (seat, module.full_steps) != (1, 4):  # As if it had been cut short.
            average.bias.lerp_(module.used.bias.detach(), 0.5)
        if context.rank == 0:
            module.cache = module.cache.new_zeros(len(module.cache) + 100)
        if step.is_done and module.full_steps == 7:
            break
        time.sleep(0.05 if context.ranks < 3 else 0)
    states = module.state_dict(), average.state_dict(), optimizer.state_dict()["state"], outside
    torch.save(states, f"{folder}/{os.getpid()}.pt")


if __name__ == "__main__":
    train(*sys.argv[1:])
