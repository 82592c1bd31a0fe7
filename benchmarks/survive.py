"""What the loss of a rank costs three that train 25M parameters, with default options.

Without arguments it starts the ranks, kills and freezes them, and reads when their steps end.
"""

import os
import secrets
import signal
import socket
import statistics
import subprocess
import sys
import threading
import time

from results import CHECK_ONLY, report

RANKS, ROUNDS, STEPS = (3, 1, 2) if CHECK_ONLY else (3, 5, 6)
WIDTH, LAYERS, BATCH = (64 if CHECK_ONLY else 1443), 12, 32


def train(survives: bool) -> None:
    """Prints the time and the number of ranks at the end of each step."""
    import repliq.torch
    import torch

    context = repliq.Context(survive=survives)
    layers = (torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
    model = repliq.torch.DataParallel(context, torch.nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def work() -> None:
        optimizer.zero_grad()
        model(torch.rand(BATCH, WIDTH)).square().mean().backward()
        optimizer.step()
        print(time.monotonic(), context.ranks, flush=True)

    while not survives:
        work()
    for step in repliq.torch.steps(model, optimizer, 10**9):
        with step:
            work()


class Rank:
    def __init__(self, variables: dict[str, str], mode: str) -> None:
        self.process = subprocess.Popen(
            [sys.executable, __file__, mode], env=variables, stdout=subprocess.PIPE, text=True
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
        return statistics.median(end - start for start, end in zip(ends, ends[1:], strict=False))

    def end(self) -> None:
        self.process.kill()
        self.process.wait()


class Job:
    def __init__(self, mode: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        self._mode = mode
        self._variables = os.environ | {
            "REPLIQ_RENDEZVOUS": address,
            "REPLIQ_TOKEN": secrets.token_hex(),
            "REPLIQ_LOG_LEVEL": "off",
            "WORLD_SIZE": str(RANKS),
        }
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


def lose_and_replace(
    job: Job, victim: int, how: signal.Signals, phase: float
) -> tuple[float, float, float]:
    """Returns the times of an ordinary step, from a loss to the next step, and of a join's step."""
    witness = job.ranks[victim - 1]
    step = witness.step_time(RANKS)
    time.sleep(phase * step)
    job.ranks[victim].process.send_signal(how)
    start = time.monotonic()
    recovery = witness.wait_for(RANKS - 1)[1] - start
    job.ranks[victim].end()
    job.ranks[victim] = job.start(victim)
    before, after = witness.wait_for(RANKS)
    return step, recovery, after - before


def main() -> None:
    def median(values: list[float]) -> float:
        return 1e3 * statistics.median(values)

    plain = []
    for _ in range(1 if CHECK_ONLY else 2):
        with Job("plain") as job:
            plain += [job.ranks[0].step_time(RANKS) for _ in range(ROUNDS // 2 + 1)]
    with Job("survive") as job:
        kills = [
            lose_and_replace(job, n % RANKS, signal.SIGKILL, n / ROUNDS) for n in range(ROUNDS)
        ]
        freeze = lose_and_replace(job, 1, signal.SIGSTOP, 0.5)
    step, recovery, joining = (median(list(each)) for each in zip(*kills, strict=True))
    report(
        "survive.kill",
        {"repliq": recovery, "two ordinary steps": 2 * step},
        "to the next step's end",
    )
    report(
        "survive.freeze",
        {"repliq": 1e3 * freeze[1], "4 s and two steps": 4e3 + 2 * step},
        "the same",
    )
    report(
        "survive.join",
        {"repliq": joining, "an ordinary step": step},
        "the step that takes a newcomer in",
    )
    report("survive.overhead", {"repliq": step, "without survive": median(plain)}, "a step")


if __name__ == "__main__":
    train(sys.argv[1] == "survive") if len(sys.argv) > 1 else main()
