"""DLPack's stream rule on the simulator, which aborts at any use that is not ordered.

PyTorch cannot run on it, so repliq is both the producer and the consumer.
"""

import contextlib
import ctypes
import functools
import gc
import os
import sys
import threading

import numpy as np
import pytest
import repliq

VALUES = np.arange(100_000, dtype=np.float32)
needs_new_driver = pytest.mark.skipif(
    "SIM_CONTEXT_EVENTS" in os.environ, reason="with an old driver, letting go waits for the GPU"
)


class Foreign:
    """Hides that an array is repliq's own, and records what it is asked."""

    def __init__(self, array):
        self.array = array
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, stream, max_version, copy):
        self.stream = stream
        return self.array.__dlpack__(stream=stream, max_version=max_version)


def address_in(capsule):
    get = ctypes.pythonapi.PyCapsule_GetPointer
    get.restype, get.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    return get(capsule, b"dltensor_versioned")


def header_of(capsule):
    """The flags and the address."""
    return tuple((ctypes.c_uint64 * 5).from_address(address_in(capsule))[3:])


@functools.cache
def cuda():
    with open("/proc/self/maps") as maps:
        return ctypes.CDLL(next(line.split()[-1] for line in maps if "libcudart" in line))


def new_stream():
    handle = ctypes.c_void_p()
    assert cuda().cudaStreamCreateWithFlags(ctypes.byref(handle), 1) == 0  # Non-blocking.
    return handle.value


def call(function, stream):
    assert getattr(cuda(), function)(ctypes.c_void_p(stream)) == 0


@functools.cache
def scratch(stream):
    address = ctypes.c_void_p()
    assert cuda().cudaMalloc(ctypes.byref(address), ctypes.c_size_t(4096)) == 0
    return address


def consume(capsule, stream):
    """Queues a read of it, as a consumer's kernel would."""
    source, size = ctypes.c_void_p(header_of(capsule)[1]), ctypes.c_size_t(4096)
    assert cuda().cudaMemcpyAsync(scratch(stream), source, size, 3, ctypes.c_void_p(stream)) == 0


@contextlib.contextmanager
def stalled(stream):
    gate = threading.Event()
    wait = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: gate.wait())
    assert cuda().cudaLaunchHostFunc(ctypes.c_void_p(stream), wait, None) == 0
    try:
        yield gate
    finally:
        gate.set()
        call("cudaStreamSynchronize", stream)


@pytest.fixture(scope="module")
def streams():
    return [new_stream(), new_stream()]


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


@pytest.mark.parametrize("kind", ["copy", "alias", "working copy"])
def test_a_consumer_may_destroy_its_stream_before_it_lets_go(store, kind):
    stream = new_stream()
    array = store.checkout()["w"] if kind == "working copy" else store["w"]
    capsule = array.__dlpack__(stream=stream, max_version=(1, 0), copy=kind == "copy")
    consume(capsule, stream)
    call("cudaStreamDestroy", stream)
    del store["w"], array, capsule
    for name in "abc":  # These take its memory, and must come after the consumer's work.
        store[name] = VALUES
    assert np.array_equal(store["a"], VALUES)
    store.clear()
    store.context.reclaim()
    assert cuda().cudaDeviceSynchronize() == 0


@needs_new_driver
def test_a_workspace_keeps_its_buffer_while_the_gpu_lags(store, streams):
    workspace = repliq.Workspace(store.context, "step")
    size = 16 << 20

    def cycle():
        with workspace.open(stream=streams[0]) as scope:
            capsule = scope.allocate("uint8", size).__dlpack__(
                stream=streams[1], max_version=(1, 0)
            )
            consume(capsule, streams[1])
            del capsule

    cycle()
    cycle()
    before = store.context.memory_stats().reserved_bytes
    with stalled(streams[1]):
        for _ in range(10):
            cycle()
        assert store.context.memory_stats().reserved_bytes == before


@pytest.mark.parametrize("next_call", [len, lambda store: store.version, repliq.Store.sync])
def test_a_source_is_let_go_in_the_first_call_after_its_copy(store, streams, next_call):
    source = repliq.WorkingCopy.allocate(store.context, {"w": ("uint8", 1 << 22)})

    class Owned:
        """A tensor whose deleter shows when it is called."""

        __dlpack_device__ = source["w"].__dlpack_device__
        freed = []

        def __dlpack__(self, **options):
            capsule = source["w"].__dlpack__(stream=options["stream"], max_version=(1, 0))
            slot = ctypes.c_void_p.from_address(address_in(capsule) + 16)
            kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
            original = kind(slot.value)
            Owned.deleter = kind(lambda tensor: (Owned.freed.append(1), original(tensor))[1])
            slot.value = ctypes.cast(Owned.deleter, ctypes.c_void_p).value
            return capsule

    with stalled(streams[0]):
        with store.begin(stream=streams[0]) as change:
            change["cast"] = Owned()
        next_call(store)
        assert not Owned.freed
    next_call(store)
    assert Owned.freed


def test_an_export_follows_the_stream_that_a_workspace_wrote_on(store, streams):
    with repliq.Workspace(store.context, "step").open(stream=streams[0]) as scope:
        with store.begin(stream=streams[1]) as change:
            change["zeros"] = scope.allocate("float32", 2000, zeroed=True)
        array = scope.allocate("float32", 2000, zeroed=True)
        consume(array.__dlpack__(stream=streams[1], max_version=(1, 0)), streams[1])
    assert not np.asarray(store["zeros"]).any()


def test_a_copy_for_a_consumer_that_names_no_stream_is_complete(store, streams):
    consume(store["w"].__dlpack__(stream=-1, max_version=(1, 0)), streams[0])
    call("cudaStreamSynchronize", streams[0])


@needs_new_driver
def test_a_request_at_the_limit_waits_for_a_consumer_that_has_let_go(streams):
    layout = {"w": ("uint8", 8 << 20)}
    with repliq.Context(devices="cuda:0", memory_limit="12MiB") as context:
        array = repliq.WorkingCopy.allocate(context, layout)["w"]
        capsule = array.__dlpack__(stream=streams[0], max_version=(1, 0))
        with stalled(streams[0]) as gate:
            threading.Timer(0.2, gate.set).start()
            consume(capsule, streams[0])
            del array, capsule
            assert repliq.WorkingCopy.allocate(context, layout).valid and gate.is_set()


def test_host_memory_cannot_be_lent_to_gpus(store):
    with pytest.raises(ValueError, match='"w".*host memory'):
        repliq.WorkingCopy.lend(store.context, {"w": VALUES})
    assert "torch" not in sys.modules and "mpi4py" not in sys.modules
