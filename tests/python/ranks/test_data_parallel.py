"""What DataParallel does that DistributedDataParallel does not, and what it refuses."""

import contextlib
import copy
import time
import types

import pytest
import repliq
import repliq.torch
import torch
from repliq.torch import DataParallel
from torch import nn
from torch.utils.checkpoint import checkpoint


@pytest.fixture
def several(context):
    if context.ranks == 1:
        pytest.skip("needs several ranks")


@pytest.fixture
def is_last(context):
    return context.rank == context.ranks - 1


@pytest.fixture
def line(context, device):
    """Its weight's gradient is its input."""
    return DataParallel(context, nn.Linear(1, 1, device=device))


def run(model, value):
    model(torch.tensor([float(value)], device=next(model.parameters()).device)).sum().backward()


def step(model, value):
    model.zero_grad()
    run(model, value)
    return pytest.approx(model.module.weight.grad.item())


def test_gradients_stay_in_one_place_whatever_is_done_to_them(context, line):
    addresses = set()
    for change in [
        lambda _: None,
        lambda weight: setattr(weight.grad, "data", weight.grad * 0),
    ] * 2:
        assert step(line, 2 * context.rank) == context.ranks - 1
        change(line.module.weight)
        line.zero_grad(set_to_none=False)
        run(line, 4 * context.rank)
        assert line.module.weight.grad.item() == pytest.approx(2 * (context.ranks - 1))
        addresses.add(line.module.weight.grad.data_ptr())
    assert len(addresses) == 1


def test_the_average_runs_during_the_pass_in_the_order_of_readiness(several, device):
    def moved():
        counters = context.counters()
        return sum(counters[way]["bytes_received"] for way in ["shared_memory", "nccl"])

    def wait_for_traffic(_):
        give_up = time.monotonic() + 30
        while moved() == before and time.monotonic() < give_up:
            time.sleep(0.001)
        seen.append(moved() > before)

    class Backwards(nn.ModuleList):
        def forward(self, hidden):
            for layer in reversed(self):
                hidden = layer(hidden)
            return hidden

    with repliq.Context(chunk_bytes="4KiB", bucket_bytes="16KiB") as context:
        model = DataParallel(context, Backwards(nn.Linear(64, 64, device=device) for _ in range(3)))
        model(torch.ones(64, device=device)).sum().backward()
        before, seen = moved(), []
        model.module[-1].bias.register_hook(wait_for_traffic)
        model(torch.ones(64, device=device)).sum().backward()
        assert seen == [True]


def test_a_gradient_that_comes_more_often_than_before_is_counted(context, device):
    class Repeats(nn.Linear):
        def forward(self, value, repeats):
            once = super().forward
            parts = [checkpoint(once, value, use_reentrant=True) for _ in range(repeats)]
            return sum(parts)

    model = DataParallel(context, Repeats(1, 1, device=device))
    for extra in [0, 0, context.rank, 1, 2 * context.rank]:
        model.zero_grad()
        model(torch.ones(1, device=device, requires_grad=True), 1 + extra).backward()
        extras = [int(text) for text in context.all_gather(str(extra).encode())]
        assert model.module.weight.grad.item() == pytest.approx(1 + sum(extras) / context.ranks)


def test_uneven_batches_give_the_gradient_of_their_union(context, device):
    rows = torch.randn(context.ranks * (context.ranks + 1) // 2, 3, generator=torch.manual_seed(0))
    model = DataParallel(context, nn.Linear(3, 2, device=device))
    whole = copy.deepcopy(model.module)
    whole(rows.to(device)).square().mean().backward()
    own = rows.split(list(range(1, context.ranks + 1)))[context.rank].to(device)
    for _ in range(2):
        model.zero_grad()
        with model.weighted(len(own)):
            model(own).square().mean().backward()
        torch.testing.assert_close(model.module.weight.grad, whole.weight.grad)


def test_ranks_that_run_out_of_data_sit_out(context, device):
    model = DataParallel(context, nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1)).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    start = model.module[1].bias.item()
    for _ in range(2 * context.rank):
        optimizer.zero_grad()
        model(torch.randn(4, 2, device=device)).mean().backward()
        optimizer.step()
    while model.sit_out():
        optimizer.step()
    steps = 2 * (context.ranks - 1)
    assert model.module[1].bias.item() == pytest.approx(start - steps, abs=1e-5)
    assert model.module[0].num_batches_tracked == steps
    assert model.verify().mismatches == ()


@pytest.mark.parametrize("kept", ["itself", "a view", "a buffer"])
def test_a_gradient_that_the_program_clears_by_hand_outlasts_a_sit_out_and_a_failed_pass(
    context, device, line, several, is_last, kept
):
    weight, handle = line.module.weight, torch.zeros(1, 1, device=device)
    weight.grad = handle[:] if kept == "a buffer" else handle
    run(line, 1)
    handle = handle.detach()[0] if kept == "a view" else handle

    def require_fresh_start():
        handle.zero_()
        run(line, 5)
        assert handle.item() == weight.grad.item() == pytest.approx(5)

    line.sit_out() if is_last else run(line, 1)
    require_fresh_start()
    assert not line.sit_out()
    require_fresh_start()
    with pytest.raises(repliq.AgreedError, match="eval mode"):
        run(line.train(not is_last), 1)
    assert weight.grad is None
    run(line.train(), 2)
    assert weight.grad.item() == pytest.approx(2)
    require_fresh_start()


def test_a_gradient_that_is_kept_through_a_sit_out_does_not_count_as_used(context, device):
    module = nn.Linear(1, 1, device=device)
    module.forward = lambda value: module.weight * value + (module.bias if value == 1 else 0)
    model = DataParallel(context, module)
    run(model, 1)
    kept = [module.weight.grad, module.bias.grad]
    assert not model.sit_out()
    assert step(model, 2) == 2 and module.bias.grad is None and module.weight.grad is kept[0]
    assert not model.sit_out()
    model.double()
    assert step(model, 1) == 1 and module.bias.grad.dtype == torch.float64


@pytest.mark.parametrize("keep", [lambda g: g, lambda g: g[0]])
def test_a_history_of_gradients_outlasts_the_end_of_an_epoch(line, keep):
    history = []
    for value in range(1, 7):
        step(line, value)
        history.append(keep(line.module.weight.grad))
        if value % 3 == 0:
            assert not line.sit_out()
    assert [each.item() for each in history] == pytest.approx([1, 2, 3, 4, 5, 6])


def test_a_dropped_gradient_keeps_its_values_on_a_rank_that_sits_out(line, several, is_last):
    step(line, 1)
    last = line.module.weight.grad
    line.zero_grad()
    line.sit_out() if is_last else run(line, 5)
    assert (last.item(), line.module.weight.grad.item()) == pytest.approx((1, 5))


def test_accumulated_gradients_can_be_averaged_without_a_pass(context, line):
    with line.no_sync():
        for _ in range(context.rank):
            run(line, 2)
        run(line, 0)
    line.average_gradients()
    assert line.module.weight.grad.item() == pytest.approx(context.ranks - 1)


def test_parameters_may_be_thawed_frozen_and_converted(context, device):
    module = nn.Linear(1, 1, device=device)
    module.weight.requires_grad_(False)
    model = DataParallel(context, module)
    for trained in [False, True, True, False, True]:
        module.weight.requires_grad_(trained)
        model.zero_grad()
        run(model, 2 * context.rank)
        assert module.weight.grad == context.ranks - 1 if trained else module.weight.grad is None
    model.double().zero_grad(set_to_none=False)
    model(torch.tensor([4.0 * context.rank], device=device).double()).backward()
    assert module.weight.grad.item() == pytest.approx(2 * (context.ranks - 1))


def test_complex_and_empty_parameters(context, device):
    module = nn.Linear(1, 1, dtype=torch.complex128, device=device)
    module.none = nn.Parameter(torch.empty(0, 3, device=device))
    model = DataParallel(context, module)
    for _ in range(2):
        model.zero_grad()
        value = torch.tensor([2j * context.rank], dtype=torch.complex128, device=device)
        (model(value).real + module.none.sum()).backward()
        assert module.weight.grad.item() == pytest.approx(-1j * (context.ranks - 1))


def test_buffers_follow_rank_0_unless_their_shapes_part(several, context, device, is_last):
    module = nn.Linear(1, 1, device=device)
    module.register_buffer("mask", torch.tensor([context.rank == 0], device=device))
    module.register_buffer("cache", torch.zeros(2, device=device), persistent=False)
    model = DataParallel(context, module)
    assert module.mask
    module.mask = torch.tensor([context.rank != 0], device=device)
    module.cache = torch.full((3,), float(context.rank), device=device)
    step(model, 1)
    assert not module.mask and module.cache.tolist() == [0] * 3
    module.cache = torch.full((4 if is_last else 3,), float(context.rank), device=device)
    for _ in range(2):
        step(model, 1)
    assert module.cache[0] == context.rank and model.verify().mismatches == ()


def test_different_models_are_named(several, context, device, is_last):
    with pytest.raises(
        repliq.MismatchError, match=rf'rank {context.ranks - 1}: .* "weight" as F32\[1, 3\]'
    ):
        DataParallel(context, nn.Linear(3 if is_last else 2, 1, device=device))

    model = DataParallel(context, nn.Linear(1, 1, device=device))
    model.module.bias.requires_grad_(not is_last)
    with pytest.raises(repliq.MismatchError, match='"bias"'):
        run(model, 1)

    square = nn.Linear(2, 2, device=device)
    square.weight.data = square.weight.data.T if is_last else square.weight.data
    with pytest.raises(repliq.MismatchError, match="weight with its axes in the order"):
        DataParallel(context, square)(torch.ones(2, device=device)).sum().backward()


def test_two_models_of_one_shape_are_never_mixed(several, context, device, is_last):
    models = [DataParallel(context, nn.Linear(1, 1, device=device)) for _ in range(2)]
    for model in models:
        step(model, 1)
    with pytest.raises(repliq.MismatchError, match="of model 2"):
        step(models[is_last], 1)


@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_a_skipped_backward_pass_is_named(several, context, device, line, is_last, earlier_steps):
    for _ in range(earlier_steps):
        step(line, 1)
    if is_last:
        line(torch.ones(1, device=device))
    with pytest.raises(
        repliq.MismatchError, match=f"rank {context.ranks - 1} has skipped"
    ) as caught:
        step(line, 1)
    assert caught.value.ranks == (context.ranks - 1,) and line.module.weight.grad is None
    assert step(line, 2 * context.rank) == context.ranks - 1

    with pytest.raises(repliq.MismatchError, match=f"rank {context.ranks - 1} in verify"):
        line.verify() if is_last else step(line, 1)


@pytest.mark.parametrize("way", ["raises", "opaque", "no_sync"])
def test_so_is_one_whose_forward_pass_gave_no_output_to_watch(
    several, context, device, is_last, way
):
    class Odd(nn.Linear):
        def forward(self, value):
            output = super().forward(value)
            return types.SimpleNamespace(loss=output) if way == "opaque" else {"loss": output}

    def train():
        with model.no_sync() if way == "no_sync" else contextlib.nullcontext():
            output = model(torch.ones(1, device=device))
        return output.loss if way == "opaque" else output["loss"]

    model = DataParallel(context, Odd(1, 1, device=device))
    train().backward()
    if is_last:
        with contextlib.suppress(RuntimeError):
            model(torch.ones(2, device=device)) if way == "raises" else train()
    with pytest.raises(repliq.MismatchError, match=f"rank {context.ranks - 1} has skipped"):
        train().backward()


def test_one_ranks_own_pass_is_not_taken_for_a_step(several, context, line, is_last):
    with pytest.raises(repliq.MismatchError, match="has not come through the wrapper"):
        run(line.module if is_last else line, 1)
    with pytest.raises(repliq.MismatchError, match="is in eval mode"):
        run(line.train(not is_last), 1)
    if is_last:
        with line.no_sync():
            run(line, 1)
    assert step(line.train(), 2 * context.rank) == context.ranks - 1


@pytest.mark.parametrize("in_place", [False, True])
def test_the_programs_own_hooks_see_a_gradient_before_its_average(context, line, in_place):
    def clamp(parameter):
        time.sleep(0.02)
        parameter.grad = parameter.grad.clamp_(max=1) if in_place else parameter.grad.clamp(max=1)

    for number in range(4):
        if number == 2:
            line.module.weight.register_post_accumulate_grad_hook(clamp)
        mean = (1 if number >= 2 else 9) * (context.ranks - 1) / context.ranks
        assert step(line, 9 if context.rank else 0) == mean


def test_buffers_that_a_kept_graph_has_saved_wait_for_the_next_forward_pass(context, device):
    class Scaled(nn.Linear):
        def forward(self, value):
            return super().forward(value) * self.scale

    module = Scaled(1, 1, device=device)
    module.register_buffer("scale", torch.ones(1, device=device))
    model = DataParallel(context, module)
    module.scale.fill_(1 + 2 * context.rank)
    output = model(torch.ones(1, device=device))
    for _ in range(2):
        model.zero_grad()
        output.backward(retain_graph=True)
        assert module.weight.grad.item() == pytest.approx(context.ranks)
    assert step(model, 1) == 1


def test_what_would_be_averaged_wrongly_is_refused(context, device, line):
    with line.no_sync(), line.weighted(3):
        run(line, 1)
    with pytest.raises(repliq.ArgumentError, match="cannot sit out with gradients from no_sync"):
        line.sit_out()
    with pytest.raises(repliq.AgreedError, match="different weights"), line.weighted(5):
        run(line, 1)

    optimizer = torch.optim.SGD([line.module.bias])
    hook = line.module.bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    for _ in range(2):
        with pytest.raises(repliq.AgreedError, match="a hook has updated 'bias'"):
            run(line, 1)
    hook.remove()

    sharing = DataParallel(context, nn.Sequential(line.module, nn.Linear(1, 1, device=device)))
    with pytest.raises(repliq.ArgumentError, match="has been wrapped again"):
        run(line, 1)
    run(sharing, 1)


def test_a_pass_that_raises_on_one_rank_fails_on_all(context, device, line, is_last):
    def fail(_):
        if is_last:
            raise MemoryError

    step(line, 1)
    hook = line.module.weight.register_hook(fail)
    with pytest.raises(MemoryError if is_last else repliq.AgreedError):
        step(line, 1)
    hook.remove()
    assert context.all_gather(b"") and line.module.bias.grad is None
    assert step(line, 2 * context.rank) == context.ranks - 1


@pytest.mark.filterwarnings("ignore:Using backward")
def test_what_cannot_work_is_refused_by_name(context, device, line, is_last):
    table = DataParallel(context, nn.Embedding(3, 2, sparse=is_last, device=device))
    for _ in range(2):
        with pytest.raises(repliq.AgreedError, match="gradient of 'weight' is sparse"):
            table(torch.tensor([1], device=device)).sum().backward()

    with pytest.raises(repliq.AgreedError, match="create_graph"):
        line(torch.ones(1, device=device)).square().backward(create_graph=True)
    with pytest.raises(repliq.ArgumentError, match="the weight is -1"):
        line.weighted(-1)
    line.module.bias = nn.Parameter(line.module.bias.detach())
    with pytest.raises(repliq.ArgumentError, match="'bias' has been added or replaced"):
        run(line, 1)
    assert step(DataParallel(context, line.module), 2 * context.rank) == context.ranks - 1


def test_a_copy_can_be_evaluated_and_an_unwrapped_module_is_free(context, device):
    model = DataParallel(context, nn.Linear(1, 1, device=device))
    step(model, 1)
    twin = copy.deepcopy(model)
    assert twin(torch.ones(1, device=device)) == model.eval()(torch.ones(1, device=device))
    with pytest.raises(repliq.ArgumentError, match="cannot be trained"):
        run(twin, 1)
    assert list(repliq.torch.lend(context, model).working_copy) == ["weight", "bias"]

    model = model.module
    model.zero_grad()
    run(model, context.rank)
    assert model.weight.grad == context.rank


@pytest.mark.parametrize("others_have_state", [False, True])
def test_an_optimizer_gets_the_roots_state(context, device, is_last, others_have_state):
    def trained(steps, rate):
        torch.manual_seed(steps)
        module = nn.Linear(5, 3, device=device, dtype=torch.bfloat16)
        groups = [{"params": [module.weight], "lr": rate}, {"params": [module.bias]}]
        optimizer = torch.optim.AdamW(groups, betas=(rate, 0.9))
        for _ in range(steps):
            module(torch.randn(5).to(device, torch.bfloat16)).sum().backward()
            optimizer.step()
            optimizer.state[module.weight]["master"] = module.weight.detach().float() / 3
        return optimizer

    optimizer = trained(3, 0.5) if is_last else trained(int(others_have_state), 0.25)
    repliq.torch.broadcast_optimizer(context, optimizer, root=context.ranks - 1)
    found, expected = optimizer.state_dict(), trained(3, 0.5).state_dict()
    assert found["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(found["state"], expected["state"], rtol=0, atol=0)


def test_optimizers_that_differ_are_named(several, context, device, is_last):
    optimizer = torch.optim.SGD(nn.Linear(3 if is_last else 2, 1, device=device).parameters())
    with pytest.raises(
        repliq.MismatchError, match=r"\[1, 3\] as parameter 0 of group 0, and rank 0"
    ):
        repliq.torch.broadcast_optimizer(context, optimizer)
    with pytest.raises(repliq.AgreedError, match="the root cannot be rank 99"):
        repliq.torch.broadcast_optimizer(context, optimizer, root=99)
