import copy
import weakref

import pytest
import repliq
import repliq.torch
import safetensors.torch
import torch
from torch import nn


class Tiny(nn.Module):
    """With tied weights, buffers, a strided weight, and a head that is used only on request."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(500, 36)
        self.convolution = nn.Conv2d(4, 4, 3, padding=1).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(36)
        self.extra = nn.Linear(36, 36)
        self.head = nn.Linear(36, 500, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, extra=True):
        hidden = self.convolution(self.embedding(tokens).view(-1, 4, 3, 3)).flatten(1)
        return self.head(self.norm(self.extra(hidden) if extra else hidden))


def loss_of(model, seed, device, **options):
    tokens = torch.randint(500, (16,), generator=torch.manual_seed(seed)).to(device)
    return nn.functional.cross_entropy(model(tokens, **options).float(), tokens.flip(0))


def addresses(model):
    return [tensor.data_ptr() for tensor in model.state_dict().values()]


@pytest.mark.parametrize("lazy", [False, True])
def test_after_a_pull_logits_are_those_of_the_saved_checkpoint(context, folder, device, lazy):
    store = repliq.Store(context, "weights", lazy=lazy)
    model = Tiny(context.rank).to(device, torch.bfloat16)
    before = addresses(model)
    weights = repliq.torch.lend(context, model)
    weights.broadcast(store)
    assert weights.verify().mismatches == ()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    tokens = torch.arange(500, device=device)
    earlier = None
    for version in range(2, 5):
        if context.rank == 0:
            loss_of(model.train(), version, device).backward()
            optimizer.step()
            assert weights.commit(store) == version
            store.save(folder / f"{version}.safetensors")
        store.sync()
        assert weights.pull(store) == version
        store.sync()
        loaded = Tiny(99).to(device, torch.bfloat16)
        loaded.load_state_dict(safetensors.torch.load_file(folder / f"{version}.safetensors"))
        logits = model.eval()(tokens).view(torch.int16)
        assert torch.equal(logits, loaded.eval()(tokens).view(torch.int16))
        assert earlier is None or not torch.equal(logits, earlier)
        earlier = logits
    assert addresses(model) == before and model.head.weight is model.embedding.weight


def test_ten_steps_agree_with_distributed_data_parallel(context, store, device, gloo):
    ours = Tiny(context.rank).to(device)
    theirs = nn.parallel.DistributedDataParallel(copy.deepcopy(ours), find_unused_parameters=True)
    weights = repliq.torch.lend(context, ours)
    weights.broadcast(store)
    start = copy.deepcopy(ours)
    for model in [ours, theirs]:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)
        for step in range(10):
            # One layer is used by all ranks, by the first alone, or by none.
            extra = [True, context.rank == 0, False][step % 3]
            optimizer.zero_grad()
            loss_of(model, 100 * step + context.rank, device, extra=extra).backward()
            if model is ours:
                weights.average_gradients()
                assert (ours.extra.weight.grad is None) == (step % 3 == 2)
            optimizer.step()
    for mine, other, first in zip(*(m.parameters() for m in [ours, theirs, start]), strict=True):
        torch.testing.assert_close(mine, other)
        assert not torch.equal(mine, first)


def test_gradients_are_lent_anew_only_when_they_move_and_are_not_kept(context, device):
    model = nn.Linear(3, 1, device=device)
    weights = repliq.torch.lend(context, model)
    copies = []
    for moves in [True, False, True]:
        old = model.weight.grad  # So that a new one gets another address.
        model.zero_grad(set_to_none=moves)
        model(torch.full((3,), 2.0 * context.rank, device=device)).backward()
        weights.average_gradients()
        copies.append(weights._gradients._copy)
        assert model.weight.grad.tolist() == [[pytest.approx(context.ranks - 1)] * 3]
    assert copies[0] is copies[1] is not copies[2] and old is not None
    memory = weakref.ref(model.weight.grad.untyped_storage())
    model.zero_grad()
    assert memory() is None


def test_gradients_are_weighted_and_may_be_complex(context, device):
    model = nn.Linear(1, 1, dtype=torch.complex64, device=device)
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, context.rank + 1j)
    repliq.torch.lend(context, model).average_gradients(weight=context.rank == context.ranks - 1)
    assert model.bias.grad.item() == context.ranks - 1 + 1j


def test_a_sparse_gradient_on_one_rank_is_every_ranks_error(context, device):
    model = nn.Embedding(3, 2, sparse=context.rank == 0, device=device)
    model(torch.tensor([1], device=device)).sum().backward()
    with pytest.raises(repliq.AgreedError, match="'weight'"):
        repliq.torch.lend(context, model).average_gradients()


def test_a_module_that_differs_or_has_moved_is_named(context, store, device):
    model = nn.Linear(2, 3 if context.rank == 0 else 4, device=device)
    weights = repliq.torch.lend(context, model)
    if context.ranks > 1:
        with pytest.raises(repliq.MismatchError, match=r'"weight" is F32\[4, 2\]'):
            weights.broadcast(store)
    if context.rank == 0:
        model.double()
        with pytest.raises(ValueError, match="'weight'.*lend the module again"):
            weights.commit(store)
    for call in [lambda: weights.broadcast(store), weights.verify]:
        with pytest.raises(repliq.AgreedError, match="lend the module again"):
            call()
    assert store.version == 0


def test_a_backward_pass_through_weights_that_a_pull_replaced_is_an_error(context, store, device):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)).to(device)
    weights = repliq.torch.lend(context, model)
    weights.broadcast(store)
    output = model(torch.ones(2, device=device))
    weights.pull(store, everything=False)
    output.backward(retain_graph=True)  # That one had nothing to write.
    weights.pull(store)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward()


@pytest.mark.parametrize("everything", [True, False])
def test_a_pull_undoes_local_writes_on_every_rank(context, store, device, everything):
    model = nn.Linear(2, 2, device=device)
    weights = repliq.torch.lend(context, model)
    weights.broadcast(store)
    sent = model.bias.tolist()
    for write_comes_first in [True, False]:
        staged = None if write_comes_first else weights.stage(store, everything=everything)
        nn.init.constant_(model.bias, 9)
        staged = staged or weights.stage(store, everything=everything)
        assert staged.apply() == 1 and model.bias.tolist() == sent


def test_a_pull_undoes_writes_that_pytorch_does_not_count(context, store, device):
    model = nn.Linear(4, 4, device=device)
    weights = repliq.torch.lend(context, model)
    weights.broadcast(store)
    sent = copy.deepcopy(model.state_dict())
    model.weight.grad = torch.ones_like(model.weight)
    torch.optim.AdamW([model.weight], lr=0.1, fused=True).step()
    model.bias.data += 1
    weights.pull(store)
    torch.testing.assert_close(model.state_dict(), sent, rtol=0, atol=0)


def test_a_pull_of_an_older_version_undoes_a_broadcast_on_its_root_too(context, store, device):
    model = nn.Linear(2, 2, device=device)
    weights = repliq.torch.lend(context, model)
    weights.broadcast(store)
    weights.pull(store)
    older, bias = store.snapshot(), model.bias.tolist()
    nn.init.constant_(model.bias, 9)
    weights.broadcast(store)
    assert weights.pull(older, everything=False) == 1 and model.bias.tolist() == bias


def test_a_gradient_that_only_a_rank_without_weight_has_is_none_everywhere(context, device):
    if context.ranks == 1:
        pytest.skip("needs two ranks")
    model = nn.Linear(1, 1, device=device)
    model.weight.grad = torch.ones_like(model.weight)
    if context.rank == 0:
        model.bias.grad = torch.ones_like(model.bias)
    weights = repliq.torch.lend(context, model)
    with pytest.raises(repliq.AgreedError):
        weights.average_gradients(weight=None if context.rank == 0 else 1)
    weights.average_gradients(weight=context.rank)
    assert model.bias.grad is None and model.weight.grad.item() == pytest.approx(1)


def test_wrappers_and_extra_state_do_not_show_in_the_names(context, store, device):
    class Stateful(nn.Linear):
        def get_extra_state(self):
            return torch.ones(1)

    model = Stateful(1, 1, device=device)
    repliq.torch.lend(context, torch.compile(model) if context.rank == 0 else model).broadcast(
        store
    )
    assert list(store) == ["bias", "weight"]
    if context.ranks > 1:
        # The store's older bias is not what the root has sent.
        smaller = nn.Linear(1, 1, bias=context.rank != 0, device=device)
        with pytest.raises(repliq.MismatchError, match='"bias"'):
            repliq.torch.lend(context, smaller).broadcast(store)
