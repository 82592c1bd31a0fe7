"""repliq serve, fetch and status."""

import json
import os
import re
import signal

import pytest
import safetensors.numpy
from checkpoints import random_file
from conftest import REPLIQ, only_message, run, succeeded
from numpy import float32, full
from processes import TOKEN, Process, eventually

WITH_TOKEN = {"REPLIQ_TOKEN": TOKEN}


def serve(start, *arguments):
    server = start(Process, REPLIQ, "serve", *arguments)
    return server, server.line().split(" at ")[1]


def saved_values(path):
    return {name: float(array[0]) for name, array in safetensors.numpy.load_file(path).items()}


def write(path, **values):
    """In place, as most programs do."""
    path.write_bytes(
        safetensors.numpy.save({n: full(20000, v, float32) for n, v in values.items()})
    )


def test_fetch_saves_what_is_served_and_status_counts_it(start, tmp_path):
    model, copy = tmp_path / "model.safetensors", tmp_path / "a copy.safetensors"
    model.write_bytes(random_file({"w": ("F32", [999, 1000]), "b": ("I8", [7])}, {"step": "5"}))
    server, address = serve(start, model, "--name", 'a "name"')
    assert "saved version 1, 2 arrays" in succeeded(
        run(REPLIQ, "fetch", address, "--save", copy, env=WITH_TOKEN)
    )
    with safetensors.safe_open(copy, "np") as saved, safetensors.safe_open(model, "np") as original:
        assert saved.metadata() == {"step": "5"} and saved.keys() == original.keys()
        assert all(saved.get_tensor(n).tobytes() == original.get_tensor(n).tobytes() for n in "wb")

    follower = start(Process, REPLIQ, "fetch", address, "--save", copy, "--follow")
    follower.line()

    def status(*flags):
        return succeeded(run(REPLIQ, "status", address, *flags, env=WITH_TOKEN))

    eventually(
        lambda: [f["fetched_version"] for f in json.loads(status("--json"))["followers"]] == [1]
    )
    figures = json.loads(status("--json"))
    assert (figures["store"], figures["version"], figures["bytes"]) == ('a "name"', 1, 3996007)
    assert re.search(rf":{follower.pid} +1 +0 +1 +3\.8 MiB +3\.8 MiB +0 B +[\d.]+ s ago", status())
    metrics = status("--prometheus")
    assert 'repliq_followers{store="a \\"name\\""} 1\n' in metrics
    assert all(
        re.fullmatch(r"# (HELP|TYPE) \w+ .+|\w+\{.+\} [\d.e-]+", line)
        for line in metrics.splitlines()
    )
    assert (follower.end(signal.SIGTERM), server.end(signal.SIGTERM)) == (0, 0)


def test_watch_publishes_only_whole_checkpoints(start, tmp_path):
    (folder := tmp_path / "model").mkdir()
    copy, shards = tmp_path / "copy.safetensors", [folder / f"{n}.safetensors" for n in "ab"]
    server = start(Process, REPLIQ, "serve", folder, "--watch", "--settle", 0)
    eventually(lambda: server.has_logged("waiting for a whole checkpoint"))
    index = {"weight_map": {shard.stem: shard.name for shard in shards}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    write(shards[0], a=1)
    write(shards[1], b=1)
    address = server.line().split(" at ")[1]
    follower = start(Process, REPLIQ, "fetch", address, "--save", copy, "--follow")
    assert "version 1" in follower.line() and saved_values(copy) == {"a": 1, "b": 1}

    write(shards[0], a=2)
    eventually(lambda: server.has_logged("b.safetensors is not"))
    whole = safetensors.numpy.save({"b": full(20000, 2, float32)})
    with open(shards[1], "wb", buffering=0) as file:
        file.write(whole[:-40000])
        os.truncate(shards[1], len(whole))  # As a download that takes its room first.
        eventually(lambda: server.has_logged("is open for writing"))
        file.write(whole[-40000:])
    assert "version 2" in follower.line() and saved_values(copy) == {"a": 2, "b": 2}
    assert safetensors.numpy.load_file(copy)["b"].min() == 2

    assert server.end(signal.SIGTERM) == 0
    write(shards[1], b=3)
    serve(start, folder, "--listen", address)
    assert "version 3" in follower.line() and saved_values(copy) == {"a": 2, "b": 3}


def test_watch_that_starts_in_the_middle_of_a_save_waits_for_its_end(start, tmp_path):
    index, shards = (
        tmp_path / "model.safetensors.index.json",
        [tmp_path / f"{n}.safetensors" for n in "ab"],
    )
    index.write_text(json.dumps({"weight_map": {shard.stem: shard.name for shard in shards}}))
    write(shards[0], a=2)
    write(shards[1], b=1)
    for age, path in enumerate([shards[0], index, shards[1]]):
        os.utime(path, (1000 - age, 1000 - age))
    server = start(Process, REPLIQ, "serve", tmp_path, "--watch", "--settle", 0)
    eventually(lambda: server.has_logged("touch the index"))
    write(shards[1], b=2)
    index.touch()
    copy = tmp_path / "copy"
    succeeded(run(REPLIQ, "fetch", server.line().split(" at ")[1], "--save", copy, env=WITH_TOKEN))
    assert saved_values(copy) == {"a": 2, "b": 2}
    assert server.end(signal.SIGTERM) == 0 and not server.has_logged("[error]")


def test_what_is_wrong_is_named(start, small_model, tmp_path):
    assert "openssl rand" in only_message(run(REPLIQ, "serve", small_model), 2)
    assert "cannot open" in only_message(run(REPLIQ, "serve", tmp_path / "none", env=WITH_TOKEN))
    waiting = [REPLIQ, "serve", tmp_path / "none", "--watch", "--listen", 7000]
    assert "not HOST:PORT" in only_message(run(*waiting, env=WITH_TOKEN), 2)
    server, address = serve(start, small_model)
    fetch = [REPLIQ, "fetch", address, "--save", tmp_path / "copy", "--timeout", 1]
    for command in [fetch, [REPLIQ, "status", address]]:
        assert "needs" in only_message(run(*command), 2)
        assert "another token" in only_message(run(*command, env={"REPLIQ_TOKEN": "wrong"}))
    again = run(REPLIQ, "serve", small_model, "--listen", address, env=WITH_TOKEN)
    assert "already in use" in only_message(again)
    server.end()
    assert "Connection refused" in only_message(run(REPLIQ, "status", address, env=WITH_TOKEN))
    assert "timed out" in only_message(run(*fetch, env=WITH_TOKEN))
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize(("flags", "status"), [(["--follow"], 0), ([], 1)])
def test_a_fetch_that_waits_for_its_server_ends_on_sigterm(start, tmp_path, flags, status):
    follower = start(Process, REPLIQ, "fetch", "127.0.0.1:1", "--save", tmp_path / "copy", *flags)
    eventually(lambda: follower.has_logged("cannot reach the server"))
    assert follower.end(signal.SIGTERM) == status
