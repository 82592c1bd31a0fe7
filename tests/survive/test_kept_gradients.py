"""Whatever a program does with its gradients, they outlive a loss and a join."""

import contextlib
import sys

import gradient_trainer
import pytest
import repliq
import repliq.torch
import torch
from jobs import DEVICES, variables_of
from one_rank import PLACE, plain_step, require_repeatable, train
from processes import Process


def adapt_rate(optimizer, gradient):
    if gradient is not None:
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + gradient.norm().item())


def with_decayed_gradients(model, optimizer, may_fail):
    def work(_):
        model().backward()
        may_fail()
        optimizer.step()
        model.module.used.weight.grad.mul_(0.9)

    return work, []


def with_gradients_carried_over(since, fails_early=False):
    def block(model, optimizer, may_fail):
        def work(number):
            if fails_early:
                may_fail()
            if number < since:
                optimizer.zero_grad()
            model().backward()
            may_fail()
            optimizer.step()

        return work, []

    return block


def with_a_look_at_the_last_gradient(since, look=adapt_rate):
    def block(model, optimizer, may_fail):
        def work(number):
            if number >= since:
                look(optimizer, model.module.used.weight.grad)
            plain_step(model, optimizer, may_fail)

        return work, []

    return block


def adapt_rate_compiled(optimizer, gradient):
    adapt_rate(optimizer, torch.compile(lambda each: each * 2, backend="eager")(gradient))


def with_a_look_after_the_pass(drops_at_the_end):
    def block(model, optimizer, may_fail):
        weight, last = model.module.used.weight, [None]

        def work(_):
            gradient = last[0] if drops_at_the_end else weight.grad
            optimizer.zero_grad()
            model().backward()
            adapt_rate(optimizer, gradient)
            may_fail()
            optimizer.step()
            if drops_at_the_end:
                last[0], weight.grad = weight.grad, None

        return work, []

    return block


def with_a_kept_view(model, optimizer, may_fail):
    """It reads the last gradient and clears it through a view."""
    weight, views = model.module.used.weight, []

    def work(_):
        for view in views:
            adapt_rate(optimizer, view)
            view.zero_()
        model.module.used.bias.grad = None
        model().backward()
        may_fail()
        optimizer.step()
        views[:] = views or [weight.grad.view(-1)]

    return work, []


def with_a_flat_buffer(model, optimizer, may_fail):
    used, flat = model.module.used, torch.zeros(6, device=PLACE)
    used.weight.grad, used.bias.grad = flat[:4].view(2, 2), flat[4:]

    def work(_):
        adapt_rate(optimizer, flat)
        flat.mul_(0.5)
        model().backward()
        may_fail()
        flat.clamp_(-1, 1)
        optimizer.step()

    return work, []


def with_zeroed_gradients(at_the_end):
    def block(model, optimizer, may_fail):
        def work(number):
            if not at_the_end:
                optimizer.zero_grad(set_to_none=False)
            (model() + (model.module.idle.weight.sum() if number == 0 else 0)).backward()
            may_fail()
            optimizer.step()
            if at_the_end:
                optimizer.zero_grad(set_to_none=False)

        return work, []

    return block


def with_the_update_in_the_next_block(model, optimizer, may_fail):
    def work(number):
        if number % 2 == 0:
            optimizer.zero_grad()
            model().backward()
        may_fail()
        if number % 2 == 1:
            optimizer.step()

    return work, []


def with_gradients_that_are_kept_and_replaced(model, optimizer, may_fail):
    weight, history = model.module.used.weight, []

    def work(_):
        optimizer.zero_grad()
        may_fail()
        model().backward()
        history.append(weight.grad)
        weight.grad = sum(history) / len(history)
        optimizer.step()

    return work, []


def with_a_history_of_views(model, optimizer, may_fail):
    history = []

    def work(_):
        adapt_rate(optimizer, torch.stack(history) if history else None)
        plain_step(model, optimizer, may_fail)
        history.append(model.module.used.weight.grad.view(-1))

    return work, []


def with_a_history(model, optimizer, may_fail):
    history = []

    def work(number):
        optimizer.zero_grad()
        may_fail()
        model().backward()
        optimizer.step()
        history.append(model.module.used.weight.grad)
        if number == 10:
            adapt_rate(optimizer, torch.stack(history))

    return work, []


def with_a_compiled_look(model, optimizer, may_fail):
    weight = model.module.used.weight
    look = torch.compile(lambda: weight.grad * weight.detach(), backend="aot_eager")
    return with_a_look_at_the_last_gradient(9, lambda *_: adapt_rate(optimizer, look()))(
        model, optimizer, may_fail
    )


def with_a_conversion(model, optimizer, may_fail):
    kept = []

    def work(number):
        if number == 9:
            kept.append(model.module.used.weight.grad)
            model.module.used.double()
            may_fail()
            model.module.used.float()
        plain_step(model, optimizer, may_fail)

    return work, []


def with_nothing_special(model, optimizer, may_fail):
    return lambda _: plain_step(model, optimizer, may_fail), []


@pytest.mark.parametrize(
    ("block", "fails_in"),
    [
        (with_decayed_gradients, 1),
        (with_decayed_gradients, 9),
        (with_gradients_carried_over(since=9), 9),
        (with_gradients_carried_over(since=9, fails_early=True), 9),
        (with_a_look_at_the_last_gradient(since=0), 9),
        (with_a_look_at_the_last_gradient(since=9), 9),
        (with_a_look_at_the_last_gradient(since=9, look=adapt_rate_compiled), 9),
        (with_a_look_after_the_pass(drops_at_the_end=False), 1),
        (with_a_look_after_the_pass(drops_at_the_end=False), 9),
        (with_a_look_after_the_pass(drops_at_the_end=True), 9),
        (with_a_compiled_look, 9),
        (with_gradients_that_are_kept_and_replaced, 9),
        (with_a_history, 9),
        (with_a_history_of_views, 1),
        (with_a_history_of_views, 9),
        (with_a_conversion, 9),
        (with_a_kept_view, 1),
        (with_a_kept_view, 9),
        (with_a_flat_buffer, 0),
        (with_a_flat_buffer, 9),
        (with_zeroed_gradients(at_the_end=False), 2),
        (with_zeroed_gradients(at_the_end=True), 2),
        (with_the_update_in_the_next_block, 1),
        (with_the_update_in_the_next_block, 9),
    ],
)
@pytest.mark.parametrize("undo", [False, True])
def test_a_step_that_is_run_again_finds_the_last_gradients(block, fails_in, undo):
    require_repeatable(block, fails_in, undo=undo)


def test_so_does_code_after_the_block_that_does_not_ask_whether_it_is_done():
    def after(_, module, optimizer):
        adapt_rate(optimizer, module.used.weight.grad)

    require_repeatable(with_nothing_special, 9, after=after)


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model.module.used.weight.grad.norm(),
        lambda model: model.module.used.weight.grad.detach()[0].data_ptr(),
        lambda model: model().backward(),
    ],
)
def test_a_first_use_that_only_the_repeated_step_makes_is_an_error(use):
    def block(model, optimizer, may_fail):
        attempts = []

        def work(number):
            attempts.append(number)
            if attempts.count(number) == 2:
                use(model)
            plain_step(model, optimizer, may_fail)

        return work, []

    with pytest.raises(RuntimeError, match=r"the last gradient of 'used\..*' was not kept"):
        train(block, fails_in=9)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("at_the_end", [True, False])
@pytest.mark.parametrize("foreach", [True, False])
def test_gradients_that_are_only_logged_and_cleared_are_not_copied(
    set_to_none, at_the_end, foreach
):
    with repliq.Context(alone=True, survive=True, devices=DEVICES) as context:
        module = torch.nn.Linear(2, 2, device=PLACE)
        model, failures = repliq.torch.DataParallel(context, module), [OSError]
        optimizer = torch.optim.SGD(model.parameters(), foreach=foreach)
        scale = torch.compile(lambda factor: module.bias * factor, backend="eager", dynamic=False)
        for step in repliq.torch.steps(model, optimizer, 6):
            with contextlib.suppress(OSError), step:
                scale(step.number % 5 == 4)  # The compiler looks at the last gradient.
                if not at_the_end:
                    optimizer.zero_grad(set_to_none)
                model(torch.ones(2, device=PLACE)).sum().backward()
                if step.number == 3 and failures:
                    raise failures.pop()
                optimizer.step()
                if set_to_none or not at_the_end:
                    assert torch.nn.utils.get_total_norm([module.weight.grad], foreach=foreach) == 2
                if at_the_end:
                    optimizer.zero_grad(set_to_none)
            if step.is_done and not at_the_end:
                assert module.bias.grad.tolist() == [1, 1]
        assert not model._replica.reuses_gradients
        assert all(
            each.grad is None or type(each.grad) is torch.Tensor for each in module.parameters()
        )


@pytest.mark.parametrize("fatal_step", ["0", "10"])
def test_a_job_that_handles_its_gradients_by_hand_ends_as_a_plain_loop_does(
    start, tmp_path, fatal_step
):
    command = [sys.executable, gradient_trainer.__file__, tmp_path, fatal_step]
    variables = variables_of(3)
    ranks = [start(Process, *command, **variables, RANK=rank) for rank in "012"]
    ranks[2].line_with("dying")
    ranks[2] = start(Process, *command, **variables, RANK="2")
    for process in ranks:
        assert process.end(None) == 0, "".join(process.log)
        steps, values, addresses = torch.load(tmp_path / f"{process.pid}.pt")
        plain = gradient_trainer.Training("cpu" if DEVICES == "host" else "cuda")
        for number in range(steps):
            plain.step(plain.module, number)
        torch.testing.assert_close(values, plain.values(), rtol=1e-10, atol=0)
        assert len(addresses) == 1  # A CUDA graph of the optimizer's step would read them there.
