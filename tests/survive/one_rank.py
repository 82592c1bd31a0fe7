"""A job of one rank, in which an exception has a step run again as a lost rank would."""

import contextlib

import repliq
import repliq.torch
import torch
from jobs import DEVICES
from torch import nn

PLACE = "cpu" if DEVICES == "host" else "cuda"


def train(block, *, fails_in=None, undo=False, after=lambda *_: None):
    """Twelve steps on one rank. `block` makes their work, and is given a call that may raise."""
    torch.manual_seed(0)
    module = nn.ModuleDict({"used": nn.Linear(2, 2), "idle": nn.Linear(600, 600)})
    repeated = torch.ones(2, device=PLACE).expand(3, 2)
    module.to(PLACE).register_buffer("repeated", repeated, persistent=False)
    module.forward = lambda: module.used(module.repeated).square().mean()
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.1, fused=True)
    failures = {fails_in}

    def may_fail(*_):
        if step.number in failures:
            failures.clear()
            raise OSError

    with repliq.Context(alone=True, survive=True, devices=DEVICES) as context:
        model = repliq.torch.DataParallel(context, module)
        work, state = block(model, optimizer, may_fail)
        for step in repliq.torch.steps(model, optimizer, 12, state=state, undo=undo):
            with contextlib.suppress(OSError), step:
                work(step.number)
            after(step, module, optimizer)
    assert fails_in not in failures - {None} and module.repeated.stride() == (0, 1)
    return [each.state_dict() for each in (module, *state)], optimizer.state_dict()["state"]


def require_repeatable(block, fails_in, **options):
    again, once = (train(block, fails_in=at, **options) for at in (fails_in, None))
    torch.testing.assert_close(again, once, rtol=0, atol=0)


def plain_step(model, optimizer, may_fail):
    optimizer.zero_grad()
    model().backward()
    may_fail()
    optimizer.step()
