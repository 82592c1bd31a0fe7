"""Jobs of plain processes that outlive lost ranks."""

import atexit
import os
import socket

from conftest import BUILD
from processes import Process, eventually

TRAINER = BUILD / "bin/surviving_trainer"
# launch/gpu-check.sh chooses a GPU.
DEVICES = os.environ.get("REPLIQ_DEVICES", "host")
_held_ports = []


def free_ports(count):
    """No other process can be given them, but a listener may share them."""
    for _ in range(count):
        _held_ports.append(holder := socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
    return [each.getsockname()[1] for each in _held_ports[-count:]]


@atexit.register
def _let_ports_go():
    for holder in _held_ports:
        holder.close()


def variables_of(ranks, doors=2):
    addresses = ",".join(f"127.0.0.1:{port}" for port in free_ports(doors))
    return {
        "REPLIQ_RENDEZVOUS": addresses,
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "REPLIQ_DEVICES": DEVICES,
    }


class Job:
    """Of tests/survive/trainer.cpp, or of a program that takes and prints the same.

    `command_of` gives the command for a seat.
    """

    def __init__(self, start, folder, ranks, doors=2, command_of=lambda _: [TRAINER], **variables):
        self._start, self._stop_file, self._command_of = start, folder / "stop", command_of
        self._variables = {**variables_of(ranks, doors), **variables}
        self.history = []
        self.ranks = [self._launch(rank) for rank in range(ranks)]

    def _launch(self, rank):
        seat = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        command = [*self._command_of(rank), self._stop_file]
        self.history.append(self._start(Process, *command, **self._variables, **seat))
        return self.history[-1]

    def replace(self, rank):
        self.ranks[rank].end()
        self.ranks[rank] = self._launch(rank)

    def wait_for_steps(self, ranks=None):
        """Until those have made a new step, in a group of just them."""
        processes = [self.ranks[rank] for rank in ranks or range(len(self.ranks))]
        seen = [len(process.log) for process in processes]

        def has_stepped(process, since):
            assert process.is_running(), "".join(process.log[-9:])
            words = [line.split() for line in process.log[since:][-20:]]
            return any(each[:1] == ["step"] and int(each[2]) == len(processes) for each in words)

        eventually(lambda: all(list(map(has_stepped, processes, seen))), 120)

    def finish(self):
        self._stop_file.touch()
        for process in self.ranks:
            assert process.end(None) == 0, "".join(process.log[-9:])

    def require_one_history(self):
        """It must be what a replay gives, with the same number of ranks at each step."""
        steps, last_words = {}, {}
        for process in self.history:
            lines = [line.split() for line in process.log if line.startswith(("step", "joined"))]
            for line, following in zip(lines, [*lines[1:], ["joined"]], strict=False):
                if line[0] == "joined":
                    continue
                number, *record = map(int, line[1:])
                if following[0] == "joined":
                    # The others may have run again the last step of a rank that they lost.
                    last_words[number] = record
                else:
                    assert steps.setdefault(number, record) == record, (
                        f"ranks differ in step {number}"
                    )
                    assert int(following[1]) == number + 1
        weights = [0] * 251
        steps = {**last_words, **steps}
        assert sorted(steps) == list(range(1, len(steps) + 1))
        for number, (ranks, total) in sorted(steps.items()):
            weights = [
                (3 * w + sum((w + 7 * rank + at) % 251 for rank in range(ranks))) % 8191
                for at, w in enumerate(weights)
            ]
            assert sum(weights) == total, f"step {number} is not that of the replay"
