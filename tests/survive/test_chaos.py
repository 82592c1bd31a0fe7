"""Real processes are killed, frozen and replaced while they train."""

import contextlib
import os
import random
import sys
import time
from pathlib import Path

import pytest
from conftest import on_hosts, succeeded
from jobs import Job
from processes import eventually

KILLS = int(os.environ.get("KILLS") or (200 if os.environ.get("EVERY_TEST") else 16))


def holdings(process):
    folder = Path(f"/proc/{process.pid}")
    status = dict(line.split(":") for line in (folder / "status").read_text().splitlines())
    return {
        "descriptors": len(list((folder / "fd").iterdir())),
        "threads": int(status["Threads"]),
        "megabytes": int(status["VmRSS"].split()[0]) // 1024,
    }


@pytest.mark.timeout(240 + 10 * KILLS)
@pytest.mark.parametrize("on_gpus", [False, True])
def test_kills_at_random_moments_leave_one_history_and_leak_nothing(
    start, tmp_path, request, on_gpus
):
    variables = request.getfixturevalue("simulator") | {"SIM_TEARDOWN_MS": "100"} if on_gpus else {}
    job = Job(start, tmp_path, 4 if on_gpus else 5, **variables)
    chance, seats = random.Random(KILLS), list(range(len(job.ranks)))
    kills, spared, before = 0, None, None
    while kills < KILLS:
        job.wait_for_steps()
        if kills >= KILLS // 3 and spared is None:
            spared = job.ranks[seats.pop(chance.randrange(len(seats)))]
            before = holdings(spared)
        # A second kill falls in the regroup for the first, or takes a newcomer as it joins.
        victims = chance.sample(seats, (len(job.ranks) - 1) // 2)
        for victim in chance.choices(victims, k=chance.randint(1, 3)):
            time.sleep(chance.random() ** 3 * 0.1)
            job.replace(victim)
            kills += 1
    job.wait_for_steps()
    slack = {"descriptors": 40, "threads": 6, "megabytes": 40}

    def excess():
        now = holdings(spared)
        return {key: (before[key], now[key]) for key in now if now[key] > before[key] + slack[key]}

    with contextlib.suppress(AssertionError):
        eventually(lambda: not excess(), 20)
    assert not excess()
    job.finish()
    job.require_one_history()


@pytest.mark.timeout(240 + 10 * KILLS)
def test_kills_in_the_calls_of_stores_tear_no_version_and_no_checkpoint(start, tmp_path):
    command = [sys.executable, Path(__file__).with_name("store_worker.py")]
    job, chance = Job(start, tmp_path, 3, command_of=lambda _: command), random.Random(KILLS)
    for _ in range(KILLS):
        job.wait_for_steps()
        time.sleep(chance.random() * 0.1)
        job.replace(chance.randrange(3))
    job.wait_for_steps()
    job.finish()


def test_a_partition_leaves_one_job_which_the_others_join_when_it_heals(tmp_path):
    script, tests = Path(__file__).with_name("partition.py"), Path(__file__).parents[1]
    variables = {"PYTHONPATH": f"{tests}:{tests}/support"}
    succeeded(on_hosts(4, 0, sys.executable, script, tmp_path, env=variables))


@pytest.mark.parametrize(("frozen", "on_gpus"), [(0, False), (2, False), (1, True)])
def test_a_frozen_rank_is_voted_out_and_comes_back_as_a_newcomer(
    start, tmp_path, request, frozen, on_gpus
):
    variables = request.getfixturevalue("simulator") if on_gpus else {}
    job = Job(start, tmp_path, 4, **variables, REPLIQ_HEARTBEAT_TIMEOUT="1s")
    for _ in range(2):
        job.wait_for_steps()
        job.ranks[frozen].freeze()
        job.wait_for_steps({0, 1, 2, 3} - {frozen})
        job.ranks[frozen].thaw()
    job.wait_for_steps()
    assert job.ranks[frozen].has_logged("the job has gone on without")
    job.finish()
    job.require_one_history()


def test_a_job_that_is_frozen_as_a_whole_or_in_its_majority_loses_nothing(start, tmp_path):
    job = Job(start, tmp_path, 3, REPLIQ_HEARTBEAT_TIMEOUT="1s")
    for frozen in (job.ranks, job.ranks[1:]):
        job.wait_for_steps()
        for process in frozen:
            process.freeze()
        time.sleep(1.5)
        for process in frozen:
            process.thaw()
    job.wait_for_steps()
    job.finish()
    job.require_one_history()


def test_newcomers_find_the_job_at_one_address_after_every_first_rank_has_gone(start, tmp_path):
    job = Job(start, tmp_path, 3, doors=1)
    for rank in (0, 1, 2, 0):
        job.wait_for_steps()
        job.replace(rank)
    job.wait_for_steps()
    job.finish()
    job.require_one_history()


def test_a_minority_gets_an_error(start, tmp_path):
    job = Job(start, tmp_path, 3)
    job.wait_for_steps()
    for process in job.ranks[:2]:
        process.freeze()
    for process in job.ranks[:2]:
        process.end()
    assert job.ranks[2].end(None) == 1
    assert job.ranks[2].has_logged(
        "no majority to go on with: of the job's 3, too many have gone: ranks 0"
    )


def threads_outside_the_pool(process):
    count = 0
    for name in Path(f"/proc/{process.pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # It has just ended.
            count += name.read_text() != "repliq-pool\n"
    return count


def test_no_role_gives_a_rank_threads_for_each_core(start, tmp_path):
    job = Job(start, tmp_path, 3)
    job.wait_for_steps()
    job.replace(2)
    job.wait_for_steps()
    for process in job.ranks:
        eventually(lambda process=process: threads_outside_the_pool(process) <= 5, 20)
    job.finish()
