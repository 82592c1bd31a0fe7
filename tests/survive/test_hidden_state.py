"""What a step depends on besides the state dicts must be put back, and must reach a newcomer."""

import contextlib
import os
import sys

import pytest
import quirky_trainer
import repliq
import repliq.torch
import torch
from jobs import variables_of
from processes import Process
from torch import nn

# launch/gpu-check.sh chooses a GPU.
DEVICES = os.environ.get("REPLIQ_DEVICES", "host")
PLACE = "cpu" if DEVICES == "host" else "cuda"


def train(block, *, fails_in=None, undo=False):
    """Eight steps on one rank. `block` makes their work, and is given a call that may raise."""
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
        for step in repliq.torch.steps(model, optimizer, 8, state=state, undo=undo):
            with contextlib.suppress(OSError), step:
                work(step.number)
    assert fails_in not in failures - {None} and module.repeated.stride() == (0, 1)
    return [each.state_dict() for each in (module, *state)], optimizer.state_dict()["state"]


def with_a_scaler(model, optimizer, may_fail):
    scaler = torch.amp.GradScaler(PLACE, init_scale=8.0)
    optimizer.register_step_pre_hook(may_fail)

    def work(_):
        optimizer.zero_grad()
        scaler.scale(model()).backward()
        scaler.step(optimizer)
        scaler.update()

    return work, [scaler]


def with_an_average_in_a_skipped_step(model, optimizer, may_fail):
    average = nn.Linear(2, 2, device=PLACE).requires_grad_(False)

    def work(_):
        average.weight.lerp_(model.module.used.weight.detach(), 0.5)
        may_fail()

    return work, [average, torch.amp.GradScaler(PLACE)]


def with_a_kept_group(model, optimizer, may_fail):
    group, state = optimizer.param_groups[0], optimizer.state

    def work(number):
        group["lr"] = 0.1 / (1 + number + len(state))
        optimizer.zero_grad()
        model().backward()
        optimizer.step()
        may_fail()

    return work, []


def with_early(write, since=0):
    """`write` is given a parameter and its optimizer's state, before the passes."""

    def block(model, optimizer, may_fail):
        def work(number):
            if number >= since:
                weight = model.module.used.weight
                write(weight, optimizer.state[weight])
            optimizer.zero_grad()
            model().backward()
            may_fail()
            optimizer.step()

        return work, []

    return block


def write_through_data(weight, _):
    weight.data.mul_(0.5)


def write_through_dlpack(weight, _):
    torch.from_dlpack(weight.detach())[1, 1] += 1


def rebind(weight, _):
    weight.data = weight.data * 0.5


@torch.no_grad()
def clamp_to_no_effect(weight, _):
    weight.clamp_(-100, 100)


def decay_momentum(_, state):
    state["exp_avg"].mul_(0.5)


def decay_momentum_through_data(_, state):
    state["exp_avg"].data.mul_(0.5)


def replace_momentum(_, state):
    state["exp_avg"] = state["exp_avg"] * 0.5


def with_zeroed_gradients(model, optimizer, may_fail):
    def work(number):
        optimizer.zero_grad(set_to_none=False)
        (model() + (model.module.idle.weight.sum() if number == 0 else 0)).backward()
        may_fail()
        optimizer.step()

    return work, []


@pytest.mark.parametrize(
    ("block", "fails_in", "undo"),
    [
        (with_a_scaler, 2, False),
        (with_an_average_in_a_skipped_step, 0, False),
        (with_a_kept_group, 1, True),
        (with_early(write_through_data), 2, False),
        (with_early(write_through_data, since=5), 5, True),
        (with_early(rebind), 2, False),
        (with_early(clamp_to_no_effect, since=5), 5, False),
        (with_early(decay_momentum, since=4), 5, False),
        (with_early(decay_momentum_through_data, since=1), 2, False),
        (with_early(replace_momentum, since=5), 5, False),
        (with_zeroed_gradients, 2, False),
    ],
)
def test_a_step_that_is_run_again_gives_what_one_run_does(block, fails_in, undo):
    again, once = (train(block, fails_in=at, undo=undo) for at in (fails_in, None))
    torch.testing.assert_close(again, once, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("write", "tensor"),
    [
        (write_through_data, "module.used.weight"),
        (write_through_dlpack, "module.used.weight"),
        (rebind, "module.used.weight"),
        (decay_momentum, r"optimizer 0's state\[0\]\['exp_avg'\]"),
    ],
)
def test_a_first_write_that_cannot_be_put_back_is_named_and_not_made_twice(write, tensor):
    with pytest.raises(repliq.Error, match=f"had changed {tensor} before the optimizer's step"):
        train(with_early(write, since=5), fails_in=5)


@pytest.fixture
def job_with_a_newcomer(start, tmp_path):
    def make(quirk):
        variables = variables_of(3) | {"REPLIQ_DEVICES": DEVICES}
        command = [sys.executable, quirky_trainer.__file__, tmp_path, quirk]

        def launch(rank):
            # NCCL refuses ranks that share a GPU, unless they seem to be on different hosts.
            return start(Process, *command, **variables, RANK=rank, NCCL_HOSTID=f"rank{rank}")

        ranks = [launch(rank) for rank in "012"]
        ranks[2].line_with("dying")
        return [*ranks[:2], launch("2")]

    return make


def test_replicas_stay_alike_through_a_loss_a_join_and_one_ranks_exception(
    job_with_a_newcomer, tmp_path
):
    ranks = job_with_a_newcomer("none")
    for process in ranks:
        assert process.end(None) == 0, "".join(process.log)
    assert ranks[0].has_logged("cannot be briefed") and not ranks[0].has_logged("has come to")
    first, *others = (torch.load(tmp_path / f"{each.pid}.pt") for each in ranks)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_a_newcomer_that_has_missed_some_state_leaves_the_job(job_with_a_newcomer):
    *members, newcomer = job_with_a_newcomer("a private counter")
    assert newcomer.end(None) == 1
    assert newcomer.has_logged("used.bias has come to differ from the job's")
    assert all(member.is_running() for member in members)
