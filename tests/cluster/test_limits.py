"""What containers and batch systems withhold."""

import json
import os

import pytest
from checkpoints import contents, entry, random_file, raw_file
from conftest import BUILD, MPIRUN, REPLIQ, on_ranks, only_message, run, succeeded

SOAK_SECONDS = int(os.environ.get("SOAK_SECONDS", 10))


@pytest.mark.parametrize("flags", [[], ["--lazy"]])
def test_500_megabytes_need_no_room_in_dev_shm(tmp_path, in_namespace, flags):
    source = tmp_path / "in.safetensors"
    header = raw_file({"a": entry("U8", [500_000_000], 0, 500_000_000)})
    source.write_bytes(header)
    os.truncate(source, len(header) + 500_000_000)
    script = 'mount -t tmpfs -o size=64m tmpfs /dev/shm; "$@"'
    command = [MPIRUN, "-np", 2, REPLIQ, "replicate", source, "--json", *flags]
    assert json.loads(succeeded(in_namespace(script, *command)))["transports"] == ["shared memory"]


def test_ranks_that_cannot_share_memory_say_so_and_use_mpi(small_model):
    command = [REPLIQ, "replicate", small_model, "--json"]
    result = on_ranks(2, *command, ":", "-np", 1, "prlimit", "--fsize=100000000", *command)
    assert json.loads(succeeded(result))["transports"] == ["MPI", "shared memory"]
    assert "[rank 2, host] cannot share memory" in result.stderr


@pytest.mark.parametrize("flags", [[], ["--lazy"]])
def test_10000_arrays_need_few_descriptors(tmp_path, flags):
    source, saved = tmp_path / "in.safetensors", tmp_path / "out-2.safetensors"
    source.write_bytes(
        random_file({str(i): ("U8", [40_000 if i % 10 == 0 else 9]) for i in range(10_000)})
    )
    command = [REPLIQ, "replicate", source, "--save", tmp_path / "out-{rank}.safetensors", *flags]
    succeeded(on_ranks(3, "prlimit", "--nofile=48", *command))
    assert contents(saved) == contents(source)


def test_one_rank_over_its_memory_limit_is_named_once(small_model):
    command = [REPLIQ, "replicate", small_model]
    limited = ["env", "REPLIQ_MEMORY_LIMIT=1MiB", "REPLIQ_SHARED_MEMORY=off"]
    message = only_message(on_ranks(2, *command, ":", "-np", 1, *limited, *command))
    assert message.startswith("repliq: rank 2: ")
    assert "out of memory" in message


def test_a_containers_memory_limit_is_an_error_and_not_a_kill(small_model, in_namespace):
    # The made-up files hide the machine's own, within the namespace alone.
    script = """mount -t tmpfs tmpfs /sys/fs/cgroup; cd /sys/fs/cgroup
        echo 100000000 >memory.max; echo 99000000 >memory.current
        echo "inactive_file $1" >memory.stat; shift; "$@" """
    command = [MPIRUN, "-np", 2, REPLIQ, "replicate", small_model]
    assert "out of memory" in only_message(in_namespace(script, 0, *command))
    succeeded(in_namespace(script, 50_000_000, *command))


@pytest.mark.timeout(SOAK_SECONDS + 120)
def test_a_soak_keeps_memory_and_descriptors_flat():
    command = [MPIRUN, "-np", 4, BUILD / "bin/soak", SOAK_SECONDS]
    lines = succeeded(run(*command, timeout=SOAK_SECONDS + 100)).splitlines()
    records = [json.loads(line) for line in lines]

    def growth(values):
        """The least of five samples leaves out what is passing through."""
        print(values)
        return min(values[15:]) - min(values[5:10])

    for rank in range(4):
        samples = [each for each in records if each["rank"] == rank]
        assert samples[19]["steps"] > samples[5]["steps"]
        assert len({each["descriptors"] for each in samples[5:10] + samples[15:]}) == 1
        assert growth([each["heap"] for each in samples]) <= 200e3
        # Caches fill a huge page at a time, and each rank maps those of all four.
        assert growth([each["resident"] for each in samples]) <= 24e6
    # Replicas lie in the memory of the rank that wrote them, so only their sum is steady.
    sums = [sum(each["replicas"] for each in records if each["sample"] == at) for at in range(20)]
    assert growth(sums) <= 4e6
