"""The same 20 steps with DataParallel and with DistributedDataParallel."""

import contextlib
import copy
import gc
import time
import weakref

import pytest
import repliq
import repliq.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

STEPS = 20


@pytest.fixture
def context():
    """Buckets are small, so that these small models have several."""
    with repliq.Context(chunk_bytes="4KiB", bucket_bytes="16KiB") as context:
        yield context


class Network(nn.Module):
    def __init__(self, reentrant=None, repeats=1):
        super().__init__()
        # Not in the order of their use.
        self.head = nn.Linear(24, 24)
        self.convolution = nn.Conv2d(3, 6, 3, bias=False)
        self.norm = nn.BatchNorm2d(6)
        self.extra = nn.Linear(24, 24)
        self.block = nn.Sequential(nn.Linear(24, 24), nn.Tanh())
        self.reentrant, self.repeats = reentrant, repeats

    def forward(self, images, extra=True):
        hidden = self.norm(self.convolution(images)).flatten(1)
        hidden = self.extra(hidden) if extra else hidden
        for _ in range(self.repeats):
            if self.reentrant is None:
                hidden = self.block(hidden)
            else:
                hidden = checkpoint(self.block, hidden, use_reentrant=self.reentrant)
        return self.head(hidden)


class Trial:
    """Trains copies of one module with each wrapper, from different weights on each rank."""

    def __init__(self, context, device):
        self.context, self.device = context, device
        torch.manual_seed(context.rank)

    def batch(self, step, dtype=torch.float64):
        generator = torch.manual_seed(1000 * step + self.context.rank)
        return torch.randn(8, 3, 4, 4, generator=generator).to(self.device, dtype)

    def loss(self, model, step, **options):
        return (model(self.batch(step), **options) - 1).square().mean()

    def plain_step(self, model, optimizer, step):
        optimizer.zero_grad(set_to_none=step % 3 != 0)
        self.loss(model, step).backward()
        optimizer.step()

    def compare(
        self,
        module,
        take_step=None,
        *,
        wrap=lambda wrapper, module: wrapper(module),
        dtype=torch.float64,
        tolerance=1e-9,
        **for_ddp,
    ):
        module = module.to(self.device, dtype)
        wrappers = [
            lambda part: repliq.torch.DataParallel(self.context, part),
            lambda part: DistributedDataParallel(part, **for_ddp),
        ]
        outcomes = []
        for wrapper in wrappers:
            trained = copy.deepcopy(module)
            model = wrap(wrapper, trained)
            start = copy.deepcopy(trained.state_dict())
            optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=0.01)
            for step in range(STEPS):
                (take_step or self.plain_step)(model, optimizer, step)
            if outcomes:  # DDP sends its buffers before the next forward pass.
                for buffer in trained.buffers():
                    dist.broadcast(buffer, 0)
            else:
                assert repliq.torch.lend(self.context, trained).verify().mismatches == ()
            outcomes.append((trained.state_dict(), optimizer.state_dict()["state"]))
        torch.testing.assert_close(*outcomes, rtol=tolerance, atol=tolerance)
        assert not all(torch.equal(start[name], value) for name, value in outcomes[0][0].items())


@pytest.fixture
def trial(context, device, gloo):
    return Trial(context, device)


def test_batch_normalization(trial):
    trial.compare(Network())


def test_gpt2_with_its_tied_weights(trial):
    def take_step(model, optimizer, step):
        generator = torch.manual_seed(1000 * step + trial.context.rank)
        tokens = torch.randint(99, (2, 9), generator=generator).to(trial.device)
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=99, n_positions=9, n_embd=16, n_layer=2, n_head=2)
    trial.compare(transformers.GPT2LMHeadModel(config), take_step, tolerance=1e-5)


def test_unused_and_frozen_parameters(trial):
    def take_step(model, optimizer, step):
        # One layer is used by no rank, by all, or by the last alone.
        extra = [False, True, trial.context.rank == trial.context.ranks - 1][step % 3]
        optimizer.zero_grad()
        trial.loss(model, step, extra=extra).backward()
        assert (model.module.extra.bias.grad is None) == (step % 3 == 0)
        optimizer.step()

    module = Network()
    module.convolution.requires_grad_(False)
    trial.compare(module, take_step, find_unused_parameters=True)


def test_accumulation_and_clipping(trial):
    def take_step(model, optimizer, step):
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        for part in range(3):
            with model.no_sync() if part < 2 else contextlib.nullcontext():
                trial.loss(model, 3 * step + part, extra=part == 0).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01
        optimizer.step()

    trial.compare(Network(), take_step, find_unused_parameters=True)


@pytest.mark.parametrize("since", [0, 3])
def test_a_kept_list_of_gradients(trial, since):
    kept = []

    def take_step(model, optimizer, step):
        if step < since:
            return trial.plain_step(model, optimizer, step)
        if step == since:
            kept[:] = map(torch.zeros_like, model.parameters())
            for parameter, gradient in zip(model.parameters(), kept, strict=True):
                parameter.grad = gradient
        torch._foreach_zero_(kept)
        trial.loss(model, step).backward()
        torch._foreach_mul_(kept, 0.5)
        return optimizer.step()

    trial.compare(Network(), take_step)


@pytest.mark.parametrize("passes", [1, 2])
def test_gradients_that_are_views_of_a_flat_buffer(trial, passes):
    flat = torch.empty(0)

    def take_step(model, optimizer, step):
        nonlocal flat
        if step % 8 == 0:
            sizes = [parameter.numel() for parameter in model.parameters()]
            flat = torch.empty(sum(sizes), dtype=torch.float64, device=trial.device)
            for parameter, part in zip(model.parameters(), flat.split(sizes), strict=True):
                parameter.grad = part.view_as(parameter)
        flat.zero_()
        for _ in range(passes - 1):
            with model.no_sync():
                trial.loss(model, STEPS + step).backward()
        trial.loss(model, step).backward()
        flat.div_(1 + flat.norm())
        optimizer.step()

    trial.compare(Network(), take_step)


@pytest.mark.parametrize("keep", [lambda g: g, lambda g: g[:]])
def test_a_dropped_gradient_that_is_kept_keeps_its_values(trial, keep):
    def take_step(model, optimizer, step):
        last = [keep(parameter.grad) for parameter in model.parameters() if step]
        optimizer.zero_grad()
        trial.loss(model, step).backward()
        for parameter, gradient in zip(model.parameters(), last, strict=False):
            parameter.grad.sub_(gradient, alpha=0.5)
        optimizer.step()

    trial.compare(Network(), take_step)


def test_a_history_of_gradients_in_numpy_arrays(trial):
    histories = {}

    def take_step(model, optimizer, step):
        optimizer.zero_grad()
        with model.no_sync() if step % 2 else contextlib.nullcontext():
            trial.loss(model, STEPS + step).backward()
        trial.loss(model, step, extra=trial.context.rank == 0).backward()
        optimizer.step()
        parameters = list(model.parameters())
        logged = parameters[step % len(parameters)]
        history = histories.setdefault(type(model), [])
        if trial.context.rank == 0:
            history.append(logged.grad.cpu().numpy())

    trial.compare(Network(), take_step, find_unused_parameters=True)
    torch.testing.assert_close(*histories.values(), rtol=1e-9, atol=1e-9)


def test_a_dropped_gradient_that_a_graph_has_saved_keeps_its_values(trial):
    layer, scale = nn.Linear(2, 2, device=trial.device), torch.ones(2, device=trial.device)
    model = repliq.torch.DataParallel(trial.context, layer)
    for _ in range(2):
        model.zero_grad()
        model(scale).sum().backward()
    product = ((factor := scale.clone().requires_grad_()) * layer.bias.grad).sum()
    model.zero_grad()
    (3 * model(scale)).sum().backward()
    product.backward()
    assert (factor.grad.tolist(), layer.bias.grad.tolist()) == ([1, 1], [3, 3])


def test_autocast_with_a_scaler_that_skips_one_ranks_overflow(trial):
    scalers = {}

    def take_step(model, optimizer, step):
        scaler = scalers.setdefault(model, torch.amp.GradScaler(trial.device.type, 1024.0))
        optimizer.zero_grad()
        with torch.autocast(trial.device.type, torch.float16):
            loss = (model(trial.batch(step, torch.float32)).float() - 1).square().mean()
        overflows = step == 5 and trial.context.rank == 0
        scaler.scale(loss * (1e9 if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()

    trial.compare(Network(), take_step, dtype=torch.float32, tolerance=5e-3)
    assert [scaler.get_scale() for scaler in scalers.values()] == [512, 512]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_that_share_a_block(trial, reentrant):
    trial.compare(Network(reentrant, repeats=3), static_graph=reentrant)


@pytest.mark.parametrize("inside", [False, True])
def test_compile(trial, inside):
    def wrap(wrapper, module):
        if inside:
            return wrapper(torch.compile(module, backend="aot_eager"))
        return torch.compile(wrapper(module), backend="aot_eager")

    trial.compare(Network(), wrap=wrap)


def test_channels_last(trial):
    def take_step(model, optimizer, step):
        trial.plain_step(model, optimizer, step)
        weight = model.module.convolution.weight
        assert weight.grad.stride() == weight.stride() == (27, 1, 9, 3)

    trial.compare(Network().to(memory_format=torch.channels_last), take_step)


def test_two_models_in_one_pass(trial):
    pair = nn.Sequential(Network(), nn.Sequential(nn.BatchNorm1d(24), nn.Linear(24, 2)))
    trial.compare(pair, wrap=lambda wrapper, module: nn.Sequential(*map(wrapper, module)))


def test_a_gradient_penalty(trial):
    def take_step(model, optimizer, step):
        images = trial.batch(step).requires_grad_()
        outputs = model(images)
        (slope,) = torch.autograd.grad(outputs.sin().sum(), images, create_graph=True)
        optimizer.zero_grad()
        (outputs.square().mean() + slope.square().mean() / 100).backward()
        optimizer.step()

    trial.compare(Network(), take_step, tolerance=1e-7)


def test_evaluation_on_one_rank(trial):
    def take_step(model, optimizer, step):
        trial.plain_step(model, optimizer, step)
        if trial.context.rank == 0:
            # DDP's own forward pass is collective.
            evaluated = model.module if isinstance(model, DistributedDataParallel) else model
            with torch.set_grad_enabled(step % 2 == 0):
                evaluated.eval()(trial.batch(step))
            evaluated.train()

    trial.compare(Network(), take_step)


def test_the_hook_for_ddp(trial):
    def wrap(wrapper, module):
        if hooked:
            return wrapper(module)
        hooked.append(DistributedDataParallel(module, bucket_cap_mb=0.002))
        hooked[0].register_comm_hook(trial.context, repliq.torch.average_hook)
        return hooked[0]

    hooked = []
    module = Network()
    module.norm = nn.GroupNorm(2, 6)  # Buffers are DDP's to send.
    trial.compare(module, wrap=wrap)
    moved = trial.context.counters()
    assert (
        trial.context.ranks == 1
        or moved["shared_memory"]["transfers"] + moved["nccl"]["transfers"] > STEPS
    )

    trial.context.close()
    with pytest.raises(RuntimeError, match=r"the context has been (closed|destroyed)"):
        trial.loss(hooked[0], 0).backward()


def test_the_hook_does_not_keep_its_context(device, gloo):
    with repliq.Context() as own:
        model = DistributedDataParallel(nn.Linear(2, 2, device=device))
        model.register_comm_hook(own, repliq.torch.average_hook)
        model(torch.ones(2, device=device)).sum().backward()
    context = weakref.ref(own)
    del own, model
    give_up = time.monotonic() + 30  # The hook's thread may still be on its way out.
    while context() is not None and time.monotonic() < give_up:
        gc.collect()
    assert context() is None
