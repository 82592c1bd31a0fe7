"""The logic of the vLLM plug-in, with workers that are threads and models of NumPy arrays."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import repliq
import tomllib
from conftest import ROOT
from processes import eventually
from repliq._engine_worker import EngineWorker
from repliq._same_version import together, with_same_snapshot

SHAPE = (200, 400)


class Half:
    """One worker's columns of the arrays q and k."""

    def __init__(self, context, rank):
        self.box = np.s_[0:200, 200 * rank : 200 * (rank + 1)]
        self.arrays = {name: np.zeros((200, 200), np.float32) for name in "qk"}
        self.context, self.needs = context, "qk"

    def plan(self, layout):
        for name in set(self.needs) - layout.keys():
            raise repliq.MismatchError(f"it has nothing for {name}")
        return [(name, self.box) for name in "qk"]

    def load(self, snapshot):
        for name, array in self.arrays.items():
            array[:] = snapshot.read(name, box=self.box)


class Engine:
    def __init__(self, address):
        self.stores = [repliq.follow(address, token="t", deltas="off") for _ in range(2)]
        self.models = [Half(store.context, rank) for rank, store in enumerate(self.stores)]
        self._barrier, self._slots = threading.Barrier(2, timeout=60), [None, None]
        self.workers = [
            EngineWorker(self.stores[r], self.models[r], self._gather(r)) for r in range(2)
        ]

    def _gather(self, rank):
        def gather(value):
            self._slots[rank] = value
            self._barrier.wait()
            values = list(self._slots)
            self._barrier.wait()
            return values

        return gather

    def call(self, method, *arguments):
        """Each worker's result, or the text of its error."""
        with ThreadPoolExecutor(2) as pool:
            calls = [pool.submit(getattr(worker, method), *arguments) for worker in self.workers]
        return [str(each.exception()) if each.exception() else each.result() for each in calls]

    def values(self):
        return set(np.unique([list(model.arrays.values()) for model in self.models]))

    def received(self):
        return [store.context.counters()["tcp"]["bytes_received"] for store in self.stores]


class Trainer:
    def __init__(self, address="127.0.0.1:0"):
        self.store = repliq.Store(repliq.Context(alone=True), "weights", lazy=True)
        self.address = self.store.serve(address, token="t")

    def commit(self, value, shape=SHAPE):
        self.store.update({name: np.full(shape, value, np.float32) for name in "qk"})
        return self.store.version

    def wait_for_fetches(self):
        eventually(lambda: [each.lag for each in self.store.status().followers] == [0, 0])


@pytest.fixture
def trainer():
    trainer = Trainer()
    yield trainer
    trainer.store.context.close()


@pytest.fixture
def engine(trainer):
    engine = Engine(trainer.address)
    yield engine
    engine.call("close")


def test_workers_fetch_their_own_slices_ahead_and_an_update_fetches_nothing(trainer, engine):
    assert engine.call("prepare") == [False, False]
    assert all("has not committed" in error for error in engine.call("update"))
    trainer.commit(1)
    assert engine.call("update") == [1, 1] and engine.values() == {1}
    version = trainer.commit(2)
    trainer.wait_for_fetches()
    assert engine.received() == [2 * 2 * 200 * 200 * 4] * 2 and engine.values() == {1}
    assert engine.call("update", version) == [2, 2] and engine.values() == {2}
    assert engine.received() == [2 * 2 * 200 * 200 * 4] * 2
    assert all("not every worker has version 9" in error for error in engine.call("update", 9))


def test_all_workers_take_one_version_while_the_trainer_races_on(trainer, engine):
    trainer.commit(1)
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(lambda: [trainer.commit(value) for value in range(2, 300)])
        while not training.done():
            first, second = engine.call("update")
            assert first == second and engine.values() == {first}


def test_a_version_that_does_not_fit_touches_no_worker(trainer, engine):
    trainer.commit(1)
    engine.call("update")
    trainer.commit(2, (200, 500))
    assert all(
        "shape [200, 500], and the model takes [200, 400]" in e for e in engine.call("update")
    )
    trainer.commit(3, (200, 300))
    assert all("no weight has changed" in error for error in engine.call("update"))
    trainer.commit(4)
    engine.models[1].needs = "qkv"
    assert all("nothing for v" in error for error in engine.call("update"))
    assert engine.values() == {1}
    engine.models[1].needs = "qk"
    assert engine.call("update") == [4, 4] and engine.values() == {4}


def test_a_restarted_trainers_number_is_not_taken_for_the_old_ones(trainer, engine):
    trainer.commit(1)
    engine.call("update")
    trainer.wait_for_fetches()
    trainer.store.context.close()
    eventually(lambda: not any(store.connected for store in engine.stores))
    second = Trainer(trainer.address)
    version = second.commit(7)
    assert engine.call("update", version) == [1, 1] and engine.values() == {7}
    second.store.context.close()


def test_the_entry_point_imports_nothing_until_vllm_calls_it():
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    module, function = points["vllm.general_plugins"]["repliq"].split(":")
    assert callable(getattr(__import__(module, fromlist=[function]), function))


def test_readers_move_on_together_from_a_version_that_one_has_lost(trainer, engine):
    trainer.commit(1)

    def reader(rank):
        def read(pinned):
            if rank == 1 and pinned.version == 1:
                trainer.commit(2)
                raise repliq.EvictedError("it has gone")
            return pinned.version

        gather, store = engine._gather(rank), engine.stores[rank]
        store.sync()
        return with_same_snapshot(gather, store, lambda each: together(gather, lambda: read(each)))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(reader, range(2))) == [2, 2]
