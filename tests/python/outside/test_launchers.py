"""Ranks that PyTorch, or the caller's own all-gather, brings together."""

import sys
import textwrap

import pytest
from conftest import on_ranks, run, succeeded

CHECK = """
import os, sys, numpy as np, repliq

def check(context, rank, ranks):
    assert (context.rank, context.ranks) == (rank, ranks)
    store = repliq.Store(context, "test", lazy=True)
    store.broadcast({"w": np.full(1000, rank + 7.0)})
    assert np.from_dlpack(store["w"])[999] == 7
    values = np.full(5, float(rank))
    repliq.average(repliq.WorkingCopy.lend(context, {"v": values}))
    assert values[0] == (ranks - 1) / 2
    assert context.all_gather(bytes(rank)) == [bytes(other) for other in range(ranks)]

def threads():
    tasks = os.listdir("/proc/self/task")
    return {open(f"/proc/self/task/{task}/comm").read().strip() for task in tasks}
"""


def on_the_loopback_alone(*command, **options):
    """PyTorch's store listens on every interface."""
    isolate = [
        "unshare",
        "-Urn",
        "sh",
        "-c",
        'PATH=$PATH:/sbin ip link set lo up && exec "$@"',
        "-",
    ]
    if run(*isolate, "true").returncode != 0:
        pytest.skip("cannot make a network namespace here")
    return run(*isolate, *command, **options)


def test_torchruns_ranks_join_with_or_without_a_group_and_after_a_restart(tmp_path):
    code = """
        rank = int(os.environ["RANK"])
        context = repliq.Context(shared_memory=False)
        check(context, rank, 2)
        assert "repliq-tcp" in threads() and context.counters()["tcp"]["bytes_sent"] > 0
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os._exit(1)
        import torch.distributed as dist
        dist.init_process_group("gloo")
        with repliq.Context() as second:
            check(second, rank, 2)
            import repliq.torch, torch
            model = repliq.torch.DataParallel(second, torch.nn.Linear(1, 1))
            for _ in range(2):
                model(torch.tensor([float(rank)])).backward()
            assert model.module.weight.grad == 1
        dist.destroy_process_group()
        if rank == 1:
            try:
                repliq.Context(start_timeout=0.2)
            except repliq.FatalError as error:
                print(error)
        print("passed")
    """
    (tmp_path / "train.py").write_text(CHECK + textwrap.dedent(code))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    options = [
        "--master-port=29500",
        "--nproc-per-node=2",
        "--max-restarts=1",
        tmp_path / "train.py",
    ]
    output = succeeded(on_the_loopback_alone(*torchrun, *options, env={"GLOO_SOCKET_IFNAME": "lo"}))
    assert output.count("passed") == 2
    assert "rank 1 was waiting for rank 0, which never made a context" in output


def test_the_members_of_a_process_group_join_without_any_variable(tmp_path):
    code = f"""
        import torch.distributed as dist
        rank = 0 if (child := os.fork()) else 1
        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
        with repliq.Context() as context:
            check(context, rank, 2)
        if child:
            assert os.waitpid(child, 0)[1] == 0
            try:
                repliq.Context(start_timeout=0.2)
            except repliq.FatalError as error:
                print(error)
    """
    script = CHECK + textwrap.dedent(code)
    output = succeeded(run(sys.executable, "-c", script, env={"GLOO_SOCKET_IFNAME": "lo"}))
    assert "rank 0 was waiting for rank 1, which never made a context" in output


def test_mpi_stays_the_engine_unless_the_caller_supplies_an_all_gather():
    code = """
        import pytest
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        check(repliq.Context(), world.rank, 3)
        assert "repliq-tcp" not in threads()
        backwards = repliq.Context(all_gather=lambda own: world.allgather(own)[::-1])
        check(backwards, 2 - world.rank, 3)
        assert "repliq-tcp" in threads()

        for wrong in [lambda own: own, lambda own: [], lambda own: [own, own], lambda own: [""]]:
            with pytest.raises(repliq.ArgumentError, match="must return"):
                repliq.Context(all_gather=wrong)
        with pytest.raises(ZeroDivisionError):
            repliq.Context(all_gather=lambda own: 1 / 0)
        with pytest.raises(repliq.ArgumentError, match="not both"):
            repliq.Context(all_gather=world.allgather, rendezvous="127.0.0.1:9")
        for meeting in [{}, {"alone": True}, {"all_gather": world.allgather}]:
            with pytest.raises(repliq.ArgumentError, match="need a rendezvous address"):
                repliq.Context(rank=world.rank, world_size=3, **meeting)
        print("passed")
    """
    result = on_ranks(3, sys.executable, "-c", CHECK + textwrap.dedent(code))
    assert succeeded(result).count("passed") == 3


def test_a_death_is_noticed_although_a_forked_child_lives_on():
    code = """
        import multiprocessing, pytest
        pipes = multiprocessing.Pipe()
        rank = 0 if os.fork() else 1

        def all_gather(own):
            pipes[rank].send_bytes(own)
            return [own, pipes[rank].recv_bytes()][:: -1 if rank else 1]

        context = repliq.Context(all_gather=all_gather, timeout=600)
        context.all_gather(b"")
        if rank == 1:
            if os.fork() == 0:
                pipes[1].recv_bytes()
            os._exit(0)
        with pytest.raises(repliq.FatalError, match="has lost rank 1"):
            context.all_gather(b"")
        pipes[0].send_bytes(b"")
        print("passed")
    """
    assert "passed" in succeeded(run(sys.executable, "-c", CHECK + textwrap.dedent(code)))
