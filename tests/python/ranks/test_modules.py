"""Which of a module's tensors are lent, and under which names."""

import pytest
import repliq
import repliq.torch
import safetensors.torch
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
    offload_wrapper,
)


def with_cache(value, device, size=4):
    model = nn.Sequential(nn.Linear(2, 2, device=device))
    cache = torch.full((size,), float(value), device=device)
    model[0].register_buffer("rotary", cache, persistent=False)
    model[0].register_buffer("corner", model[0].weight.detach()[0], persistent=False)
    return model


@pytest.mark.parametrize("lazy", [False, True])
def test_buffers_outside_the_state_dict_travel_but_are_not_saved(context, folder, device, lazy):
    store = repliq.Store(context, "weights", lazy=lazy)
    model = with_cache(context.rank + 1, device)
    weights = repliq.torch.lend(context, model)
    weights.broadcast(store)
    assert model[0].rotary.tolist() == [1] * 4
    assert list(store) == sorted(model.state_dict()) and len(store) == 2

    model[0].rotary.fill_(5 + context.rank)
    if context.ranks > 2:
        assert {found.name for found in weights.verify().mismatches} == {"0.rotary"}
    if context.rank == 0:
        weights.commit(store)
    store.save_all(folder)
    weights.pull(store)
    assert model[0].rotary.tolist() == [5] * 4

    fresh = with_cache(9, device)
    fresh.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
    store.load(folder, replace=True)
    repliq.torch.lend(context, fresh).pull(store)
    assert fresh[0].rotary.tolist() == [9] * 4


def test_a_buffer_that_the_module_replaces_is_broadcast_but_not_pulled(context, store, device):
    model = with_cache(1, device)
    weights = repliq.torch.lend(context, model)
    weights.broadcast(store)
    model[0].rotary = torch.full((6,), 5.0 + context.rank, device=device)  # As a cache grows.
    weights.pull(store)
    assert model[0].rotary.tolist() == [5 + context.rank] * 6
    weights.broadcast(store)
    assert model[0].rotary.tolist() == [5] * 6 and weights.verify().mismatches == ()


def test_an_expanded_buffer_travels(context, store, device):
    model = nn.Module()
    row = torch.full((3,), context.rank, device=device)
    model.register_buffer("positions", row.expand(4, 3), persistent=False)
    repliq.torch.lend(context, model).broadcast(store)
    assert not model.positions.any()


def test_what_is_ignored_is_so_under_every_name_and_for_ddp_too(context, device):
    model = nn.Sequential(*(nn.Linear(2, 2, device=device) for _ in range(2)))
    model[1].weight = model[0].weight
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        model, ["0.bias"]
    )
    assert list(repliq.torch.lend(context, model, ignore=["1.weight"]).working_copy) == ["1.bias"]


def test_clearing_a_store_erases_its_unsaved_arrays_too(context, store, device):
    repliq.torch.lend(context, with_cache(0, device)).broadcast(store)
    assert "__unsaved__.0.rotary" in store
    if context.rank == 0:
        store.clear()
        assert "__unsaved__.0.rotary" not in store


def test_buffers_that_differ_by_design_can_be_ignored(context, store, device):
    model = with_cache(context.rank, device, size=context.rank + 1)
    if context.ranks > 1:
        with pytest.raises(repliq.MismatchError, match="rotary"):
            repliq.torch.lend(context, model).broadcast(store)
    repliq.torch.lend(context, model, ignore=["0.rotary"]).broadcast(store)
    assert model[0].rotary[0] == context.rank
    with pytest.raises(repliq.ArgumentError, match="cannot ignore '0.rot'"):
        repliq.torch.lend(context, model, ignore=["0.rot"])


class Copies(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[prefix + "weight"] = self.weight * 2


def sparse_buffer():
    module = nn.Module()
    module.register_buffer("edges", torch.eye(2).to_sparse(), persistent=False)
    return module


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make, name",
    [
        (lambda: torch.ao.nn.quantized.dynamic.Linear(2, 2), r"1\."),
        (lambda: torch.ao.nn.quantized.dynamic.LSTM(2, 2), r"1\._all_weight_values"),
        (lambda: nn.Linear(2, 2, device="meta"), r"1\.weight"),
        (lambda: nn.LazyLinear(2), r"1\.weight"),
        (lambda: Copies(2, 2), r"1\.weight"),
        (sparse_buffer, r"1\.edges"),
    ],
    ids="quantized packed meta lazy computed sparse".split(),
)
def test_a_weight_that_cannot_be_reached_is_refused_by_name(context, device, make, name):
    model = nn.Sequential(nn.Linear(2, 2, device=device), make())
    with pytest.raises(repliq.ArgumentError, match=f"cannot lend '{name}"):
        repliq.torch.lend(context, model)
    weights = repliq.torch.lend(context, model, ignore="1")
    assert list(weights.working_copy) == ["0.weight", "0.bias"]


def test_a_parameter_that_a_hook_detaches_or_drops_still_travels(context, store, device):
    def hook(module, state, prefix, metadata):
        state["weight"] = state["weight"].detach()
        del state["bias"]

    torch.manual_seed(context.rank)
    model = nn.Linear(2, 2, device=device)
    model.register_state_dict_post_hook(hook)
    repliq.torch.lend(context, model).broadcast(store)
    assert list(store) == ["weight"]
    torch.manual_seed(0)
    assert torch.equal(model.bias, nn.Linear(2, 2, device=device).bias)


def test_parameters_may_be_views_of_one_tensor(context, store, folder, device):
    model = nn.Module()
    model.qkv = nn.Parameter(torch.arange(24.0, device=device).view(6, 4) + context.rank)
    model.q = nn.Parameter(model.qkv.data[:2])
    model.transposed = nn.Parameter(model.qkv.data.t())
    weights = repliq.torch.lend(context, model)
    weights.broadcast(store)
    repliq.sum(weights.working_copy)
    assert model.qkv.flatten().tolist() == [value * context.ranks for value in range(24)]
    store.save_all(folder)
    model.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
    assert model.q.flatten().tolist() == list(range(8))


@pytest.mark.parametrize(
    "wrap", [checkpoint_wrapper, offload_wrapper, torch.compile, nn.DataParallel]
)
def test_wrappers_do_not_change_names(context, store, device, wrap):
    plain = with_cache(context.rank, device)
    layer = plain[0]
    model = wrap(nn.Sequential(wrap(layer))) if context.rank == 0 else plain
    weights = repliq.torch.lend(context, model)
    weights.broadcast(store)
    assert list(store) == ["0.bias", "0.weight"] and layer.rotary[0] == 0
    layer.bias.grad = torch.full_like(layer.bias, 2 * context.rank)
    weights.average_gradients()
    assert layer.bias.grad.tolist() == pytest.approx([context.ranks - 1] * 2)
