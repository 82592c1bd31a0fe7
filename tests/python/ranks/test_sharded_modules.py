"""Modules of DTensors, against what PyTorch itself gathers and casts."""

import dataclasses
import itertools
import time

import pytest
import repliq
import repliq.torch
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import ShardOrderEntry
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture
def lazy(context, gloo):
    if context.device().kind != "host":
        pytest.skip("the meshes here are of CPUs")
    return repliq.Store(context, "lazy", lazy=True)


class Network(nn.Module):
    """Its shards are uneven, and some of `scale`'s are empty."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(301, 120)
        self.up, self.down = nn.Linear(120, 240), nn.Linear(240, 120)
        self.scale = nn.Parameter(torch.rand(1))
        self.head = nn.Linear(120, 301, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("steps", torch.tensor(seed))
        self.register_buffer("cache", torch.rand(5), persistent=False)

    def forward(self, tokens):
        return self.head(self.down(self.up(self.embedding(tokens)).relu()) * self.scale)


def sharded(model, layout, ranks):
    if layout in ("hybrid", "both") and ranks % 2:
        pytest.skip("needs an even number of ranks")
    shape = (ranks // 2, 2) if layout in ("hybrid", "both") else (ranks,)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[-len(shape) :])
    if layout in ("tensor", "both"):
        parallelize_module(
            model, mesh["inner"], {"up": ColwiseParallel(), "down": RowwiseParallel()}
        )
    if layout != "tensor":
        fully_shard(model, mesh=mesh["outer"] if layout == "both" else mesh)
    return model


def gathered(model):
    return {
        name: (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).clone()
        for name, tensor in model.state_dict().items()
    }


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def stored(store):
    return {name: torch.from_dlpack(array) for name, array in store.items()}


LAYOUTS = ["fsdp", "hybrid", "tensor", "both"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_commit_has_what_a_gather_and_a_cast_give(context, lazy, layout):
    model = sharded(Network(1), layout, context.ranks)
    weights = repliq.torch.lend(context, model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.arange(9)).square().mean().backward()
        optimizer.step()
        weights.commit(lazy, dtype=torch.bfloat16, keep_dtype=["down"])
        expected = {
            name: t if name.startswith(("down.", "steps")) else t.bfloat16()
            for name, t in gathered(model).items()
        }
        assert_same(stored(lazy), expected)
    assert not lazy.verify().mismatches


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checkpoint_loads_into_any_layout(context, lazy, folder, layout):
    original = Network(1)
    if context.rank == 0:
        repliq.torch.lend(context, original).commit(lazy, dtype=torch.bfloat16)
        lazy.save(folder)
        lazy.clear()
    lazy.load(folder)
    model = sharded(Network(2), layout, context.ranks)
    weights = repliq.torch.lend(context, model)
    with torch.no_grad():
        model(torch.arange(9))  # FSDP keeps the parameters that it has gathered for this.
        with pytest.raises(repliq.ArgumentError, match="BF16"):
            weights.pull(lazy)
        assert weights.pull(lazy, cast=True) == lazy.version
        original.bfloat16().float()
        assert_same(gathered(model), original.state_dict())
        torch.testing.assert_close(
            model(torch.arange(9)), original(torch.arange(9)), atol=1e-3, rtol=1e-3
        )


def test_every_placement_gives_the_boxes_that_pytorch_means(context, lazy):
    mesh = init_device_mesh(
        "cpu", (context.ranks // 2, 2) if context.ranks % 2 == 0 else (context.ranks, 1)
    )
    whole = torch.arange(24.0 * 13).reshape(24, 13)
    choices = [
        Replicate(),
        Shard(0),
        Shard(1),
        _StridedShard(0, split_factor=3),
        _StridedShard(1, split_factor=2),
    ]
    model = nn.Module()
    for index, placements in enumerate(itertools.product(choices, choices[:3])):
        model.register_buffer(
            str(index), distribute_tensor(whole, mesh, placements, src_data_rank=None)
        )
    # This one is split along the mesh's second axis first.
    outer, inner = mesh.get_coordinate()
    spec = dataclasses.replace(
        distribute_tensor(whole, mesh, [Shard(0), Shard(0)], src_data_rank=None)._spec,
        shard_order=(ShardOrderEntry(0, (1, 0)),),
    )
    rows = whole.chunk(mesh.size(1))[inner].chunk(mesh.size(0))[outer]
    model.register_buffer("reordered", DTensor(rows, spec, requires_grad=False))
    repliq.torch.lend(context, model).commit(lazy)
    assert_same(stored(lazy), dict.fromkeys(model.state_dict(), whole))


def test_the_shards_of_followers_take_one_version(context, lazy):
    model = sharded(Network(1), "fsdp", context.ranks)
    expected = gathered(model)
    repliq.torch.lend(context, model).commit(lazy)
    address = lazy.serve("127.0.0.1:0", token="t") if context.rank == 0 else None
    torch.distributed.broadcast_object_list(addresses := [address])
    reader = sharded(Network(2), "tensor", context.ranks)
    with repliq.follow(addresses[0], token="t") as follower:
        weights = repliq.torch.lend(follower.context, reader)
        if context.rank == 0:
            for step in range(20):
                lazy["steps"] = torch.tensor(step)
        versions = [None] * context.ranks
        torch.distributed.all_gather_object(versions, weights.pull(follower))
        assert len(set(versions)) == 1
        assert_same({**gathered(reader), "steps": 0}, {**expected, "steps": 0})
        torch.distributed.barrier()


@pytest.mark.parametrize("is_staged", [False, True])
def test_no_shard_is_written_unless_every_rank_has_its_own(context, lazy, is_staged):
    mesh = init_device_mesh("cpu", (context.ranks,))
    trainer, reader = (fully_shard(nn.Linear(512, 1200, bias=False), mesh=mesh) for _ in range(2))
    before = gathered(reader)
    repliq.torch.lend(context, trainer).commit(lazy)
    address = lazy.serve("127.0.0.1:0", token="t") if context.rank == 0 else None
    torch.distributed.broadcast_object_list(addresses := [address])
    with repliq.follow(addresses[0], token="t", timeout=1, start_timeout=60) as follower:
        weights = repliq.torch.lend(follower.context, reader)
        if context.rank < context.ranks - 1:
            follower.snapshot().prefetch().wait()
        torch.distributed.barrier()
        lazy.stop_serving()
        while follower.connected:
            time.sleep(0.01)
        with pytest.raises(repliq.TransportError):
            weights.stage(follower).apply() if is_staged else weights.pull(follower)
    assert_same(gathered(reader), before)


def test_one_ranks_bad_module_fails_the_pull_on_all(context, lazy):
    model = sharded(Network(1), "fsdp", context.ranks)
    weights = repliq.torch.lend(context, model)
    weights.commit(lazy)
    if context.rank == context.ranks - 1:
        model.steps = model.steps + 1
    for call in (weights.pull, weights.stage):
        with pytest.raises(repliq.ArgumentError, match="'steps' has been added, replaced"):
            call(lazy)


def test_a_pull_undoes_a_step_that_pytorch_has_not_counted(context, lazy):
    model = sharded(Network(1), "fsdp", context.ranks)
    weights, before = repliq.torch.lend(context, model), gathered(model)
    weights.commit(lazy)
    model(torch.arange(9)).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.01, foreach=True).step()
    weights.pull(lazy, everything=False)
    assert_same(gathered(model), before)


def test_the_stages_of_a_pipeline_make_one_version(context, lazy):
    stage = nn.ModuleDict({f"stage{context.rank}": nn.Linear(2, 2, bias=False)})
    weights = repliq.torch.lend(context, stage, sharded=True)
    weights.commit(lazy, dtype=torch.bfloat16, keep_dtype=["stage0"])
    assert {name: info.dtype for name, info in lazy.snapshot().describe().items()} == {
        f"stage{rank}.weight": "bfloat16" if rank else "float32" for rank in range(context.ranks)
    }
    with pytest.raises(repliq.NotFoundError, match='"stage"'):
        weights.commit(lazy, keep_dtype=["stage"])
    with pytest.raises(repliq.Error, match="a sharded working copy"):
        lazy.broadcast(weights.working_copy)


def test_a_tie_keeps_its_dtype_although_a_shard_is_empty(context, lazy):
    model = nn.Module()
    model.first = model.second = nn.Parameter(torch.rand(1, 3))
    fully_shard(model, mesh=init_device_mesh("cpu", (context.ranks,)))
    repliq.torch.lend(context, model).commit(lazy, dtype=torch.bfloat16, keep_dtype=["second"])
    assert_same(stored(lazy), gathered(model))


def test_what_cannot_be_done_to_a_sharded_module_is_refused_by_name(context, lazy):
    model = sharded(Network(1), "fsdp", context.ranks)
    weights = repliq.torch.lend(context, model)
    for call in [weights.average_gradients, weights.verify, lambda: weights.broadcast(lazy)]:
        with pytest.raises(repliq.Error, match="a sharded module"):
            call()
    with pytest.raises(repliq.Error, match="DTensor"):
        repliq.torch.DataParallel(context, model)
    if context.ranks > 1:
        model.steps += context.rank
        with pytest.raises(repliq.MismatchError, match='array "steps" on rank 0 and on rank 1'):
            weights.commit(lazy)
    mesh = model.scale.device_mesh
    model.register_buffer("sums", DTensor.from_local(torch.ones(2), mesh, [Partial()]))
    with pytest.raises(repliq.ArgumentError, match="'sums': its placement Partial"):
        repliq.torch.lend(context, model)


@pytest.mark.parametrize(("given", "target"), list(itertools.permutations(FLOATS, 2)))
def test_a_cast_has_pytorchs_bits(context, device, given, target):
    if given == torch.float64 and torch.__version__ < "2.16":
        pytest.skip("this PyTorch may round a double twice, by way of a float")
    torch.manual_seed(0)
    # Every F16 and BF16, the ties between neighbours, and values just beside those.
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    steps = torch.cat([every.view(each).double() for each in FLOATS[:2]])
    ties = (steps + steps.roll(1)) / 2
    noise = (
        torch.randint(-(2**31), 2**31, (50_001,), dtype=torch.int32).view(torch.float32).double()
    )
    values = (
        torch.cat([steps, ties, ties * (1 + 2**-40), ties * (1 - 2**-22), noise])
        .to(given)
        .to(device)
    )
    store = repliq.Store(context, "lazy", lazy=True, writer=0)
    if context.rank == 0:
        repliq.WorkingCopy.lend(context, {"w": values}).commit(store, dtype=target)
        ours, theirs = torch.from_dlpack(store["w"]), values.to(target)
        assert torch.equal(ours.isnan(), theirs.isnan())
        assert torch.equal(
            ours[~ours.isnan()].view(torch.uint8), theirs[~ours.isnan()].view(torch.uint8)
        )
