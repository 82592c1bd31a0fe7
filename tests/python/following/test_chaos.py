"""Commits go on while followers, and now and then the server, are killed, frozen and restarted."""

import itertools
import json
import random
import sys
import time
from pathlib import Path

import pytest
from conftest import on_request
from processes import Process, eventually

MEMBER = [sys.executable, Path(__file__).with_name("chaos_member.py")]
FOLLOWERS = 5


def report_of(process, order="report"):
    process.tell(order)
    return json.loads(process.line())


@pytest.mark.parametrize(
    "seconds", [12, pytest.param(600, marks=[on_request, pytest.mark.timeout(900)])]
)
def test_no_read_is_torn_nothing_leaks_and_the_writer_goes_on(start, seconds):
    choose, seeds = random.Random(seconds), itertools.count()
    writer = start(Process, *MEMBER, "write", "127.0.0.1:0", 1)
    address = writer.line()
    bare = report_of(writer)
    followers = [start(Process, *MEMBER, "follow", address, next(seeds)) for _ in range(FOLLOWERS)]
    faults, longest = {}, 0
    began = time.monotonic()
    while (elapsed := time.monotonic() - began) < seconds:
        time.sleep(choose.random() * 0.6)
        for follower in followers:
            assert follower.is_running(), "".join(follower.log)
        victim = choose.randrange(FOLLOWERS)
        fault = choose.choices(["kill", "freeze", "thaw", "restart"], [8, 8, 16, 1])[0]
        # The last server lasts for half of the run, so that a leak of its own would add up.
        if fault == "restart" and elapsed > seconds / 2:
            continue
        faults[fault] = faults.get(fault, 0) + 1
        if fault == "kill":
            followers[victim].end()
            followers[victim] = start(Process, *MEMBER, "follow", address, next(seeds))
        elif fault == "restart":
            last = report_of(writer)
            longest = max(longest, last["longest_commit"])
            writer.end()
            writer = start(Process, *MEMBER, "write", address, last["stamp"] + 1000)
            writer.line()
        else:
            getattr(followers[victim], fault)()

    for follower in followers:
        follower.freeze()
    stamp = report_of(writer)["stamp"]
    eventually(lambda: report_of(writer)["stamp"] > stamp + 20)
    for follower in followers:
        follower.thaw()
    last = report_of(writer, "pause")
    for follower in followers:
        eventually(lambda each=follower: report_of(each)["stamp"] == last["stamp"])
        reads = report_of(follower)["reads"]
        eventually(lambda each=follower, before=reads: report_of(each)["reads"] > before + 5)
    ends = [report_of(follower) for follower in followers]
    for follower in followers:
        follower.end()
    eventually(lambda: report_of(writer, "pause")["followers"] == 0)
    eventually(lambda: report_of(writer, "pause")["descriptors"] == bare["descriptors"])
    end = report_of(writer, "pause")
    print(faults, f"longest commit {max(longest, end['longest_commit']):.3f} s", bare, end, ends)
    assert end["pinned"] == 0
    # The model has 5 MB. The rest is the allocators' caches, and the codes that relays keep.
    assert end["memory"] < bare["memory"] + (300 << 20)
    assert all(each["memory"] < 300 << 20 and each["descriptors"] < 64 for each in ends)
