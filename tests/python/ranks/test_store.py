import logging
import pickle
import threading
import time
from collections.abc import Mapping, MutableMapping

import numpy as np
import pytest
import repliq
from mpi4py import MPI

WORLD = MPI.COMM_WORLD
needs_two_ranks = pytest.mark.skipif(WORLD.size < 2, reason="needs two ranks")


def values(mapping):
    return {name: np.asarray(array).tolist() for name, array in mapping.items()}


@pytest.mark.parametrize("lazy", [False, True])
def test_a_store_is_a_mapping_and_each_change_a_version(context, lazy):
    store = repliq.Store(context, "test", lazy=lazy)
    assert isinstance(store, MutableMapping) and store != repliq.Store(context, "other")
    if context.rank == store.writer:
        store["b"] = np.arange(3)
        store.update({"a": np.ones(2), "gone": np.ones(1)}, 权重=np.array(7))
        del store["gone"]
    assert store.sync().version == store.version == 3
    assert values(store) == {"a": [1, 1], "b": [0, 1, 2], "权重": 7}
    assert (list(store), len(store)) == (["a", "b", "权重"], 3)
    assert "a" in store and "gone" not in store and 3 not in store and "\ud800" not in store
    assert store.get("gone") is None and store.get(3) is None
    with pytest.raises(KeyError, match='^there is no array "gone" in version 3'):
        store["gone"]
    store.hand_over(context.ranks - 1)
    if context.rank == store.writer:
        store.clear()
    assert (store.sync().version, len(store)) == (4, 0)


def test_a_transaction_commits_at_the_end_of_its_block_or_not_at_all(context, store):
    if context.rank == 0:
        with store.begin() as change:
            change["a"] = np.ones(1)
            change.rename("a", "b")
            change.set_metadata("step", "1")
        with pytest.raises(ZeroDivisionError), store.begin() as dropped:
            del dropped["b"]
            raise ZeroDivisionError
        assert (change.version, dropped.version) == (1, None)
        with pytest.raises(repliq.ArgumentError, match="is over"):
            change["c"] = np.ones(1)
    else:
        with pytest.raises(repliq.NotWriterError):
            store["a"] = np.ones(1)
    store.sync()
    assert (values(store), store.snapshot().metadata) == ({"b": [1]}, {"step": "1"})


def test_a_snapshot_pins_its_version_until_its_block_ends(context):
    store = repliq.Store(context, "test", lazy=True, pin_limit="1KiB")
    store.broadcast({"w": np.zeros(1000)})
    with store.snapshot() as pinned:
        assert isinstance(pinned, Mapping)
        assert pinned.describe() == {"w": repliq.ArrayInfo("float64", (1000,), 8000)}
        assert pinned.is_resident("w") == (context.rank == 0)
        pinned.prefetch("w").wait()
        array = pinned["w"]
        store.broadcast({"small": np.ones(1)})
        assert list(pinned) == ["w"]
        with pytest.raises(repliq.PinLimitError):
            store.broadcast({"w": np.ones(1000)})
    with pytest.raises(repliq.ArgumentError, match="released"):
        pinned["w"]
    store.broadcast({"w": np.ones(1000)})
    assert not np.asarray(array).any()


def test_checkpoints(context, store, folder):
    store.broadcast({"w": np.arange(6, dtype=np.int16).reshape(2, 3)})
    store.save_all(folder / "model.safetensors")
    assert repliq.inspect(folder).arrays["w"].shape == (2, 3)
    other = repliq.Store(context, "other")
    assert other.load(str(folder)).bytes == 12
    assert other.verify() == store.verify()


def test_an_error_is_of_its_kind_and_of_its_cause(store, folder):
    with pytest.raises(repliq.AgreedError, match="missing") as raised:
        store.load(folder / "missing")
    for error in [raised.value, pickle.loads(pickle.dumps(raised.value))]:
        assert isinstance(error, repliq.FileError) and isinstance(error, OSError)
        assert (error.code, error.ranks, str(error)) == ("file", (0,), str(raised.value))
    with pytest.raises(MemoryError):
        repliq.WorkingCopy.allocate(store.context, {"huge": ("uint8", 2**50)})


@pytest.mark.parametrize(
    "options",
    [{"timeout": -1}, {"deltas": "yes"}, {"memory_limit": "lots"}, {"comm": 0}, {"devices": "tpu"}],
)
def test_a_bad_option_is_a_value_error(options):
    with pytest.raises(ValueError):
        repliq.Context(**options)


def test_one_ranks_bad_input_to_a_broadcast_is_every_ranks_error(context, store):
    last = context.ranks - 1
    with pytest.raises(repliq.AgreedError, match="'w'.*list") as raised:
        store.broadcast({"ok": np.ones(1), "w": [1] if context.rank == last else np.ones(1)})
    assert (raised.value.ranks, store.version) == ((last,), 0)


def test_so_is_its_bad_input_to_other_collective_calls(context, store, folder):
    store.broadcast({"w": np.ones(1)})
    is_last = context.rank == context.ranks - 1
    size = "lots" if is_last else 2**30
    for call, cause in [
        (lambda: repliq.Store(context, "other", lazy=True, pin_limit=size), "lots"),
        (lambda: store.sync([b"w" if is_last else "w"]), "b'w'"),
        (lambda: store.save_all(folder / "saved", shard_bytes=size), "lots"),
    ]:
        with pytest.raises(repliq.AgreedError, match=cause):
            call()
    assert store.sync(["w"]).version == 1


def test_runs_on_an_mpi4py_communicator():
    alone = WORLD.Split(WORLD.rank)
    with repliq.Context(alone) as context:
        alone.Free()
        assert (context.rank, context.ranks) == (0, 1)
        assert repliq.Store(context, "own").broadcast({"w": np.ones(1)}).version == 1
    with pytest.raises(repliq.ArgumentError, match="closed"):
        repliq.Store(context, "late")


def test_logs_and_counters(caplog):
    caplog.set_level(logging.INFO)
    logger = logging.getLogger("job")
    with repliq.Context(logger=logger, log_level="info", shared_memory=False) as context:
        repliq.Store(context, "test").broadcast({"w": np.ones(1000)})
    assert f"[rank {context.rank}, " in caplog.text and "started on" in caplog.text
    received = sum(context.counters()[way]["bytes_received"] for way in ["mpi", "nccl"])
    assert received == (8000 if context.rank > 0 else 0)


def test_a_blocking_call_lets_other_threads_run(context):
    with repliq.Context(MPI.COMM_SELF) as own:
        store = repliq.Store(own, "test")
        later = threading.Timer(0.1, store.update, [{"w": np.ones(1)}])
        later.start()
        assert store.wait_for(1, timeout=30)
        later.join()


@needs_two_ranks
def test_a_collective_call_lets_other_threads_run(context, store, folder):
    if context.rank == 0:
        threading.Timer(0.1, (folder / "go").touch).start()
    while context.rank != 0 and not (folder / "go").exists():
        time.sleep(0.01)
    assert store.sync().version == 0


def test_working_copies_average_and_pull(context, store):
    copy = repliq.WorkingCopy.allocate(context, {"w": (np.float32, (2, 2)), "n": ("int64", ())})
    assert values(copy) == {"w": [[0, 0], [0, 0]], "n": 0}
    store.broadcast({"w": np.ones((2, 2), np.float32), "n": np.array(5)})
    staged = copy.stage(store)
    assert staged.apply() == 1 and staged.done()
    repliq.sum(copy, weight=context.rank + 1)
    with repliq.start_average([repliq.Contribution(copy, weight=3)]) as pending:
        pending.ready("w")
    total = sum(range(context.ranks + 1))
    assert np.allclose(copy["w"], total) and np.asarray(copy["n"]) == 5 * total
    assert repliq.verify(copy).mismatches == ()
    assert values(store.checkout()) == values(store)

    with pytest.raises(ZeroDivisionError), repliq.start_sum(copy):
        raise ZeroDivisionError
    assert not copy.valid
    assert copy.pull(store) == 1 and values(copy) == values(store)


def test_a_multicast_writes_its_targets_alone(context, store):
    copy = repliq.WorkingCopy.allocate(context, {"w": ("int64", 3)})
    for rank in range(context.ranks):
        store.broadcast({"w": np.full(3, rank)})
        if rank == context.rank:
            copy.pull(store)
    is_last = context.rank == context.ranks - 1
    role = "source" if is_last else "target" if context.rank == 0 else "bystander"
    with repliq.start_multicast(copy, role):
        context.all_gather(b"")
    assert np.array(copy["w"])[0] == (context.ranks - 1 if role == "target" else context.rank)
    with pytest.raises(repliq.AgreedError, match="or \"bystander\", not 'root'"):
        repliq.multicast(copy, "root" if is_last else role)


def test_a_working_copy_is_broadcast_without_a_store(context, store):
    copy = repliq.WorkingCopy.allocate(context, {"mask": ("bool", 3), "w": ("float32", 2)})
    store.broadcast({"mask": np.ones(3, bool), "w": np.full(2, 7, np.float32)})
    if context.rank == context.ranks - 1:
        copy.pull(store)
    repliq.broadcast(copy, root=context.ranks - 1)
    assert np.array(copy["mask"]).all() and np.array(copy["w"]).tolist() == [7, 7]
    context.synchronize()
    assert repliq.verify(copy).mismatches == ()
