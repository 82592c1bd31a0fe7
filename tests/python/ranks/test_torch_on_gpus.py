"""PyTorch's streams and allocator on a real GPU, which the simulator cannot stand in for."""

import weakref

import pytest
import repliq
import repliq.torch
import torch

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
