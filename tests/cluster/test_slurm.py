"""launch/job.sbatch under a real Slurm. One cluster runs all the jobs, as it is slow to start."""

import json
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from conftest import AWKWARD_ARGUMENTS, BUILD, LAUNCHER, PRINT_ARGUMENTS, REPLIQ, ROOT, run

ISOLATED = ["unshare", "-nu", "--pid", "--fork", "--kill-child", "--mount-proc"]
ARGUMENTS = [word for word in AWKWARD_ARGUMENTS if word != ":"]  # sbatch drops that one.
WAYS = {"srun": "", "mpirun": LAUNCHER}


def surviving_job(out):
    """As docs/surviving.md has it, but that three tasks of one node stand in for the nodes."""
    words = ["env", "REPLIQ_RENDEZVOUS=localhost:7000,localhost:7001", "REPLIQ_TOKEN=t"]
    words += ["srun", "-n", 3, "--no-kill", "--kill-on-bad-exit=0", LAUNCHER, "--survive", "-n", 1]
    words += [sys.executable, ROOT / "tests/support/short_job.py"]
    words += ["is_original and seat == '0' and os.kill(os.getpid(), 9)"]
    return f"({shlex.join(map(str, words))} 2>{out}.err; echo $? >{out}.status) &"


@pytest.fixture(scope="module")
def jobs():
    if not all(shutil.which(tool, path="/usr/sbin") for tool in ["slurmd", "slurmctld", "munged"]):
        pytest.skip("needs the packages slurmctld, slurmd and munge")
    if os.geteuid() != 0 or run(*ISOLATED, "true").returncode != 0:
        pytest.skip("Slurm needs root, with the right to make namespaces")
    programs = {
        "doctor": [REPLIQ, "doctor", "--json"],
        "arguments": [*PRINT_ARGUMENTS, *ARGUMENTS],
        "killed": [BUILD / "bin/exits", "kill"],
    }
    # A short path, as it has sockets in it.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        script = []
        for way, launcher in WAYS.items():
            for name, program in programs.items():
                out = f"{folder}/{way}.{name}"
                options = ["--wait", "-n", 2, "-o", f"{out}.out", "-e", f"{out}.err"]
                words = ["env", f"LAUNCHER={launcher}", "sbatch", *options]
                words += [ROOT / "launch/job.sbatch", *program]
                script.append(f"({shlex.join(map(str, words))}; echo $? >{out}.status) &")
        script.append(surviving_job(f"{folder}/srun.survive"))
        script.append("wait")
        env = {"OMPI_MCA_mpi_yield_when_idle": "1", "OMPI_MCA_btl_tcp_if_include": "lo"}
        env["OMPI_MCA_oob_tcp_if_include"] = "lo"
        cluster = [*ISOLATED, ROOT / "tests/cluster/slurm.sh", folder]
        result = run(*cluster, "bash", "-c", "\n".join(script), env=env, cwd=folder)
        assert result.returncode == 0, result.stderr
        return {path.name: path.read_text() for path in Path(folder).glob("*.*.*")}


@pytest.mark.parametrize("way", WAYS)
def test_the_tasks_are_one_job(jobs, way):
    assert jobs[f"{way}.doctor.status"] == "0\n", jobs[f"{way}.doctor.err"]
    report = json.loads(jobs[f"{way}.doctor.out"])
    assert len(report["ranks"]) == 2
    assert report["transfers"][0]["transports"] == ["shared memory"]


@pytest.mark.parametrize("way", WAYS)
def test_arguments_arrive_unharmed(jobs, way):
    lines = jobs[f"{way}.arguments.out"].splitlines()
    assert list(map(json.loads, lines)) == [ARGUMENTS] * 2


@pytest.mark.parametrize("way", WAYS)
def test_a_killed_rank_fails_the_job_at_once(jobs, way):
    assert jobs[f"{way}.killed.status"] != "0\n"
    assert "timed out" not in jobs[f"{way}.killed.err"]


def test_a_job_with_survive_outlives_a_rank_and_replaces_it(jobs):
    assert jobs["srun.survive.status"] == "0\n", jobs["srun.survive.err"]
    assert "rank 0 has ended with status 137, and is replaced" in jobs["srun.survive.err"]
