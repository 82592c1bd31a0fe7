"""However a job ends, it does end, and leaves nothing behind."""

import pytest
from conftest import BUILD, QUIET_MPIRUN, on_ranks, succeeded

EXITS = BUILD / "bin/exits"


@pytest.mark.parametrize("way", ["return", "static", "finalize", "finalize_lazy"])
def test_a_clean_end(way):
    assert succeeded(on_ranks(2, EXITS, way)) == ""


def test_lazy_mode_needs_mpi_threads_only_across_ranks():
    result = on_ranks(2, EXITS, "single_thread")
    assert result.returncode == 1
    assert "MPI_THREAD_MULTIPLE" in result.stderr
    assert succeeded(on_ranks(1, EXITS, "single_thread")) == ""


def test_an_array_may_outlive_the_cuda_runtime(simulator):
    assert succeeded(on_ranks(2, EXITS, "static", env=simulator)) == ""


@pytest.mark.parametrize(
    "way, message",
    [
        ("freeze", "no answer from rank 1"),
        ("throw", "rank 1 in the context's destructor"),
        ("exit", ""),
        ("kill", ""),
    ],
)
def test_one_ranks_end_is_the_jobs(way, message):
    result = on_ranks(3, EXITS, way, env={"REPLIQ_TIMEOUT": "2"})
    assert result.returncode != 0
    assert message in result.stderr


def test_a_killed_job_leaves_no_shared_memory(in_namespace):
    script = 'mount -t tmpfs tmpfs /dev/shm; if "$@"; then exit 1; fi; ls -A /dev/shm'
    assert succeeded(in_namespace(script, *QUIET_MPIRUN, "-np", 3, EXITS, "kill")) == ""
