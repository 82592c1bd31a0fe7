import json
import os
import sys

import pytest
from conftest import AWKWARD_ARGUMENTS, LAUNCHER, PRINT_ARGUMENTS, REPLIQ, on_hosts, run, succeeded


def launch(*arguments, **options):
    return run(LAUNCHER, "--interface", "lo", *arguments, **options)


def launch_on_two_hosts(hostfile, *arguments, env=None):
    # As ssh does, the agent passes on no variables.
    script = """printf '#!/bin/sh\nexec env -i PATH="$PATH" HOSTS_DIR=%s %s "$@"' \
                    "$HOSTS_DIR" "$AGENT" >"$TMPDIR/ssh"; chmod +x "$TMPDIR/ssh"
                exec "$0" --mca plm_rsh_agent "$TMPDIR/ssh" --interface eth0 "$@" """
    return on_hosts(2, 0, "sh", "-c", script, LAUNCHER, "--hostfile", hostfile, *arguments, env=env)


def lines_of(result):
    return [json.loads(line) for line in succeeded(result).splitlines()]


@pytest.fixture
def hostfile(tmp_path):
    path = tmp_path / "my hosts"
    path.write_text("host1 slots=1\nhost2 slots=2\n")
    return path


def test_arguments_arrive_unharmed_on_every_host(hostfile):
    result = launch_on_two_hosts(hostfile, *PRINT_ARGUMENTS, *AWKWARD_ARGUMENTS)
    assert lines_of(result) == [AWKWARD_ARGUMENTS] * 3


def test_variables_reach_the_other_host(hostfile):
    forwarded = {"REPLIQ_TRACE": "a b;$c'", "NCCL_DEBUG": "INFO", "ASKED": "for"}
    private = {"NCCL_HOSTID": "one", "CUDA_VISIBLE_DEVICES": "3", "OTHER": "1"}
    names = [*forwarded, *private, "NCCL_SOCKET_IFNAME"]
    code = f"import os, json; print(json.dumps({{k: os.getenv(k) for k in {names}}}))"
    arguments = ["--ranks-per-node=1", "-x", "ASKED", sys.executable, "-c", code]
    seen = lines_of(launch_on_two_hosts(hostfile, *arguments, env=forwarded | private))
    assert len(seen) == 2
    assert forwarded | dict.fromkeys(private) | {"NCCL_SOCKET_IFNAME": "=eth0"} in seen


def test_a_hostfile_from_windows_gives_the_same_job(hostfile, small_model):
    hostfile.write_bytes("\ufeffhost1 slots=1\r\n\r\n# Größe\r\nhost2 slots=2 ".encode())
    result = launch_on_two_hosts(hostfile, REPLIQ, "replicate", small_model, "--json")
    report = json.loads(succeeded(result))
    assert (report["nodes"], report["ranks"]) == (2, 3)


@pytest.mark.parametrize(
    "text, cause",
    [
        (None, "cannot read"),
        (b"# none\n", "names no host"),
        ("host1".encode("utf-16"), "UTF-16"),
        (b"# Two.\r\n\r\nhost1:2\r\n", "line 3 "),
        (b"host1 2", "line 1 "),
    ],
)
def test_a_bad_hostfile_is_named(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "hosts").write_bytes(text)
    result = launch("--hostfile", tmp_path / "hosts", "true")
    assert result.returncode == 1
    assert cause in result.stderr and str(tmp_path) in result.stderr


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ([], "no program"),
        (["-n", "0", "true"], "positive"),
        (["--np", "2"], "unknown"),
        (["-x"], "needs"),
    ],
)
def test_bad_usage(arguments, cause):
    result = launch(*arguments)
    assert result.returncode == 2
    assert cause in result.stderr


def test_what_is_asked_for_wins_over_the_environment_and_over_bashrc(tmp_path):
    (tmp_path / ".bashrc").write_text("export NCCL_DEBUG=VERSION")
    env = {"NCCL_DEBUG": "WARN", "HOME": str(tmp_path)}
    options = ["-x", "NCCL_DEBUG=INFO", "-x", "SSH_CLIENT=a", "-x", "SHLVL=0"]
    assert succeeded(launch(*options, "printenv", "NCCL_DEBUG", env=env)) == "INFO\n"


@pytest.mark.parametrize("timeout", ["120", "2MIN", "1.2e2s", "120000ms"])
def test_mpirun_misses_a_host_after_three_quarters_of_the_timeout(timeout):
    names = [f"OMPI_MCA_oob_tcp_keepalive_{name}" for name in ["time", "intvl", "probes"]]
    result = launch("-x", f"REPLIQ_TIMEOUT={timeout}", "printenv", *names)
    idle, interval, probes = map(int, succeeded(result).split())
    assert idle + interval * probes == 90


def test_a_missing_program_is_named():
    assert "there is no program './nothing' on" in launch("./nothing").stderr


def test_the_programs_status_is_the_launchers():
    assert launch("sh", "-c", "exit 7").returncode == 7


@pytest.mark.parametrize(
    "options, shares",
    [
        (["-n", 2], {"0": "0,4,2,6", "1": "1,5,3,7"}),
        (["-n", 3], {"0": "0,4", "1": "2,6", "2": "1,5,3,7"}),
        (["-n", 5], {}),
        (["-n", 2, "--no-binding"], {}),
    ],
)
def test_ranks_get_whole_cores_of_one_numa_node(tmp_path, options, shares):
    """On a made-up machine with two nodes, whose cores alternate and have two threads each."""
    table = "".join(f"{cpu % 2},{cpu % 4},{cpu}\\n" for cpu in range(10))
    for name, body in {
        "lscpu": f"printf '# Node,Core,CPU\\n{table}'",
        "sed": "echo 0-5,6,7",
        "taskset": f'echo "$3" >"{tmp_path}/share.$OMPI_COMM_WORLD_RANK"',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    succeeded(launch(*options, "true", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}))
    assert {
        path.suffix[1:]: path.read_text().strip() for path in tmp_path.glob("share.*")
    } == shares


def test_one_rank_keeps_every_core_of_this_machine():
    code = "import os; print(sorted(os.sched_getaffinity(0)))"
    assert lines_of(launch("-n", 1, sys.executable, "-c", code)) == [
        sorted(os.sched_getaffinity(0))
    ]
