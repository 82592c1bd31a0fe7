"""repliq-run --survive, and the example that it runs."""

import contextlib
import os
import random
import signal
import sys
from pathlib import Path

import pytest
from conftest import BUILD, ROOT, run, succeeded
from jobs import variables_of
from processes import Process

SURVIVE = [ROOT / "launch/run.sh", "--survive"]


def ranks_of(launcher):
    ranks = []
    for child in Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split():
        with contextlib.suppress(OSError):
            ranks += [int(child)] * Path(f"/proc/{child}/comm").read_text().startswith("example")
    return ranks


def test_fashion_mnist_reaches_84_percent_while_ranks_are_killed(start):
    if not Path("/usr/share/datasets/fashion-mnist").is_dir():
        pytest.skip("needs the package dataset-fashion-mnist")
    job = start(Process, *SURVIVE, "-n", 3, BUILD / "bin/example_05_survive", 4)
    job.line_with("3 ranks")
    chance, line = random.Random(1), ""
    for _ in range(3):
        os.kill(chance.choice(ranks_of(job)), signal.SIGKILL)
        while "3 ranks" not in (line := job.line()) and "accuracy" not in line:
            pass
        if "accuracy" in line or int(line.split()[1].rstrip(":")) > 1200:
            break
    assert job.has_logged("2 ranks")
    line = line if "accuracy" in line else job.line_with("accuracy")
    assert float(line.split()[-1].rstrip("%")) > 84
    assert job.end(None) == 0


JOB = [*SURVIVE, "-n", 3, sys.executable, ROOT / "tests/support/short_job.py"]
ONCE = "is_original and seat == '0' and full_steps == "


@pytest.mark.parametrize(
    ("action", "status", "message"),
    [
        ("", 0, ""),
        (ONCE + "1 and os.kill(os.getpid(), 9)", 0, "status 137, and is replaced"),
        (ONCE + "1 and sys.exit(0)", 0, "status 0, and is replaced"),
        (
            ONCE + "5 and (time.sleep(2), os.kill(os.getpid(), 9))",
            1,
            "rank 0 was lost as the job ended",
        ),
        (ONCE + "5 and (context.close(), sys.exit(7))", 7, ""),
        ("typo", 1, "NameError"),
    ],
)
def test_the_status_says_whether_the_job_has_finished(action, status, message):
    result = run(*JOB, action)
    assert result.returncode == status and message in result.stderr, result.stderr
    assert "search for the job" not in result.stderr


def test_a_rank_that_dies_before_the_job_has_begun_is_started_again(tmp_path):
    is_first = f"os.environ['RANK'] == '1' and os.system('mkdir {tmp_path}/x') == 0"
    succeeded(run(*JOB, "", f"{is_first} and os._exit(3)"))
    assert (
        run(*SURVIVE, "-n", 2, "sh", "-c", "[ $RANK = 0 ] && exec sleep 600; exit 5").returncode
        == 5
    )


def test_ranks_that_are_slow_to_say_that_they_are_members_outlive_the_first(tmp_path):
    script = """
    if [ $REPLIQ_REPLACEMENT = 1 ]; then touch "$0"; fi
    if [ ! -e "$0" ] && [ $RANK = 0 ]; then echo member >>"$REPLIQ_SEAT_FILE"; kill -9 $$; fi
    until [ -e "$0" ]; do sleep 0.01; done
    trap '' TERM; echo finished >>"$REPLIQ_SEAT_FILE"
    """
    result = run(*SURVIVE, "-n", 3, "sh", "-c", script, tmp_path / "replaced")
    assert "status 137, and is replaced" in result.stderr


def test_a_rank_that_stays_frozen_is_killed_once_the_job_has_finished():
    script = """
    echo member >>"$REPLIQ_SEAT_FILE"
    while [ $RANK = 1 ]; do kill -STOP $$; done
    echo finished >>"$REPLIQ_SEAT_FILE"
    """
    result = run(*SURVIVE, "-n", 3, "sh", "-c", script)
    assert result.returncode == 0 and "rank 1 has ended with status 137" in result.stderr


def test_a_rank_never_takes_back_what_it_has_told_the_launcher(tmp_path):
    seat = tmp_path / "seat"
    program = "import repliq; c = repliq.Context(survive=True, token='t'); c.regroup(); c.close()"
    variables = {**variables_of(1), "RANK": "0", "REPLIQ_SEAT_FILE": str(seat)}
    succeeded(run(sys.executable, "-c", program, env=variables))
    assert seat.read_text().split() == ["member", "member", "finished"]


def test_sigterm_ends_every_rank_and_replaces_none(start):
    job = start(Process, *SURVIVE, "-n", 2, "sh", "-c", "echo $$; exec sleep 600")
    os.kill(max(int(job.line()), int(job.line())), signal.SIGSTOP)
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
