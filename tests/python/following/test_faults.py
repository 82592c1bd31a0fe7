"""Followers and servers that are processes of their own, and are killed and frozen."""

import os
import socket

import pytest
from processes import Python, eventually, on_all

MIB = 1 << 20


@pytest.fixture
def server(start):
    process = start(Python)
    process(
        "context = repliq.Context(alone=True); store = repliq.Store(context, 'w', lazy=True); 0"
    )
    process("store.update(a=full(1), b=full(1))")
    return process


@pytest.fixture
def follower(start):
    def follow(address, options=""):
        process = start(Python)
        process(f"store = repliq.follow({address!r}, {options}); 0")
        return process

    return follow


@pytest.fixture
def free_port():
    """No other test can be given it, but a listener may share it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def shared_bytes(process):
    """The memory of each arena that the process has open."""
    paths = [f"/proc/{process.pid}/fd/{name}" for name in os.listdir(f"/proc/{process.pid}/fd")]
    files = [os.stat(path) for path in paths if "memfd:repliq" in os.readlink(path)]
    return {file.st_ino: file.st_blocks * 512 for file in files}


def test_a_frozen_follower_is_evicted_and_rejoins_by_itself(server, follower):
    reader = follower(server("store.serve('127.0.0.1:0', lease=1)"))
    assert reader("held = store.snapshot(); values(held['a'])") == [1]
    reader.freeze()
    for version in range(2, 6):
        server(f"store.update(a=full({version}), b=full({version}))")
    eventually(lambda: server("len(store.status().followers)") == 0)
    assert server("store.status().pinned_bytes") == 0
    assert eventually(lambda: server.has_logged("is evicted: it has said nothing for 1 s"))

    reader.thaw()
    assert reader("store.wait_for(5, timeout=60), store.version") == [True, 5]
    assert reader("values(store['a']), values(store['b']), values(held['a'])") == [[5], [5], [1]]
    assert reader.error_of("held['b']").startswith('EvictedError: array "b" of version 1')
    assert reader.end(None) == 0


def test_a_frozen_server_is_missed(server, follower):
    reader = follower(server("store.serve('127.0.0.1:0', lease=1)"), "timeout=3")
    reader("store['a'].shape")
    server.freeze()
    assert "the server at 127.0.0.1" in reader.error_of("store['b']")
    eventually(lambda: reader("store.connected") is False)
    assert reader("values(store['a'])") == [1]
    server.thaw()
    eventually(lambda: reader("store.connected"))
    assert reader("values(store['b']), store.version") == [[1], 1]


def test_a_pull_from_the_store_outlives_an_eviction(server, follower):
    reader = follower(server("store.serve('127.0.0.1:0', pin_limit=0)"))
    reader("copy = store.checkout(); store.sync().version")
    server("store.update(a=full(2), b=full(2))")
    # Its first snapshot is one that has been evicted by the time it is read.
    reader("store.sync(); stale = [store.snapshot()]; newest = store.snapshot; 0")
    server("store.update(a=full(3), b=full(3))")
    eventually(
        lambda: reader("store.sync().version") and server("store.status().pinned_bytes") == 0
    )
    reader("store.snapshot = lambda: stale.pop() if stale else newest(); 0")
    assert reader("copy.pull(store), values(copy['a']), values(copy['b'])") == [3, [3], [3]]


@pytest.mark.parametrize("fault", ["end", "freeze"])
def test_a_relay_that_dies_or_freezes_in_mid_transfer_is_passed_over(server, follower, fault):
    server("store.update(a=np.arange(8 << 20, dtype=np.float32))")
    address = server("store.serve('127.0.0.1:0')")
    relay = follower(address, "shared_memory=False")
    relay("store['a'].shape")
    reader = follower(address, "shared_memory=False, chunk_bytes=2048")
    reader("coming = store.snapshot().prefetch(['a']); 0")
    eventually(lambda: relay("store.context.counters()['tcp']['bytes_sent']"))
    getattr(relay, fault)()
    assert reader("coming.wait(); np.array_equal(store['a'], np.arange(8 << 20, dtype=np.float32))")


def test_the_memory_that_a_dead_follower_borrowed_comes_back(server, follower):
    address = server("store.serve('127.0.0.1:0')")
    lender = follower(address)
    read = "store.sync(); values(store['a']), values(store['b'])"
    for version in range(2, 10):
        server(f"store.update(a=full({version}), b=full({version}))")
        assert lender(read) == [[version], [version]]
        borrower = follower(address)
        assert borrower(read) == [[version], [version]]
        assert borrower("store.context.counters()['tcp']['bytes_received']") == 0
        borrower.end()
    assert sum(shared_bytes(lender).values()) <= 3 * 8 * MIB


def test_a_borrower_keeps_its_bytes_through_its_own_freeze_and_the_lenders_death(server, follower):
    address = server("store.serve('127.0.0.1:0', lease=1)")
    lender, borrower = follower(address), follower(address)
    lender("store['a'].shape")
    borrower("held = np.from_dlpack(store['a']); 0")
    borrower.freeze()
    eventually(lambda: server("len(store.status().followers)") <= 1)
    for version in range(2, 6):
        server(f"store.update(a=full({version}))")
        assert lender("store.sync(); values(store['a'])") == [version]
    lender.end()
    borrower.thaw()
    assert borrower("values(held)") == [1]
    assert borrower(f"store.wait_for({version}, timeout=60); values(store['a'])") == [version]


def test_a_forked_child_reads_what_is_resident_and_breaks_no_link(server, follower):
    reader = follower(server("store.serve('127.0.0.1:0')"))
    reader("store['a'].shape")
    fork = "child = os.fork(); child or sys.exit(int({})); os.waitpid(child, 0)[1]"
    assert reader(fork.format("values(store['a']) != [1] or store.connected")) == 0
    assert server(fork.format("len(store) != 2")) == 0
    assert reader("values(store['b']), store.connection().reconnections") == [[1], 0]


def test_python_loggers_hear_of_it_and_hold_nothing_up(start):
    process = start(Python)
    process("import logging; logger = logging.getLogger('test'); logging.basicConfig(level=0); 0")
    process("context = repliq.Context(alone=True, logger=logger, log_level='info'); 0")
    for _ in range(5):
        process("store = repliq.Store(context, 'w', lazy=True); store['a'] = full(1); 0")
        process("follower = repliq.follow(store.serve('127.0.0.1:0'), logger=logger); 0")
        assert process("del store; del follower; len(os.listdir('/proc/self/task'))") < 8
    assert process.end(None) == 0 and process.has_logged("has joined")


def test_an_owner_that_dies_in_a_commit_leaves_every_reader_the_old_version(
    start, follower, free_port
):
    job = {"REPLIQ_RENDEZVOUS": f"127.0.0.1:{free_port}", "WORLD_SIZE": "2"}
    ranks = [start(Python, RANK=str(rank), **job) for rank in range(2)]
    commit = "store.commit_shards([repliq.Shard('w', full({}), [2 << 20], [context.rank << 20])])"
    on_all(ranks, "context = repliq.Context(); store = repliq.Store(context, 'w', lazy=True); 0")
    on_all(ranks, commit.format(1))
    reader = follower(ranks[0]("store.serve('127.0.0.1:0')"))
    assert reader("values(store['w'])") == ranks[0]("values(store['w'])") == [1]
    # Its shard is in memory that faults when the commit copies it.
    ranks[1](
        "import mmap; full = lambda _: np.frombuffer(mmap.mmap(-1, 4 << 20, prot=0), np.float32); 0"
    )
    ranks[1].ask(commit.format(2))
    assert "rank 1" in ranks[0].error_of(commit.format(2))
    eventually(lambda: not reader("store.connected"))
    for each in (reader, ranks[0]):
        assert each("store.version, values(store['w'])") == [1, [1]]
