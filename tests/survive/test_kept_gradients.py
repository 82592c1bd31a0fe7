"""Gradients outside the optimizers, and references to gradients, outlive a loss and a join."""

import sys

import gradient_trainer
import pytest
import torch
from jobs import DEVICES, variables_of
from processes import Process


@pytest.mark.parametrize("fatal_step", ["0", "10"])
def test_a_job_that_handles_its_gradients_by_hand_ends_as_a_plain_loop_does(
    start, tmp_path, fatal_step
):
    command = [sys.executable, gradient_trainer.__file__, tmp_path, fatal_step]
    variables = variables_of(3)
    ranks = [start(Process, *command, **variables, RANK=rank) for rank in "012"]
    ranks[2].line_with("dying")
    ranks[2] = start(Process, *command, **variables, RANK="2")
    for process in ranks:
        assert process.end(None) == 0, "".join(process.log)
        steps, values, addresses = torch.load(tmp_path / f"{process.pid}.pt")
        plain = gradient_trainer.Training("cpu" if DEVICES == "host" else "cuda")
        for number in range(steps):
            plain.step(plain.module, number)
        torch.testing.assert_close(values, plain.values(), rtol=1e-10, atol=0)
        assert len(addresses) == 1  # A CUDA graph of the optimizer's step would read them there.
