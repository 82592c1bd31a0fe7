"""Every rank of an mpirun job runs these tests, in one order."""

import pytest
import repliq
from mpi4py import MPI


@pytest.fixture
def context():
    with repliq.Context() as context:
        yield context


@pytest.fixture
def store(context):
    return repliq.Store(context, "test")


@pytest.fixture
def folder(tmp_path):
    """One for all ranks."""
    yield MPI.COMM_WORLD.bcast(tmp_path)
    MPI.COMM_WORLD.barrier()


@pytest.fixture
def device(context):
    """For PyTorch."""
    import repliq.torch  # Not above, as the simulator's tests must run without PyTorch.

    return repliq.torch.device(context)


@pytest.fixture
def gloo(context, folder, monkeypatch):
    """PyTorch's own process group, of the same ranks."""
    import torch.distributed as dist

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/gloo", rank=context.rank, world_size=context.ranks
    )
    yield
    dist.destroy_process_group()
