"""Followers on hosts of their own."""

import json
import sys

import numpy as np
import safetensors.numpy
from conftest import REPLIQ, on_hosts, succeeded

# One follower after another, and then the server's status. All end with their hosts.
FOLLOW = """
    export REPLIQ_TOKEN=secret REPLIQ_DELTAS=off
    "$0" serve "$1" --listen host1:7000 >/dev/null &
    for host in $HOSTS; do
      $AGENT $host "$0" fetch host1:7000 --save "$1.$host" --follow >"$1.$host.log" &
      until [ -s "$1.$host.log" ]; do sleep 0.05; done
    done
    until "$0" status host1:7000 --json >"$1.json" &&
      ! grep -q '"fetched_version":0' "$1.json"; do sleep 0.1; done
    cat "$1.json"
"""

# Records every frame on this host's link.
CAPTURE = """
import socket, subprocess, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
tap.bind(("eth0", 0))
tap.settimeout(0.2)
work = subprocess.Popen(sys.argv[2:])
with open(sys.argv[1], "wb") as capture:
    while True:
        try:
            capture.write(tap.recv(1 << 17))
        except TimeoutError:
            if work.poll() is not None:
                sys.exit(work.returncode)
"""

# Ranks 0 and 1 own half of an array each. The third process follows, and cannot reach rank 1.
SHARDS = """
import os, numpy as np, repliq
from mpi4py import MPI
world, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
with repliq.Context(world.Split(rank < 2), token="secret") as context:
    store = repliq.Store(context, "weights", lazy=True)
    if rank == 0:
        store.serve("host1:7000")
    if rank == 2:
        assert os.system("ip route add blackhole 10.77.0.2") == 0
        follower = repliq.follow("host1:7000", token="secret")
    for version in (1, 2):
        if rank < 2:
            values = np.full(1 << 18, version + rank)
            store.commit_shards([repliq.Shard("w", values, [2 << 18], [rank << 18])])
        elif follower.wait_for(version, timeout=60):
            world.send(np.unique(follower.read("w", box=np.s_[9:-9])).tolist(), 0)
        if rank == 0:
            print(world.recv(source=2), context.counters()["mpi"]["bytes_received"] > 0)
"""


def bytes_from_server(output):
    return [follower["bytes_from_server"] for follower in json.loads(output)["followers"]]


def require_copies(model, hosts):
    original = safetensors.numpy.load_file(model)
    for host in hosts:
        copy = safetensors.numpy.load_file(f"{model}.{host}")
        assert all(np.array_equal(copy[name], value) for name, value in original.items())


def make_model(folder):
    path = folder / "model.safetensors"
    payload = np.frombuffer(b"PLAIN PAYLOAD..." * 65536, np.uint8)
    safetensors.numpy.save_file({"A SECRET NAME": payload}, path, {"note": "SECRET METADATA"})
    return path


def test_the_server_sends_one_copy_and_nothing_in_the_clear(tmp_path):
    model, capture, hosts = make_model(tmp_path), tmp_path / "capture", ["host2", "host3", "host4"]
    command = [sys.executable, "-c", CAPTURE, capture, "sh", "-ec", FOLLOW, REPLIQ, model]
    output = succeeded(on_hosts(4, 0, *command, env={"HOSTS": " ".join(hosts)}))
    assert bytes_from_server(output) == [1 << 20, 0, 0]
    require_copies(model, hosts)
    frames = capture.read_bytes()
    assert len(frames) > 1 << 17
    assert not any(
        word in frames for word in [b"PLAIN PAYLOAD", b"SECRET", b"secret", b"checkpoint"]
    )


def test_a_follower_that_others_cannot_reach_is_served_and_passed_over(tmp_path):
    model, hosts = make_model(tmp_path), ["host2", "host3", "host4"]
    # As behind NAT: host2 reaches the server, and what the others send it goes unanswered.
    wall = "for to in 3 4; do $AGENT host2 ip route add blackhole 10.77.0.$to; done"
    output = succeeded(
        on_hosts(4, 0, "sh", "-ec", wall + FOLLOW, REPLIQ, model, env={"HOSTS": " ".join(hosts)})
    )
    assert bytes_from_server(output) == [1 << 20, 1 << 20, 0]
    require_copies(model, hosts)


def test_a_follower_that_cannot_reach_an_owner_of_shards_is_served():
    output = succeeded(on_hosts(3, 1, sys.executable, "-c", SHARDS))
    assert output.splitlines() == ["[1, 2] True", "[2, 3] True"]
