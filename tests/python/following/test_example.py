import shutil
import signal
import sys

import pytest
import yaml
from conftest import ROOT, run, succeeded
from processes import Process

EXAMPLE = ROOT / "examples/09_followers.py"


def version_in(line):
    return int(line.split()[1].rstrip(":"))


def test_a_server_goes_on_generating_through_the_trainers_death_and_restart(start, tmp_path):
    def train(address):
        state = ["--checkpoint", tmp_path / "model.safetensors"]
        return start(Process, sys.executable, EXAMPLE, "train", address, *state)

    trainer = train("127.0.0.1:0")
    address = trainer.line().removeprefix("serving at ")
    server = start(Process, sys.executable, EXAMPLE, "generate", address, "--pause", 0.1)
    first = version_in(server.line())
    while version_in(server.line()) == first:
        pass
    trainer.end()
    before = version_in(server.line_with("(cut off)"))
    trainer = train(address)
    trainer.line_with("1 followers")
    while version_in(line := server.line()) <= before + 1:
        assert version_in(line) >= before
    assert (server.end(signal.SIGTERM), trainer.end(signal.SIGTERM)) == (0, 0)


def test_the_compose_file_agrees_with_the_example_and_its_image():
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose")
    config = ["docker-compose", "--file", ROOT / "docker/compose-followers.yaml", "config"]
    services = yaml.safe_load(succeeded(run(*config, env={"TOKEN_FILE": __file__})))["services"]
    trainer, server = services["trainer"]["command"], services["server"]["command"]
    assert ROOT / trainer[1] == ROOT / server[1] == EXAMPLE
    assert (trainer[2], server[2]) == ("train", "generate")
    assert server[3] == trainer[3].replace("0.0.0.0", "trainer")
    assert trainer[1] in (ROOT / services["trainer"]["build"]["dockerfile"]).read_text()
