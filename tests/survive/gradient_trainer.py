"""A rank that handles its gradients by hand. Rank 2 dies once, in the given step."""

import os
import signal
import sys
import time

import repliq
import repliq.torch
import torch
from torch import nn


class Training:
    """All ranks have the same data, so that a loop on one gives the same result."""

    def __init__(self, place):
        torch.manual_seed(0)
        self.module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).to(place, torch.float64)
        self.shadowed, self.direct = (list(layer.parameters()) for layer in self.module)
        # As in mixed precision, the optimizer trains copies, whose gradients are made once.
        self.masters = [nn.Parameter(each.detach().clone()) for each in self.shadowed]
        self.master_gradients = [torch.zeros_like(each) for each in self.masters]
        for master, gradient in zip(self.masters, self.master_gradients, strict=True):
            master.grad = gradient
        self.direct_gradients = [torch.zeros_like(each) for each in self.direct]
        for parameter, gradient in zip(self.direct, self.direct_gradients, strict=True):
            parameter.grad = gradient
        self.optimizer = torch.optim.SGD(self.masters + self.direct, lr=1e-3)
        self.temperature = nn.Parameter(self.masters[0].new_ones(()))
        self.other_optimizer = torch.optim.Adam([self.temperature], lr=1e-3)

    def step(self, model, number):
        self.other_optimizer.zero_grad()
        self.temperature.square().backward()
        self.other_optimizer.step()
        if number % 3 == 0:
            torch._foreach_zero_(self.direct_gradients)
            self.module[0].zero_grad()
        batch = self.masters[0].new_full((4,), 1 + number % 5)
        (model(batch) * self.temperature.detach() - 9).square().sum().backward()
        if number % 3 == 2:
            torch._foreach_copy_(self.master_gradients, [each.grad for each in self.shadowed])
            torch._foreach_mul_(self.direct_gradients, 0.1)
            self.optimizer.step()
            with torch.no_grad():
                torch._foreach_copy_(self.shadowed, self.masters)

    def values(self):
        return [each.detach() for each in (*self.module.parameters(), self.temperature)]


def train(folder, fatal_step):
    context = repliq.Context(survive=True)
    training = Training(repliq.torch.device(context))
    module, seat, addresses = training.module, context.rank, set()
    model = repliq.torch.DataParallel(context, module)
    module.register_buffer("full_steps", module[0].bias.new_zeros(()))
    for step in repliq.torch.steps(
        model, training.optimizer, 10**6, state=[training.other_optimizer]
    ):
        with step:
            if step.number == fatal_step and seat == 2:
                print("dying", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            module.full_steps += step.number > fatal_step and context.ranks == 3
            training.step(model, step.number)
            addresses.add(module[1].weight.grad.data_ptr())
        if step.is_done and module.full_steps == 6:
            break
        time.sleep(0.1 if context.ranks < 3 else 0)
    torch.save((step.number + 1, training.values(), addresses), f"{folder}/{os.getpid()}.pt")


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]))
