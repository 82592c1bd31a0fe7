"""Processes that a test talks to, a line at a time, and that it may freeze or kill."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import uuid

from conftest import DEFAULTS

TOKEN = "the tests' token"

ANSWER = "answer:"
# Runs each line that it is sent, and answers with its value or its error.
INTERPRETER = """
import json, os, sys, numpy as np, repliq
full = lambda value, size=1 << 20: np.full(size, value, np.float32)
values = lambda array: np.unique(np.asarray(array)).tolist()
for line in sys.stdin:
    try:
        *steps, last = json.loads(line).split("; ")
        exec("\\n".join(steps))
        print("answer:", json.dumps([eval(last), None], default=str), flush=True)
    except Exception as error:
        print("answer:", json.dumps([None, f"{type(error).__name__}: {error}"]), flush=True)
"""


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return result


class Process:
    def __init__(self, *command, **variables):
        if "NCCL_HOSTID" in os.environ:  # NCCL lets ranks share a GPU only from different hosts.
            variables["NCCL_HOSTID"] = uuid.uuid4().hex
        self._popen = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, **DEFAULTS, "REPLIQ_TOKEN": TOKEN, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.pid = self._popen.pid
        self.log = []
        self._lines = queue.Queue()
        self._readers = [
            threading.Thread(target=lambda pipe, take: [*map(take, pipe), take("")], args=each)
            for each in [
                (self._popen.stdout, self._take_output),
                (self._popen.stderr, self.log.append),
            ]
        ]
        for reader in self._readers:
            reader.start()

    def _take_output(self, line):
        self.log.append(line)
        self._lines.put(line)

    def line(self):
        line = self._lines.get(timeout=280)
        assert line, f"it has ended: {''.join(self.log)}"
        return line.rstrip("\n")

    def line_with(self, text):
        while text not in (line := self.line()):
            pass
        return line

    def has_logged(self, text):
        return text in "".join(self.log)

    def tell(self, line):
        print(line, file=self._popen.stdin, flush=True)

    def is_running(self):
        return self._popen.poll() is None

    def freeze(self):
        """Its threads run on for a while after the signal, so this waits until all have stopped."""
        self._popen.send_signal(signal.SIGSTOP)
        if self._popen.returncode is None:
            os.waitid(os.P_PID, self._popen.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self):
        self._popen.send_signal(signal.SIGCONT)

    def end(self, by=signal.SIGKILL):
        """Returns its status. Without a signal, it gets the end of its input."""
        self._popen.stdin.close()
        if by is not None:
            self._popen.send_signal(by)
        status = self._popen.wait(timeout=100)
        for reader in self._readers:
            reader.join()
        return status


class Python(Process):
    def __init__(self, executable=sys.executable, **variables):
        super().__init__(executable, "-c", INTERPRETER, **variables)

    def ask(self, code):
        self.tell(json.dumps(code))

    def _answer(self):
        return json.loads(self.line_with(ANSWER).partition(ANSWER)[2])

    def value(self):
        value, error = self._answer()
        assert error is None, error
        return value

    def __call__(self, code):
        self.ask(code)
        return self.value()

    def error_of(self, code):
        self.ask(code)
        return self._answer()[1]


def on_all(processes, code):
    """For a collective call."""
    for process in processes:
        process.ask(code)
    return [process.value() for process in processes]
