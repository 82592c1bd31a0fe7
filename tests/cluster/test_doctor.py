import json
import os
import re

import pytest
from conftest import MPIRUN, REPLIQ, on_hosts, on_ranks, only_message, run, succeeded

DOCTOR = [REPLIQ, "doctor", "--json"]


def problems_in(report):
    assert all(problem["fix"] for problem in report["problems"])
    return {problem["id"]: problem["ranks"] for problem in report["problems"]}


def transports_in(report):
    assert all(transfer["gigabytes_per_second"] > 0 for transfer in report["transfers"])
    return {transfer["name"]: transfer["transports"] for transfer in report["transfers"]}


def gpus_in(report):
    return [[gpu["uuid"][-1] for gpu in rank["gpus"]] for rank in report["ranks"]]


def test_alone_and_in_text():
    text = succeeded(run(REPLIQ, "doctor"))
    for part in [
        "rank 0 on ",
        "Open MPI",
        "thread level multiple",
        "memlock",
        "GB/s",
        "fit to run",
    ]:
        assert part in text


def test_each_host_and_each_transport_is_reported():
    report = json.loads(succeeded(on_hosts(2, 2, *DOCTOR)))
    assert [rank["host"] for rank in report["ranks"]] == ["host1", "host1", "host2", "host2"]
    assert report["ranks"][3]["cores"] == sorted(os.sched_getaffinity(0))
    assert 0 < report["ranks"][3]["free_shm_bytes"] <= 64 * 2**20
    assert transports_in(report) == {
        "host": ["MPI", "shared memory"],
        "host, unshared": ["MPI"],
        "lazy fetch": ["MPI", "shared memory"],
    }


def test_a_ranks_limits_are_named(in_namespace):
    core = min(os.sched_getaffinity(0))
    limited = ["prlimit", "--nofile=64", "--fsize=100000000", "--memlock=65536"]
    job = [MPIRUN, "-np", 1, *DOCTOR, ":", "-np", 1, *limited, *DOCTOR]
    script = f'mount -t tmpfs -o size=7m tmpfs /dev/shm; taskset -c {core} "$@"'
    result = in_namespace(script, "env", "OMPI_MCA_btl=self,tcp", *job)
    report = json.loads(succeeded(result))
    assert report["ranks"][1]["memlock_bytes"] == 65536
    assert problems_in(report) == {
        "oversubscribed": [0, 1],
        "small-shm": [0, 1],
        "open-files": [1],
        "no-shared-memory": [1],
    }


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
def test_a_rank_that_is_bound_to_one_core():
    result = run("taskset", "-c", min(os.sched_getaffinity(0)), *DOCTOR)
    assert "one-core" in problems_in(json.loads(succeeded(result)))


def test_tasks_that_mpi_did_not_join():
    result = run(*DOCTOR, env={"SLURM_STEP_NUM_TASKS": "4"})
    assert result.returncode == 1
    assert "no-mpi-launch" in problems_in(json.loads(result.stdout))


def test_a_failed_transfer_is_an_error_with_its_cause():
    result = on_ranks(2, *DOCTOR, env={"REPLIQ_MEMORY_LIMIT": "4MiB"})
    report = json.loads(result.stdout)
    assert (result.returncode, report["fit"]) == (1, False)
    assert "out of memory" in report["problems"][-1]["problem"]


def test_a_rank_that_never_starts_mpi_does_not_hang_it():
    result = on_ranks(1, *DOCTOR, "--timeout", 1, ":", "-np", 1, "sleep", 100)
    assert "could not all reach each other" in only_message(result)


def test_gpus_follow_the_rank_within_the_node_among_those_that_are_visible(simulator):
    variables = [f"{name}={value}" for name, value in simulator.items()]
    result = on_hosts(2, 2, "env", *variables, "CUDA_VISIBLE_DEVICES=3,1", *DOCTOR)
    report = json.loads(succeeded(result))
    assert gpus_in(report) == [["4"], ["2"], ["4"], ["2"]]
    assert report["ranks"][0]["gpus"][0]["peers"] == [1]
    assert transports_in(report)["GPU"] == ["NCCL"]
    assert transports_in(report)["GPU, without NCCL"] == ["MPI", "pinned staging"]


def test_one_gpu_for_each_task_is_not_taken_for_one_shared_gpu(simulator):
    own_gpu = ["sh", "-c", 'CUDA_VISIBLE_DEVICES=$OMPI_COMM_WORLD_RANK exec "$@"', "sh"]
    report = json.loads(succeeded(on_ranks(2, *own_gpu, *DOCTOR, env=simulator)))
    assert gpus_in(report) == [["1"], ["2"]]
    assert transports_in(report)["GPU"] == ["NCCL"]
    assert "shared-gpu" not in problems_in(report)


def test_problems_with_gpus(simulator):
    env = {**simulator, "SIM_PEER_ACCESS": "0"}
    report = json.loads(succeeded(on_ranks(2, *DOCTOR, "--devices", "cuda:0,1", env=env)))
    assert set(problems_in(report)) - {"oversubscribed"} == {
        "shared-gpu",
        "no-peer-access",
    }


def test_a_driver_that_is_too_old_is_an_error_unless_the_host_is_asked_for(simulator, small_model):
    env = {**simulator, "SIM_DRIVER": "11080", "REPLIQ_DEVICES": "auto"}
    message = only_message(run(REPLIQ, "replicate", small_model, env=env))
    assert re.search(r"the driver supports CUDA 11\.8, and repliq was built for 1\d\.\d", message)
    assert "old-driver" in problems_in(json.loads(run(*DOCTOR, env=env).stdout))
    succeeded(run(REPLIQ, "replicate", small_model, "--devices", "host", env=env))
    succeeded(run(REPLIQ, "replicate", small_model, env={**env, "SIM_DRIVER": "0"}))


@pytest.mark.parametrize(
    "files, expected",
    [
        ("", {"no-rdma"}),
        ("/sys/class/infiniband/mlx5_0", {"no-rdma", "memlock"}),
        ("/sys/class/infiniband/mlx5_0 /dev/infiniband/uverbs0", {"memlock"}),
    ],
    ids=["no adapter", "not passed in", "little locked memory"],
)
def test_what_keeps_nccl_from_rdma(simulator, tmp_path, files, expected):
    # Each host gets a /dev and a /sys/class of its own, with made-up entries.
    script = f"""spare={tmp_path}; mount --rbind /dev "$spare"; mount -t tmpfs tmpfs /dev
        ln -s "$spare"/* /dev; rm -f /dev/infiniband; mount -t tmpfs tmpfs /sys/class
        mkdir -p . {files}; exec prlimit --memlock=65536 "$@" """
    variables = [f"{name}={value}" for name, value in simulator.items()]
    command = ["unshare", "-m", "sh", "-ec", script, "sh", "env", *variables, *DOCTOR]
    problems = problems_in(json.loads(succeeded(on_hosts(2, 1, *command))))
    assert set(problems) & {"no-rdma", "memlock"} == expected


def test_the_rank_without_a_gpu_is_the_one_that_is_named(simulator):
    job = ["env", "CUDA_VISIBLE_DEVICES=", *DOCTOR, ":", "-np", 1, *DOCTOR]
    result = on_ranks(1, *job, env={**simulator, "REPLIQ_DEVICES": "auto"})
    assert problems_in(json.loads(succeeded(result)))["mixed-devices"] == [0]


def test_devices_that_cannot_be_opened_still_get_a_report(tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": "", "REPLIQ_TRACE": str(tmp_path / "trace.json")}
    result = on_ranks(2, *DOCTOR, "--devices", "cuda", env=env)
    report = json.loads(result.stdout)
    assert (result.returncode, problems_in(report)["devices"]) == (1, [0, 1])
    assert transports_in(report)["host"] == ["shared memory"]
    assert list(tmp_path.iterdir()) == []
