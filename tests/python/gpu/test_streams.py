"""DLPack's stream rule on the simulator, which aborts at any use that is not ordered.

PyTorch cannot run on it, so repliq is both the producer and the consumer.
"""

import ctypes
import gc
import sys

import numpy as np
import pytest
import repliq

VALUES = np.arange(100_000, dtype=np.float32)


class Foreign:
    """Hides that an array is repliq's own, and records what it is asked."""

    def __init__(self, array):
        self.array = array
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, stream, max_version, copy):
        self.stream = stream
        return self.array.__dlpack__(stream=stream, max_version=max_version)


def header_of(capsule):
    """The flags and the address."""
    get = ctypes.pythonapi.PyCapsule_GetPointer
    get.restype, get.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    return tuple((ctypes.c_uint64 * 5).from_address(get(capsule, b"dltensor_versioned"))[3:])


@pytest.fixture(scope="module")
def streams():
    with open("/proc/self/maps") as maps:
        runtime = ctypes.CDLL(next(line.split()[-1] for line in maps if "libcudart" in line))
    handles = [ctypes.c_void_p(), ctypes.c_void_p()]
    for handle in handles:
        assert runtime.cudaStreamCreateWithFlags(ctypes.byref(handle), 1) == 0  # Non-blocking.
    return [handle.value for handle in handles]


@pytest.fixture
def store():
    with repliq.Context(devices="cuda:0,1") as context:
        store = repliq.Store(context, "test")
        store["w"] = VALUES
        yield store


@pytest.mark.parametrize("wrap", [Foreign, lambda array: array], ids=["foreign", "own"])
def test_a_consumers_stream_follows_a_pull_on_another(store, streams, wrap):
    copy = repliq.WorkingCopy.allocate(store.context, {"w": ("float32", VALUES.shape)})
    copy.pull(store, stream=streams[0])
    with store.begin(stream=streams[1]) as change:
        change["again"] = wrap(copy["w"])
    del copy
    repliq.WorkingCopy.allocate(store.context, {"reuse": ("float32", VALUES.shape)})
    assert np.array_equal(store["again"], VALUES)


def test_a_consumers_stream_follows_a_workspaces(store, streams):
    workspace = repliq.Workspace(store.context, "step")
    for _ in range(3):
        with workspace.open(stream=streams[0]) as scope, store.begin(stream=streams[1]) as change:
            change["zeros"] = Foreign(scope.allocate("float32", 1000, zeroed=True))
    assert not np.asarray(store["zeros"]).any()


def test_a_producer_is_told_our_stream_and_its_memory_outlasts_our_work(store, streams):
    for stream, told in [(None, 1), (0, 1), (streams[0], streams[0])]:
        foreign = Foreign(store["w"])
        with store.begin(stream=stream) as change:
            change["again"] = foreign
        assert foreign.stream == told
        gc.collect()
    assert np.array_equal(store["again"], VALUES)


def test_without_a_stream_a_source_has_been_read_on_return(store, streams):
    source = store.checkout()
    store["again"] = Foreign(source["w"])
    source.zero(stream=streams[0])
    assert np.array_equal(store["again"], VALUES)


def test_a_replica_is_exported_as_a_copy_unless_an_alias_is_asked_for(store, streams):
    def export(array, **options):
        return array.__dlpack__(max_version=(1, 0), **options)

    replica = store.read("w", device=1)
    assert replica.__dlpack_device__() == (2, 1)
    capsules = [export(replica, copy=False), export(replica.alias(), stream=-1), export(replica)]
    alias, other_alias, copy = map(header_of, capsules)
    assert alias == other_alias and (alias[0], copy[0]) == (1, 2) and copy[1] != alias[1]

    lent = repliq.WorkingCopy.lend(store.context, {"w": Foreign(replica)})
    lent.zero()
    assert lent.device == store.context.devices[1] and not np.asarray(lent["w"]).any()
    assert np.array_equal(replica, VALUES)
    for options in [{"stream": 0}, {"dl_device": (2, 0)}, {"dl_device": (1, 0), "copy": False}]:
        with pytest.raises(BufferError):
            export(replica, **options)


def test_host_memory_cannot_be_lent_to_gpus(store):
    with pytest.raises(ValueError, match='"w".*host memory'):
        repliq.WorkingCopy.lend(store.context, {"w": VALUES})
    assert "torch" not in sys.modules and "mpi4py" not in sys.modules
