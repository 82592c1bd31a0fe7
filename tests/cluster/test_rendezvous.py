"""Plain processes that meet at an address, and all that can go wrong as they do."""

import json
import os
import signal
import socket
import ssl
import subprocess
import time

import pytest
from conftest import BUILD, DEFAULTS, REPLIQ, on_hosts, run, succeeded

TOKEN = "a secret of the tests"


class Job:
    def __init__(self, model):
        # While it is bound, the port goes to no other program. It never listens.
        self.reservation = socket.socket()
        self.reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.reservation.bind(("127.0.0.1", 0))
        self.address = self.reservation.getsockname()
        self.command = [REPLIQ, "replicate", model, "--json"]
        self.processes = []

    def start(self, rank, ranks, **variables):
        launch = {"REPLIQ_RENDEZVOUS": "{}:{}".format(*self.address), "REPLIQ_TOKEN": TOKEN}
        launch |= {"RANK": rank, "WORLD_SIZE": ranks, **variables}
        environment = {**os.environ, **DEFAULTS, **{k: str(v) for k, v in launch.items()}}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.processes.append(subprocess.Popen(self.command, env=environment, **pipes))
        return self.processes[-1]

    def connect(self):
        while True:
            try:
                return socket.create_connection(self.address)
            except ConnectionRefusedError:
                time.sleep(0.01)


@pytest.fixture
def job(small_model):
    job = Job(small_model)
    yield job
    for process in job.processes:
        process.kill()
        process.communicate()
    job.reservation.close()


def report_of(*processes):
    outputs = [process.communicate(timeout=120) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return json.loads("".join(output for output, _ in outputs))


def error_of(process):
    output, errors = process.communicate(timeout=120)
    assert process.returncode in (1, 2) and output == "" and TOKEN not in errors
    return errors.splitlines()[-1]


def test_ranks_start_in_any_order_and_give_what_mpi_gives(job, small_model):
    early = job.start(2, 3)
    time.sleep(0.3)
    report = report_of(job.start(0, 3), job.start(1, 3), early)
    alone = json.loads(succeeded(run(REPLIQ, "replicate", small_model, "--json")))
    assert (report["ranks"], report["digest"]) == (3, alone["digest"])
    assert report["transports"] == ["shared memory"]


def test_two_hosts_meet_by_name_and_leave_one_trace(small_model, tmp_path):
    trace = tmp_path / "trace.json"
    rank = f"{REPLIQ} replicate {small_model} --json --lazy"
    script = f"$AGENT host2 RANK=1 {rank} & RANK=0 {rank} && wait $!"
    variables = {"REPLIQ_RENDEZVOUS": "host1:7000", "WORLD_SIZE": "2", "REPLIQ_TOKEN": TOKEN}
    result = on_hosts(2, 0, "sh", "-c", script, env={**variables, "REPLIQ_TRACE": str(trace)})
    report = json.loads(succeeded(result))
    assert (report["nodes"], report["transports"]) == (2, ["TCP"])
    assert report["counters"]["tcp"]["bytes_sent"] >= report["bytes"]
    assert {event["pid"] for event in json.loads(trace.read_text()) if event["name"] == "TCP"} == {
        1,
        2,
    }


def test_the_doctor_needs_no_mpi(job):
    job.command = [REPLIQ, "doctor", "--json"]
    report = report_of(job.start(0, 2), job.start(1, 2))
    assert report["fit"] and [rank["mpi"] for rank in report["ranks"]] == ["no MPI"] * 2
    assert {each["name"]: each["transports"] for each in report["transfers"]} == {
        "host": ["shared memory"],
        "host, unshared": ["TCP"],
        "lazy fetch": ["shared memory"],
    }


@pytest.mark.parametrize("text", [b"%s", b"%s\n", b"%s \r\n\r\n", b"\xef\xbb\xbf%s\r\n"])
def test_a_token_file_is_read_as_editors_save_it(job, tmp_path, text):
    (tmp_path / "token").write_bytes(text % TOKEN.encode())
    from_file = job.start(1, 2, REPLIQ_TOKEN="", REPLIQ_TOKEN_FILE=tmp_path / "token")
    assert report_of(job.start(0, 2), from_file)["ranks"] == 2


@pytest.mark.parametrize(
    "variables, cause",
    [
        ({"REPLIQ_TOKEN": ""}, "every rank needs the job's token"),
        ({"REPLIQ_TOKEN": " "}, "REPLIQ_TOKEN: the token is empty"),
        ({"REPLIQ_TOKEN": "", "REPLIQ_TOKEN_FILE": "/none"}, "No such file"),
        ({"REPLIQ_TOKEN": "", "REPLIQ_TOKEN_FILE": "/"}, "Is a directory"),
        ({"REPLIQ_TOKEN": "", "REPLIQ_TOKEN_FILE": "/dev/zero"}, "longer than 4096 bytes"),
        ({"RANK": ""}, "needs its RANK"),
        ({"RANK": "2"}, "must be below WORLD_SIZE"),
        ({"WORLD_SIZE": "two"}, 'WORLD_SIZE: "two" is not a whole number'),
        ({"REPLIQ_RENDEZVOUS": "127.0.0.1"}, "is not HOST:PORT"),
        ({"REPLIQ_RENDEZVOUS": "tcp://127.0.0.1:9"}, "is not HOST:PORT"),
        ({"REPLIQ_RENDEZVOUS": "127.0.0.1:65536"}, "is not HOST:PORT"),
        ({"REPLIQ_INTERFACE": "none0"}, 'no interface "none0"'),
    ],
)
def test_a_bad_setting_is_named(job, variables, cause):
    assert cause in error_of(job.start(1, 2, **variables))


def test_a_wrong_token_is_refused_and_the_job_goes_on(job):
    first = job.start(0, 2)
    assert "has another token" in error_of(job.start(1, 2, REPLIQ_TOKEN="another"))
    assert report_of(first, job.start(1, 2))["ranks"] == 2


@pytest.mark.parametrize(
    "places, cause",
    [
        ([(0, 3), (1, 3), (1, 3)], "as rank 1; each needs a RANK of its own"),
        ([(0, 2), (1, 3)], "WORLD_SIZE is 2 on rank 0, and 3 on rank 1"),
    ],
)
def test_ranks_that_do_not_fit_together_all_hear_why(job, places, cause):
    for process in [job.start(*place) for place in places]:
        assert cause in error_of(process)


def test_an_address_in_use_is_named(job):
    job.reservation.listen()
    assert "Address already in use" in error_of(job.start(0, 2))


def test_the_deadline_names_the_ranks_that_never_came(job):
    assert "rank 0, which never came" in error_of(job.start(1, 5, REPLIQ_TIMEOUT="0.2"))
    patient = job.start(0, 5)
    job.connect().close()
    assert "ranks 2-4, which never came" in error_of(job.start(1, 5, REPLIQ_START_TIMEOUT="2"))
    patient.kill()
    patient.wait()
    assert "ranks 1-4, which never came" in error_of(job.start(0, 5, REPLIQ_TIMEOUT="0.2"))


def test_strangers_neither_delay_nor_end_the_job(job):
    first = job.start(0, 2)
    silent = [job.connect() for _ in range(300)]
    half, nonsense = job.connect(), job.connect()
    half.sendall(b"\x16\x03\x01\x02\x00\x01")
    nonsense.sendall(b"GET / HTTP/1.1\r\n\r\n")
    with pytest.raises(ssl.SSLError):
        ssl.create_default_context().wrap_socket(job.connect(), server_hostname="repliq")
    assert silent[0].recv(1) == b""  # The oldest have been dropped.
    assert len(os.listdir(f"/proc/{first.pid}/fd")) < 200
    assert report_of(first, job.start(1, 2))["ranks"] == 2


@pytest.mark.parametrize("operation", ["broadcast", "fetch", "average"])
def test_a_killed_rank_is_named_long_before_the_deadline(job, tmp_path, operation):
    job.command = [BUILD / "bin/victim", operation, "kill", tmp_path]
    ranks = [job.start(rank, 3, REPLIQ_TIMEOUT=600, REPLIQ_SHARED_MEMORY=0) for rank in range(3)]
    killed = 0 if operation == "fetch" else 2
    assert ranks.pop(killed).wait(120) == -signal.SIGKILL
    for survivor in ranks:
        assert f"has lost rank {killed} (on " in error_of(survivor)
    assert len(list(tmp_path.glob("rescued-*"))) == 2
