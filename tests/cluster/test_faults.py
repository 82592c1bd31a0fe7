"""A rank or a link fails halfway through a transfer."""

import contextlib
import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest
import safetensors.numpy
from conftest import BUILD, DEFAULTS, LAUNCHER, QUIET_MPIRUN, on_hosts, run

VICTIM = BUILD / "bin/victim"
TIMEOUT = 2
OPERATIONS = ["broadcast", "fetch", "average", "save"]


def settings(operation):
    # Within a node's shared memory a fetch has no middle.
    sharing = "off" if operation == "fetch" else "on"
    return {"REPLIQ_TIMEOUT": str(TIMEOUT), "REPLIQ_SHARED_MEMORY": sharing, "REPLIQ_DELTAS": "off"}


def version_in(path):
    arrays = safetensors.numpy.load_file(path)
    assert sorted(arrays) == ["a", "b"]
    (version,) = {bound for array in arrays.values() for bound in (array.min(), array.max())}
    return version


def seconds_since_the_fault(folder):
    return time.time() - (folder / "struck").stat().st_mtime


def is_alive(pid_file):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid_file.read_text()}/stat").read_text().split()[2] != "Z"
    return False


@pytest.mark.parametrize("fate", ["freeze", "kill"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_lost_rank_ends_the_job_and_leaves_nothing(operation, fate, tmp_path, in_namespace):
    # With mpirun's own pauses between the signals that end a job, as users have them.
    script = """mount -t tmpfs tmpfs /dev/shm; unset OMPI_MCA_odls_base_sigkill_timeout
                "$@" || echo failed; ls -A /dev/shm"""
    variables = [f"{name}={value}" for name, value in settings(operation).items()]
    job = [*QUIET_MPIRUN, "-np", 3, VICTIM, operation, fate, tmp_path]
    result = in_namespace(script, "env", *variables, *job)

    # mpirun does not wait for the kernel to finish off what it has killed.
    pid_files = list(tmp_path.glob("pid-*"))
    while any(map(is_alive, pid_files)) and seconds_since_the_fault(tmp_path) < TIMEOUT + 5:
        time.sleep(0.01)
    assert [is_alive(file) for file in pid_files] == [False] * 3
    assert seconds_since_the_fault(tmp_path) < TIMEOUT + 5
    assert result.stdout == "failed\n"
    if fate == "freeze":
        culprit = f"no answer from rank {0 if operation == 'fetch' else 2} (on "
        subject = "checkpoint" if operation == "save" else "array"
        for kind in ["has waited", "timed out"]:
            lines = [line for line in result.stderr.splitlines() if kind in line]
            assert any(operation in x and culprit in x and subject in x for x in lines), lines
        rescued = [version_in(path) for path in tmp_path.glob("rescued-*")]
        assert rescued and min(rescued) >= 1
    if operation == "save":
        assert [version_in(path) for path in tmp_path.glob("saved-*")] == [2] * 3


@pytest.mark.parametrize("operation", ["broadcast", "fetch", "average"])
def test_a_cut_in_the_data_link_is_named_and_the_survivor_saves(operation, tmp_path):
    # Open MPI's payload takes these ports, and mpirun's own messages do not.
    rule = "ip rule add ipproto 6 {} 1024-1100 blackhole"
    cut = f"{rule.format('sport')} && {rule.format('dport')}"
    if run("unshare", "-Urn", "sh", "-c", f"PATH=$PATH:/sbin; {cut}").returncode != 0:
        pytest.skip("this kernel cannot route by port in a namespace")
    variables = [f"{name}={value}" for name, value in settings(operation).items()]
    result = on_hosts(2, 1, "env", *variables, VICTIM, operation, cut, tmp_path, timeout=30)
    assert seconds_since_the_fault(tmp_path) < TIMEOUT + 5
    assert result.returncode != 0
    assert re.search(r"no answer from rank (0 \(on host1|1 \(on host2)\)", result.stderr)
    assert min(version_in(path) for path in tmp_path.glob("rescued-*")) >= 1


def test_a_host_that_is_cut_off_ends_the_job_on_both_sides(tmp_path):
    timeout = 4
    (tmp_path / "hosts").write_text("host1 slots=1\nhost2 slots=1\n")
    script = """"$0" --mca plm_rsh_agent "$AGENT" --interface eth0 "$@" || echo failed
                while grep -qsx victim /proc/[0-9]*/comm; do sleep 0.1; done"""
    job = ["--hostfile", tmp_path / "hosts", VICTIM, "broadcast", "ip link set eth0 down", tmp_path]
    env = {"REPLIQ_TIMEOUT": f"{timeout}s"}
    result = on_hosts(2, 0, "sh", "-c", script, LAUNCHER, *job, env=env, timeout=30)
    assert seconds_since_the_fault(tmp_path) < timeout + 5
    assert result.stdout == "failed\n"
    assert "no answer from rank 1 (on host2)" in result.stderr


def test_after_a_fault_each_survivor_writes_its_own_trace(tmp_path):
    env = {**settings("average"), "REPLIQ_TRACE": str(tmp_path / "trace.json")}
    for stale in ["trace.json", "trace.rank1.json"]:
        (tmp_path / stale).write_text("from an earlier job")
    run(*QUIET_MPIRUN, "-np", 2, VICTIM, "average", "freeze", tmp_path, env=env)
    assert json.loads((tmp_path / "trace.json").read_text()) == []
    assert "earlier" not in "".join(path.read_text() for path in tmp_path.glob("trace.rank*"))
    events = json.loads((tmp_path / "trace.rank0.json").read_text())
    last = max((event for event in events if event["ph"] == "X"), key=lambda event: event["dur"])
    assert last["name"] == "average"
    assert last["dur"] >= TIMEOUT * 1e6


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")
def test_another_user_cannot_open_the_jobs_shared_memory(tmp_path):
    command = [*QUIET_MPIRUN, "-np", "2", VICTIM, "broadcast", "true", tmp_path]
    with subprocess.Popen(command, env={**os.environ, **DEFAULTS}) as job:
        try:
            while not (tmp_path / "struck").exists():
                assert job.poll() is None
                time.sleep(0.05)
            process = Path("/proc", (tmp_path / "pid-0").read_text())
            arena, *_ = [
                fd for fd in (process / "fd").iterdir() if "memfd:repliq" in str(fd.readlink())
            ]
            read = ["head", "-c", "1", arena]
            assert run(*read).returncode == 0
            assert "Permission denied" in run(*read, user=65534, group=65534).stderr
            assert arena.stat().st_mode & 0o077 == 0
            assert "@repliq-" not in {
                line.split()[-1][:8]
                for line in (process / "net/unix").read_text().splitlines()
                if f"socket:[{line.split()[6]}]" in map(os.readlink, (process / "fd").iterdir())
            }
        finally:
            job.terminate()
