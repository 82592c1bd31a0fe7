"""PyTorch's streams and allocator on a real GPU, which the simulator cannot stand in for."""

import weakref

import pytest
import repliq
import repliq.torch
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

SIZE = 1 << 20


@pytest.fixture(autouse=True)
def needs_gpu(device):
    if device.type != "cuda":
        pytest.skip("needs a real GPU, on which launch/gpu-check.sh runs it")


def keep_busy():
    """Work that is queued on the current stream from now on starts a moment late."""
    torch.cuda._sleep(200_000_000)


def test_a_commit_and_a_pull_follow_the_current_stream(context, store, device):
    model = torch.nn.Linear(1000, 1000, device=device)
    weights = repliq.torch.lend(context, model)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream(device)), torch.no_grad():
        keep_busy()
        model.weight.fill_(3)
        weights.broadcast(store)
        keep_busy()
        model.weight.fill_(4)
        weights.pull(store)
        assert model.weight.unique().tolist() == [3]


def test_memory_that_a_side_stream_still_reads_is_not_reused(store, device):
    store.broadcast({"w": torch.full((SIZE,), 1.0, device=device)})
    side = torch.cuda.Stream(device)
    with torch.cuda.stream(side):
        replica = torch.from_dlpack(store["w"].alias())
        keep_busy()
        late = replica + 0
        del replica
    for value in range(2, 6):
        store.broadcast({"w": torch.full((SIZE,), float(value), device=device)})
    side.synchronize()
    assert late.unique().tolist() == [1]


def test_dropping_an_export_does_not_spoil_a_graph_capture(store, device):
    store.broadcast({"w": torch.ones(SIZE, device=device)})
    with torch.cuda.stream(torch.cuda.Stream(device)):
        exported = torch.from_dlpack(store["w"])
    counter, graph = torch.zeros(1, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del exported
        counter += 1
    graph.replay()
    assert counter.item() == 1


def test_a_cast_is_freed_once_it_has_been_copied(context, store, device):
    if context.rank != store.writer:
        return
    cast = torch.ones(SIZE, device=device).bfloat16()
    storage = weakref.ref(cast.untyped_storage())
    keep_busy()
    with store.begin(stream=torch.cuda.current_stream()) as change:
        change["w"] = cast
    del cast
    torch.cuda.synchronize()
    assert store.version == 1 and storage() is None


def test_a_warm_step_does_not_wait_for_the_gpu_and_follows_its_stream(context, device):
    module = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.BatchNorm1d(9)).to(device)
    model = repliq.torch.DataParallel(context, module)
    batch = torch.ones(4, 9, device=device)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream(device)):
        for step in range(4):
            model.zero_grad()
            keep_busy()
            (model(batch).mean(0).sum() * step * 2 * context.rank).backward()
        assert not torch.cuda.current_stream().query()
        assert module[1].bias.grad.tolist() == pytest.approx([3 * (context.ranks - 1)] * 9)


def test_fsdp_over_nccl_commits_a_cast_and_pulls_it_back(context, device, folder):
    torch.manual_seed(0)
    layers = (torch.nn.Linear(301, 301, device=device) for _ in range(2))
    model, backend = torch.nn.Sequential(*layers), dist.get_default_backend_for_device(device)
    dist.init_process_group(
        backend, init_method=f"file://{folder}/meeting", rank=context.rank, world_size=context.ranks
    )
    try:
        fully_shard(model, mesh=init_device_mesh(device.type, (context.ranks,)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        store, weights = repliq.Store(context, "w", lazy=True), repliq.torch.lend(context, model)

        def train_and_gather():
            model(torch.ones(301, device=device)).square().mean().backward()
            optimizer.step()
            return {name: each.full_tensor().clone() for name, each in model.state_dict().items()}

        expected = {name: each.bfloat16() for name, each in train_and_gather().items()}
        weights.commit(store, dtype=torch.bfloat16)
        train_and_gather()
        weights.pull(store, cast=True)
        for name, each in model.state_dict().items():
            assert torch.equal(torch.from_dlpack(store[name]), expected[name])
            assert torch.equal(each.full_tensor(), expected[name].float())
    finally:
        dist.destroy_process_group()


def test_a_model_that_fills_the_gpu_is_committed_and_pulled(context, device):
    if context.ranks > 1:
        pytest.skip("it needs the whole GPU")
    model = torch.nn.ParameterList(torch.ones(256 * SIZE, device=device) for _ in range(4))
    store, weights = repliq.Store(context, "w"), repliq.torch.lend(context, model)
    with torch.no_grad():
        model[0].add_(0).aminmax()  # PyTorch loads its kernels while there is room.
        free, _ = torch.cuda.mem_get_info(device)
        ballast = torch.empty(free - 320 * SIZE, dtype=torch.uint8, device=device)
        for value, send in enumerate([weights.broadcast, weights.commit, weights.commit], 1):
            send(store)
            for each in model:
                each.add_(7)
            weights.pull(store)
            assert {end.item() for each in model for end in each.aminmax()} == {value}
            for each in model:
                each.add_(1)
    with pytest.raises(repliq.OutOfMemoryError):
        store["0"]
    del ballast
    torch.cuda.empty_cache()
