"""What the loss of a rank costs three that train 25M parameters, against torchft.

It starts the ranks, kills and freezes them, and reads when their steps end. torchft listens on
every interface, so run this in a network namespace. With the argument "hosts", each rank runs on a
host of launch/virtual-hosts.sh.
"""

import itertools
import os
import secrets
import shlex
import signal
import socket
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

from results import CHECK_ONLY, report

RANKS, ROUNDS, STEPS, COMPARED_STEPS = (3, 1, 2, 2) if CHECK_ONLY else (3, 15, 6, 400)
ON_HOSTS = sys.argv[1:] == ["hosts"]
TUNING = ["--heartbeat_timeout_ms", "500", "--quorum_tick_ms", "10"]


class Rank:
    def __init__(self, variables: dict[str, str], mode: str) -> None:
        script, host = Path(__file__).with_name("survive_ranks.py"), int(variables["RANK"]) + 1
        command = [sys.executable, str(script), mode]
        self.process = subprocess.Popen(
            [os.environ["AGENT"], f"host{host}", "exec", shlex.join(command)]
            if ON_HOSTS
            else command,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if "torchft" in mode else None,
            text=True,
        )
        self.steps: list[tuple[float, int]] = []
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        for line in self.process.stdout or ():
            end, ranks = line.split()
            self.steps.append((float(end), int(ranks)))

    def wait_for(self, ranks: int, count: int = 1) -> list[float]:
        """Returns the ends of its next `count` steps with that many ranks, after the end before."""
        seen = len(self.steps)
        while (
            len(found := [at for at in range(seen, len(self.steps)) if self.steps[at][1] == ranks])
            < count
        ):
            if self.process.poll() is not None:
                sys.exit("a rank has ended by itself")
            time.sleep(0.01)
        return [self.steps[at][0] for at in [max(found[0] - 1, 0), *found[:count]]]

    def step_time(self, ranks: int) -> float:
        ends = self.wait_for(ranks, STEPS + 2)[2:]
        return statistics.median(end - start for start, end in itertools.pairwise(ends))

    def end(self) -> None:
        self.process.kill()
        self.process.wait()


class Job:
    def __init__(self, mode: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"{'10.77.0.1' if ON_HOSTS else '127.0.0.1'}:{free.getsockname()[1]}"
        self._mode = mode
        self._variables = os.environ | {
            "REPLIQ_RENDEZVOUS": address,
            "REPLIQ_TOKEN": secrets.token_hex(),
            "REPLIQ_LOG_LEVEL": "off",
            "WORLD_SIZE": str(RANKS),
            "TORCHFT_LIGHTHOUSE": f"http://{address}",
        }
        self._lighthouse = None
        if "torchft" in mode:
            command = ["torchft_lighthouse", "--min_replicas", "2", "--bind", address]
            self._lighthouse = subprocess.Popen(
                command + TUNING * ("tuned" in mode), stderr=subprocess.DEVNULL
            )
        self.ranks = [self.start(rank) for rank in range(RANKS)]

    def start(self, rank: int) -> Rank:
        return Rank(self._variables | {"RANK": str(rank)}, self._mode)

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        for rank in self.ranks:
            rank.process.send_signal(signal.SIGSTOP)
        for rank in self.ranks:
            rank.end()
        if self._lighthouse is not None:
            self._lighthouse.kill()
            self._lighthouse.wait()


def lose_and_replace(
    job: Job, victim: int, how: signal.Signals, phase: float
) -> tuple[float, float, float]:
    """Returns an ordinary step's time, that from a loss to the next step, and a join's delay."""
    witness = job.ranks[victim - 1]
    step = witness.step_time(RANKS)
    time.sleep(phase * step)
    job.ranks[victim].process.send_signal(how)
    start = time.monotonic()
    recovery = witness.wait_for(RANKS - 1)[1] - start
    job.ranks[victim].end()
    job.ranks[victim] = job.start(victim)
    seen = len(witness.steps)
    witness.wait_for(RANKS, 2)
    ends = [end for end, _ in witness.steps[seen - 1 :]]
    return step, recovery, max(end - start for start, end in itertools.pairwise(ends)) - step


def kill_in_turn(job: Job, rounds: int) -> list[float]:
    """The medians of what lose_and_replace returns, in milliseconds."""
    kills = [lose_and_replace(job, n % RANKS, signal.SIGKILL, n / rounds) for n in range(rounds)]
    return [1e3 * statistics.median(each) for each in zip(*kills, strict=True)]


def compare_steps(case: str, mode: str) -> None:
    with Job(mode) as job:
        job.ranks[0].wait_for(0, COMPARED_STEPS)
        pairs = list(itertools.pairwise(job.ranks[0].steps[2:]))
        guarded, plain = (
            1e3
            * statistics.median(end - start for (start, _), (end, ranks) in pairs if ranks == size)
            for size in (RANKS, 0)
        )
    report(case, {"repliq": guarded, "without survive": plain}, "steps of each, in turn")


def on_one_host() -> None:
    with Job("repliq") as job:
        step, recovery, delay = kill_in_turn(job, ROUNDS)
        thaw = 1e3 * lose_and_replace(job, 1, signal.SIGSTOP, 0.5)[1]
    recoveries, delays = {"repliq": recovery}, {"repliq": delay}
    for mode in [] if CHECK_ONLY else ["torchft, tuned", "torchft"]:
        with Job(mode) as job:
            _, recoveries[mode], delays[mode] = kill_in_turn(job, ROUNDS)

    report("survive.kill", recoveries, "to the end of the next step")
    report("survive.kill.steps", {"repliq": recovery, "two ordinary steps": 2 * step}, "the same")
    report("survive.freeze", {"repliq": thaw, "4 s and two steps": 4e3 + 2 * step}, "the same")
    report("survive.join", delays, "the longest step around a join, less an ordinary one")
    compare_steps("survive.overhead", "both")
    compare_steps("survive.overhead.saved", "both, saves")


def on_hosts() -> None:
    for case, kind in [("survive.join.3hosts", ""), ("survive.join.frozen.3hosts", ", frozen")]:
        delays = {}
        for mode in ["repliq"] if CHECK_ONLY else ["repliq", "torchft, tuned", "torchft"]:
            with Job(mode + kind) as job:
                delays[mode] = kill_in_turn(job, min(ROUNDS, 5))[2]
        report(case, delays, "the longest step around a join, less an ordinary one")


on_hosts() if ON_HOSTS else on_one_host()
