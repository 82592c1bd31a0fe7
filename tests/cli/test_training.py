import gzip
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from conftest import BUILD, DEFAULTS, QUIET_MPIRUN, on_ranks, on_request, succeeded
from safetensors.numpy import load_file

TRAINER = BUILD / "bin/example_05_training"
DATASET = Path("/usr/share/datasets/fashion-mnist")

pytestmark = pytest.mark.skipif(not DATASET.is_dir(), reason="needs dataset-fashion-mnist")


def train(ranks, *flags):
    return succeeded(on_ranks(ranks, TRAINER, *flags))


def assert_close(first, second):
    first, second = load_file(first), load_file(second)
    assert first.keys() == second.keys()
    for name, values in first.items():
        np.testing.assert_allclose(second[name], values, atol=2e-5, err_msg=name)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (4, []),
        pytest.param(2, ["--devices", "host:2"], marks=on_request),
        (2, ["--average-every", 8]),
    ],
)
def test_reaches_84_percent_in_three_epochs(ranks, flags):
    accuracies = re.findall(r"test accuracy ([\d.]+)%", train(ranks, *flags))
    assert len(accuracies) == 3
    assert float(accuracies[-1]) >= 84


def test_any_layout_and_any_restart_agree_with_one_rank(tmp_path):
    train(1, "--steps", 20, "--checkpoint", tmp_path / "one")
    train(4, "--steps", 20, "--checkpoint", tmp_path / "four")
    assert_close(tmp_path / "one", tmp_path / "four")

    train(3, "--steps", 7, "--checkpoint", tmp_path / "resumed")
    output = train(2, "--steps", 20, "--checkpoint", tmp_path / "resumed", "--devices", "host:3")
    assert "resuming after step 7" in output
    assert_close(tmp_path / "one", tmp_path / "resumed")


def test_resumes_exactly_after_kills_among_constant_saves(tmp_path):
    checkpoint = tmp_path / "killed"
    command = [*QUIET_MPIRUN, "-np", "2", TRAINER, "--checkpoint", checkpoint]
    step = 0
    for delay in (0, 0.003, 0.007):
        with subprocess.Popen([*command, "--save-every", "1"], env=os.environ | DEFAULTS) as job:
            give_up = time.monotonic() + 60
            while not checkpoint.exists() or load_file(checkpoint)["step"] <= step:
                assert job.poll() is None and time.monotonic() < give_up
                time.sleep(0.01)
            time.sleep(delay)
            for rank in Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split():
                os.kill(int(rank), signal.SIGKILL)
            assert job.wait(60) != 0
        step = int(load_file(checkpoint)["step"])

    output = train(2, "--checkpoint", checkpoint, "--steps", step + 5)
    assert f"resuming after step {step}" in output
    train(2, "--checkpoint", tmp_path / "whole", "--steps", step + 5)
    assert checkpoint.read_bytes() == (tmp_path / "whole").read_bytes()


def test_names_a_dataset_that_is_missing_or_cut_short(tmp_path):
    images = tmp_path / "train-images-idx3-ubyte"
    assert f"cannot open {images}" in on_ranks(1, TRAINER, "--data", tmp_path).stderr
    with gzip.open(DATASET / f"{images.name}.gz") as whole:
        images.write_bytes(whole.read(100_000))
    assert f"{images} is damaged" in on_ranks(1, TRAINER, "--data", tmp_path).stderr
    assert on_ranks(1, TRAINER, "--average-every", 0).returncode == 2
