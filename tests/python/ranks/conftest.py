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
