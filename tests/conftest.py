import os
import subprocess
import sys
from pathlib import Path

import pytest
from checkpoints import random_file

ROOT = Path(__file__).parents[1]
BUILD = Path(os.environ.get("BUILD_FOLDER", ROOT / "build"))
MPIRUN = ROOT / "launch/local-mpirun.sh"
# Open MPI 5 has no --quiet.
QUIET_MPIRUN = ["env", "OMPI_MCA_orte_execute_quiet=1", "PRTE_MCA_prte_execute_quiet=1", MPIRUN]
LAUNCHER = ROOT / "launch/run.sh"
REPLIQ = BUILD / "bin/repliq"
DEFAULTS = {
    "REPLIQ_TIMEOUT": "60",
    "REPLIQ_DEVICES": "host",
    # Unbuffered, print() writes a line in pieces, and those of two ranks would mix.
    "PYTHONUNBUFFERED": "",
    # mpirun would otherwise wait two seconds after each job that fails.
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}
PRINT_ARGUMENTS = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
AWKWARD_ARGUMENTS = [
    "",
    " a  b ",
    ":",
    "--mca",
    "btl",
    "x",
    "-np",
    "=",
    "*",
    "$(id)",
    "'\"\\\n;",
    "权",
]
on_request = pytest.mark.skipif(
    not os.environ.get("EVERY_TEST"), reason="it is slow; set EVERY_TEST=1 to run it"
)


def run(*command, env=None, timeout=200, **options):
    environment = {**os.environ, **DEFAULTS, **(env or {})}
    return subprocess.run(
        [os.fsencode(str(word)) for word in command],
        env=environment,
        capture_output=True,
        errors="replace",
        timeout=timeout,
        check=False,
        **options,
    )


def on_ranks(ranks, *command, **options):
    return run(*QUIET_MPIRUN, "-np", ranks, *command, **options)


def on_hosts(hosts, ranks_per_host, *command, **options):
    result = run(ROOT / "launch/virtual-hosts.sh", hosts, ranks_per_host, *command, **options)
    if result.returncode == 77:
        pytest.skip(result.stdout.removeprefix("skipped: "))
    return result


def replicate(*arguments, ranks=2, **options):
    return on_ranks(ranks, REPLIQ, "replicate", *arguments, **options)


def succeeded(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def only_message(result, status=1):
    """The one line of a job that failed and printed no result."""
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("repliq:")]
    return line


@pytest.fixture
def small_model(tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(random_file({"weight": ("F32", [1000, 1000]), "bias": ("BF16", [7])}))
    return path


@pytest.fixture
def start():
    """Calls a class of support/processes.py, and kills the process at the end of the test."""
    started = []

    def start_one(kind, *arguments, **variables):
        started.append(kind(*arguments, **variables))
        return started[-1]

    yield start_one
    for process in started:
        process.end()


@pytest.fixture
def simulator():
    if not (BUILD / "sim").is_dir():
        pytest.skip("the simulator needs the headers of the CUDA Toolkit and NCCL")
    return {"LD_LIBRARY_PATH": str(BUILD / "sim"), "REPLIQ_DEVICES": "cuda"}


@pytest.fixture
def in_namespace():
    """Runs a shell script as the root of a mount namespace of its own."""
    if run("unshare", "-Urm", "true").returncode != 0:
        pytest.skip("this kernel does not allow user namespaces")
    return lambda script, *arguments: run("unshare", "-Urm", "sh", "-ec", script, "sh", *arguments)
