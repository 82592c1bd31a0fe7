import gc
import weakref

import numpy as np
import pytest
import repliq
import torch

DTYPES = """bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64
    complex64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu""".split()
LARGE = 100_000


@pytest.fixture
def host():
    with repliq.Context(devices="host") as context:
        yield context


def mappings_of_arenas(permissions):
    with open("/proc/self/maps") as maps:
        lines = [line.split() for line in maps if "memfd:repliq" in line]
    ends = [line[0].split("-") for line in lines if line[1] == permissions]
    return [range(int(start, 16), int(end, 16)) for start, end in ends]


def test_every_dtype_keeps_its_bits(store, device):
    bits = torch.randint(256, (3, 16), dtype=torch.uint8, generator=torch.manual_seed(1)).to(device)
    sent = {
        name: (bits % 2 if name == "bool" else bits).view(getattr(torch, name)) for name in DTYPES
    }
    store.broadcast(sent)
    for name, tensor in sent.items():
        got = torch.from_dlpack(store[name])
        assert (store[name].dtype, got.dtype, got.device) == (name, tensor.dtype, tensor.device)
        assert torch.equal(got.view(torch.uint8), tensor.view(torch.uint8))


def test_scalars_and_strides_arrive_with_their_values(store, device):
    cube = np.arange(24.0).reshape(2, 3, 4)
    frozen = np.broadcast_to(cube[0, 0], (5, 4))
    parameter = torch.nn.Parameter(torch.tensor(cube, device=device))
    sent = {"scalar": np.array(2.5), "empty": cube[:, :0], "turned": cube.T, "frozen": frozen}
    sent |= {"reversed": cube[::-1, 1:, ::-2], "torch": parameter.permute(2, 0, 1)[1:]}
    sent |= {"torch scalar": parameter[1, 1, 1], "numpy scalar": np.float32(3)}
    sent |= {"negated": torch.tensor([1 + 2j, 3 + 4j], device=device).conj().imag}
    store.broadcast(sent)
    for name, value in sent.items():
        assert store[name].shape == tuple(value.shape)
        assert np.asarray(store[name]).tolist() == value.tolist()


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("size", [10, LARGE])
@pytest.mark.filterwarnings("ignore:.*(read-only|not writable)")
def test_a_write_to_an_exported_replica_stays_in_that_export(shared_memory, size):
    with repliq.Context(devices="host", shared_memory=shared_memory) as context:
        store = repliq.Store(context, "test")
        store.broadcast({"before": np.ones(3), "w": np.ones(size)})
        digest = store.verify().digest
        tensor = torch.from_dlpack(store["w"]).fill_(context.rank + 2)
        assert store.verify().digest == digest
        assert (np.asarray(store["w"]) == 1).all() and (tensor == context.rank + 2).all()
        assert not np.from_dlpack(store["w"]).flags.writeable
        assert np.from_dlpack(store["w"], copy=True).flags.writeable
        mapped = any(tensor.data_ptr() in span for span in mappings_of_arenas("rw-p"))
        assert mapped == (shared_memory and size == LARGE)
        if not shared_memory:
            with pytest.raises(BufferError):
                np.from_dlpack(store["w"], copy=False)


def test_an_export_outlives_its_snapshot_store_and_context(device):
    with repliq.Context() as context:
        store = repliq.Store(context, "test")
        store.broadcast({"w": np.full(LARGE, 1.0)})
        with store.snapshot() as snapshot:
            replica = torch.from_dlpack(snapshot["w"])
        working = torch.from_dlpack(store.checkout()["w"])
        for value in range(2, 6):
            store.broadcast({"w": np.full(LARGE, float(value))})
        late = store["w"]
        context.reclaim()
    del store, snapshot, context
    gc.collect()
    assert (replica == 1).all() and (working == 1).all() and (torch.from_dlpack(late) == 5).all()


def test_a_working_copy_shares_memory_both_ways_and_keeps_what_is_lent(host):
    store = repliq.Store(host, "test")
    matrix = np.zeros((3, 4))
    column = matrix[:, 1]
    watcher = weakref.ref(column)
    lent = repliq.WorkingCopy.lend(host, {"a": column, "tied": column})
    del column
    store.broadcast({"a": np.arange(3.0)})
    lent.pull(store)
    assert matrix.tolist() == [[0, row, 0, 0] for row in range(3)]
    assert np.shares_memory(np.from_dlpack(lent["tied"]), matrix) and watcher() is not None
    del lent
    assert watcher() is None

    own = store.checkout()
    torch.from_dlpack(own["a"]).add_(1)
    assert np.asarray(own["a"]).tolist() == [1, 2, 3]


def test_libraries_from_before_dlpack_1(host):
    class Old:
        def __init__(self, array):
            self.array = array

        def __dlpack__(self, stream=None):
            return self.array.__dlpack__(stream=stream)

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

    store = repliq.Store(host, "test")
    store.broadcast({"w": Old(np.arange(3))})
    assert 'dltensor"' in repr(store["w"].__dlpack__())
    assert np.from_dlpack(Old(store["w"])).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "value, error, cause",
    [
        ([1, 2], TypeError, "list"),
        (None, TypeError, "NoneType"),
        (np.ones(2, np.complex128), ValueError, "dtype"),
        (np.array(["text"]), ValueError, "dtype"),
        (np.ones(2, ">f4"), ValueError, "byte order"),
        (torch.ones(2).to_sparse(), ValueError, "layout"),
        (torch.ones(2, device="meta"), ValueError, "meta"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_cross_is_named_and_changes_nothing(host, value, error, cause):
    store = repliq.Store(host, "test")
    arrays = {"good": np.ones(1), "bad one": value}
    with pytest.raises(error, match=f"'bad one'.*{cause}"):
        repliq.WorkingCopy.lend(host, arrays)
    if host.rank == 0:
        with pytest.raises(repliq.ArgumentError, match="'bad one'"):
            store.update(arrays)
    assert store.sync().version == 0


def test_a_wrong_device_shape_or_dtype_is_named_and_changes_nothing(host):
    class OnAGpu:
        def __dlpack__(self, **options):
            raise AssertionError

        def __dlpack_device__(self):
            return 2, 7

    with pytest.raises(ValueError, match="'w'.*cuda:7"):
        repliq.WorkingCopy.lend(host, {"w": OnAGpu()})
    with pytest.raises(ValueError, match="'w'.*negated"):
        repliq.WorkingCopy.lend(host, {"w": torch.tensor([1j]).conj().imag})
    with pytest.raises(ValueError, match='"w".*read-only'):
        repliq.WorkingCopy.lend(host, {"w": np.broadcast_to(np.ones(2), 2)})
    store = repliq.Store(host, "test")
    store.broadcast({"a": np.ones(2), "w": np.ones(2)})
    for wrong in [np.zeros(3), np.zeros(2, np.float32)]:
        first = np.zeros(2)
        with pytest.raises(ValueError, match='"w"'):
            repliq.WorkingCopy.lend(host, {"a": first, "w": wrong}).pull(store)
        assert not first.any() and not wrong.any()


def test_a_workspace_reuses_its_buffer_unless_an_export_still_has_it(context):
    workspace = repliq.Workspace(context, "step", initial_bytes="1MiB")

    def cycle(value):
        with workspace.open() as scope:
            array = scope.allocate(torch.float32, (10, 10))
            return array, torch.from_dlpack(array).fill_(value)

    address = cycle(0)[1].data_ptr()
    expired, held = cycle(1)
    assert held.data_ptr() == address
    assert cycle(2)[1].data_ptr() != address and (held == 1).all()
    with pytest.raises(repliq.ExpiredError, match='workspace "step"'):
        torch.from_dlpack(expired)
    with workspace.open() as scope:
        kept = scope.detach(scope.allocate("int8", 3, zeroed=True))
    assert np.asarray(kept).tolist() == [0, 0, 0] and workspace.stats().cycles == 4
