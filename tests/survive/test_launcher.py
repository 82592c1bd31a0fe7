"""repliq-run --survive, and the example that it runs."""

import os
import random
import signal
from pathlib import Path

import pytest
from conftest import BUILD, ROOT, run
from processes import Process

SURVIVE = [ROOT / "launch/run.sh", "--survive"]


def children_of(process):
    return Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()


def test_fashion_mnist_reaches_84_percent_while_ranks_are_killed(start):
    if not Path("/usr/share/datasets/fashion-mnist").is_dir():
        pytest.skip("needs the package dataset-fashion-mnist")
    job = start(Process, *SURVIVE, "-n", 3, BUILD / "bin/example_05_survive", 4)
    job.line_with("3 ranks")
    chance, line = random.Random(1), ""
    for _ in range(3):
        os.kill(int(chance.choice(children_of(job))), signal.SIGKILL)
        while "3 ranks" not in (line := job.line()) and "accuracy" not in line:
            pass
        if "accuracy" in line:
            break
    assert job.has_logged("2 ranks")
    line = line if "accuracy" in line else job.line_with("accuracy")
    assert float(line.split()[-1].rstrip("%")) > 84
    assert job.end(None) == 0


# In each, rank 0 runs until rank 1 has made the file $0.
KILLED_ONCE = '[ $REPLIQ_REPLACEMENT = 1 ] || kill -9 $$; touch "$0"'
ALWAYS_FAILING = 'echo >>"$0.starts"; [ $(wc -l <"$0.starts") != 3 ] || touch "$0"; exit 5'


@pytest.mark.parametrize(
    ("script", "status", "starts"),
    [('touch "$0"', 0, 2), (KILLED_ONCE, 0, 3), (ALWAYS_FAILING, 5, 4)],
)
def test_the_status_is_that_of_ranks_which_failed_by_themselves(tmp_path, script, status, starts):
    wait = 'until [ -e "$0" ]; do sleep 0.02; done'
    script = f"echo $WORLD_SIZE; if [ $RANK = 0 ]; then {wait}; else {script}; fi"
    result = run(*SURVIVE, "-n", 2, "sh", "-c", script, tmp_path / "done")
    assert (result.returncode, result.stdout.split()) == (status, ["2"] * starts), result.stderr


def test_sigterm_ends_every_rank_and_replaces_none(start):
    job = start(Process, *SURVIVE, "-n", 2, "sh", "-c", "echo here; exec sleep 600")
    assert [job.line(), job.line()] == ["here", "here"]
    assert job.end(signal.SIGTERM) == 128 + signal.SIGTERM
    assert not job.has_logged("replaced")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--nodes", 2, "true"], "needs REPLIQ_RENDEZVOUS"),
        (["--node", 1, "true"], "no node 1 among 1"),
        (["-n", 0, "true"], "needs a positive number"),
        (["no such program"], "there is no program"),
    ],
)
def test_a_mistake_is_named(arguments, cause):
    result = run(*SURVIVE, *arguments)
    assert result.returncode != 0 and cause in result.stderr
