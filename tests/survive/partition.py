"""Splits a job of four virtual hosts in two, so that packets vanish, and joins the halves again."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

from jobs import TRAINER, Job


def on_host(seat):
    return [os.environ["AGENT"], f"host{seat + 1}", "exec"]


def set_links(halves, action):
    """A host that takes a wrong hardware address for another's sends to nobody."""
    for pair in itertools.product(*halves):
        for here, there in (pair, pair[::-1]):
            entry = [f"10.77.0.{there + 1}", "lladdr", "02:00:00:00:00:99", "dev", "eth0"]
            subprocess.run([*on_host(here), "ip", "neighbor", action, *entry], check=True)


job = Job(
    lambda kind, *command, **variables: kind(*command, **variables),
    Path(sys.argv[1]),
    4,
    command_of=lambda seat: [*on_host(seat), TRAINER],
    REPLIQ_RENDEZVOUS="host1:7000,host2:7000",
    REPLIQ_HEARTBEAT_TIMEOUT="1s",
)
try:
    # The half with rank 0 goes on.
    for halves in [({0, 2}, {1, 3}), ({0, 1, 3}, {2})]:
        job.wait_for_steps()
        set_links(halves, "replace")
        job.wait_for_steps(halves[0])
        set_links(halves, "delete")
    job.wait_for_steps()
    job.finish()
    job.require_one_history()
finally:
    for process in job.history:
        process.end()
