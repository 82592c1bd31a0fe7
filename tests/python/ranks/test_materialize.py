import copy

import pytest
import repliq
import repliq.torch
import safetensors.torch
import torch
from mpi4py import MPI
from torch import nn


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("angles", torch.arange(4.0) / 7, persistent=False)

    def reset_parameters(self):
        self.angles.copy_(torch.arange(4.0) / 7)


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 4)
        self.rotary = Rotary()
        self.norm = nn.BatchNorm1d(4)
        self.memory = nn.LSTM(4, 4)

    def forward(self, tokens):
        return self.memory(self.norm(self.embed(tokens) * self.rotary.angles))[0]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = Body()
        self.head = nn.Linear(4, 50, bias=False)
        self.head.weight = self.body.embed.weight

    def forward(self, tokens):
        return self.head(self.body(tokens))


def on_meta(make):
    with torch.device("meta"):
        return make().eval()


def is_untouched(module):
    return all(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))


@pytest.fixture
def original():
    torch.manual_seed(1)
    model = Model()
    model(torch.arange(9))  # Gives the norm statistics.
    return model.eval()


@pytest.fixture
def saved(folder):
    def save(tensors):
        MPI.COMM_WORLD.barrier()
        if MPI.COMM_WORLD.rank == 0:
            own = {name: tensor.detach().clone() for name, tensor in tensors.items()}
            safetensors.torch.save_file(own, folder / "model.safetensors")
        return folder

    return save


def assert_same(module, original, device):
    tokens = torch.arange(5, device=device)
    assert torch.equal(module(tokens), copy.deepcopy(original).to(device)(tokens))


@pytest.mark.parametrize("stored_as", ["body.embed.weight", "head.weight", "both"])
def test_tied_weights_stay_tied_and_nothing_is_random(context, device, original, saved, stored_as):
    state = original.state_dict()
    for name in {"body.embed.weight", "head.weight"} - {stored_as}:
        if stored_as != "both":
            del state[name]
    del state["body.norm.num_batches_tracked"]
    model = on_meta(Model)
    model.body.norm.weight.requires_grad_(False)
    generator = torch.get_rng_state()
    report = repliq.torch.materialize(context, model, saved(state))
    assert torch.equal(torch.get_rng_state(), generator)
    assert set(report.computed) == {"body.rotary.angles", "body.norm.num_batches_tracked"}
    assert model.head.weight is model.body.embed.weight
    assert model.head.weight.requires_grad and not model.body.norm.weight.requires_grad
    assert_same(model, original, device)
    assert repliq.torch.lend(context, model).verify().mismatches == ()


def test_a_prefix_may_be_missing_or_extra(context, device, original, saved):
    model = on_meta(Model)
    repliq.torch.materialize(context, model, saved(original.body.state_dict()))
    assert_same(model, original, device)

    body = on_meta(Body)
    with pytest.warns(UserWarning, match="no place for 'head.weight'"):
        report = repliq.torch.materialize(context, body, saved(original.state_dict()))
    assert report.unused == ("head.weight",)
    assert_same(body, original.body, device)


def test_two_models_in_one_checkpoint_need_a_choice(context, device, original, saved):
    both = saved(nn.ModuleDict({"ema": original, "live": Model()}).state_dict())
    model = on_meta(Model)
    with pytest.raises(repliq.ArgumentError, match=r"'ema\.' and 'live\.' fit equally"):
        repliq.torch.materialize(context, model, both)
    with pytest.raises(repliq.ArgumentError, match=r"calls both array 'ema\..* array 'live\."):
        repliq.torch.materialize(context, model, both, rename=lambda name: name.split(".", 1)[1])
    repliq.torch.materialize(context, model, both, rename=lambda name: name.removeprefix("ema."))
    assert_same(model, original, device)


def test_the_modules_dtype_and_strides_are_kept(context, saved):
    torch.manual_seed(1)
    original = nn.Conv2d(3, 4, 2)
    layout = {"dtype": torch.bfloat16, "memory_format": torch.channels_last}
    module = on_meta(lambda: nn.Conv2d(3, 4, 2).to(**layout))
    report = repliq.torch.materialize(context, module, saved(original.state_dict()))
    assert report.converted == ("weight", "bias")
    assert module.weight.stride() == original.to(**layout).weight.stride()
    assert torch.equal(module.weight.cpu(), original.weight)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("body.norm.running_var", None, "cannot fill 'body.norm.running_var': neither stored"),
        (
            "body.norm.bias",
            torch.zeros(5),
            r"'body.norm.bias', which is float16\[4\], .* float32\[5\]",
        ),
        ("body.norm.bias", torch.zeros(4, dtype=torch.int8), r"which is int8\[4\]"),
        ("body.norm.bias", torch.zeros(4, dtype=torch.float8_e4m3fn), "'body.norm.bias', which"),
        ("body.norm.bias", torch.full([4], 1e9), "values that float16 cannot hold"),
        ("body.norm.running_var", torch.full([4], 1e6), "values that float16 cannot hold"),
        ("body.norm.num_batches_tracked", torch.tensor(0.5), "int64 cannot hold"),
        ("head.weight", torch.zeros(50, 4), "tied to another tensor, or overlaps one"),
    ],
)
def test_what_does_not_fit_is_named_on_every_rank(context, original, saved, name, value, words):
    state = {**original.state_dict(), name: value}
    model = on_meta(Model).half()
    with pytest.raises(repliq.AgreedError, match=words):
        repliq.torch.materialize(
            context, model, saved({n: t for n, t in state.items() if t is not None})
        )
    assert is_untouched(model)


@pytest.mark.parametrize(
    "reset",
    [
        lambda angles: None,
        lambda angles: angles[1:].zero_(),
        lambda angles: angles.copy_(torch.rand(4) < 2),
        lambda angles: angles.zero_().add_(torch.ones(4, device="meta")),
    ],
)
def test_a_buffer_that_is_not_determined_is_an_error(context, original, saved, reset):
    model = on_meta(Model)
    if context.rank == context.ranks - 1:
        model.body.rotary.reset_parameters = lambda: reset(model.body.rotary.angles)
    path = saved(original.state_dict())
    with pytest.raises(repliq.NotFoundError, match=r"'body\.rotary\.angles'") as error:
        repliq.torch.materialize(context, model, path)
    assert error.value.ranks == (context.ranks - 1,)
    assert is_untouched(model)
    repliq.torch.materialize(context, model, path, ignore=["body.rotary"])
    assert model.body.rotary.angles.is_meta and not model.head.weight.is_meta


def test_a_plain_attribute_on_the_meta_device_is_an_error(context, original, saved):
    model = on_meta(Model)
    path = saved(original.state_dict())
    for stray in [torch.ones(1, device="meta"), {"x": [torch.ones(1, device="meta")]}]:
        model.body.scale = stray
        with pytest.raises(repliq.NotFoundError, match=r"'body\.scale'"):
            repliq.torch.materialize(context, model, path)
    model.body.scale = [model.head.weight]
    repliq.torch.materialize(context, model, path)
    assert model.body.scale[0] is model.head.weight


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.qk = nn.Parameter(torch.empty(2, 2 << 20))
        self.q = nn.Parameter(self.qk.detach()[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_views_stay_views_and_must_agree(context, saved, dtype):
    whole = torch.ones(2, 2 << 20, dtype=dtype)
    module = on_meta(Fused)
    with pytest.raises(repliq.ArgumentError, match="overlap"):
        repliq.torch.materialize(context, module, saved({"qk": whole, "q": whole[0] * 2}))
    path = saved({"qk": whole, "q": whole[0]})
    repliq.torch.materialize(context, module, path)
    assert module.q.data_ptr() == module.qk.data_ptr() and module.qk.eq(1).all()

    module = on_meta(Fused)
    repliq.torch.materialize(context, module, path, ignore=["qk"], rename=str)
    assert module.qk.is_meta and module.q.eq(1).all()


@pytest.mark.parametrize("lazy", [False, True])
def test_a_store_has_the_unsaved_buffers_too(context, device, original, lazy):
    original.to(device).body.rotary.angles += 1
    store = repliq.Store(context, "weights", lazy=lazy)
    if context.rank == 0:
        repliq.torch.lend(context, original).commit(store)
    store.sync()
    if context.rank == context.ranks - 1:  # No other rank takes part.
        model = on_meta(Model)
        assert repliq.torch.materialize(context, model, store).computed == ()
        assert_same(model, original, device)
    store.sync()


def test_a_large_checkpoint_passes_in_parts_into_each_ranks_own_module(context, saved, monkeypatch):
    state = {f"{n}.weight": torch.full([1024, 1024], n + 0.5) for n in range(12)}
    mine = [n for n in range(12) if n % context.ranks == context.rank]
    stage = on_meta(lambda: nn.ModuleDict({str(n): nn.Linear(1024, 1024, False) for n in mine}))
    held = []
    snapshot = repliq.Store.snapshot
    monkeypatch.setattr(repliq.Store, "snapshot", lambda s: held.append(len(p := snapshot(s))) or p)
    repliq.torch.materialize(context, stage, saved(state), rename=str)
    assert held == [2] * 6
    assert all(torch.equal(t.cpu(), state[name]) for name, t in stage.state_dict().items())
