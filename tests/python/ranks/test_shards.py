import numpy as np
import pytest
import repliq


@pytest.fixture
def lazy(context):
    return repliq.Store(context, "lazy", lazy=True)


WHOLE = np.arange(7 * 6000, dtype=np.float32).reshape(7, 6000)


def own_rows(context, name="w"):
    size = -(-len(WHOLE) // context.ranks)
    start = min(len(WHOLE), context.rank * size)
    return repliq.Shard(name, WHOLE[start : start + size], WHOLE.shape, (start, 0))


def test_shards_go_in_and_boxes_come_out(context, lazy):
    shards = [own_rows(context), own_rows(context, "kept")]
    assert lazy.commit_shards(shards[:1], dtype="float64", metadata={"step": "3"}) == 1
    snapshot = lazy.snapshot()
    assert (snapshot.metadata, snapshot.writer_version) == ({"step": "3"}, 1)
    assert snapshot.describe() == {"w": repliq.ArrayInfo("float64", WHOLE.shape, 2 * WHOLE.nbytes)}
    snapshot.prefetch_boxes([("w", np.s_[:, 100:4000])]).wait()
    assert snapshot.is_resident("w", box=np.s_[1:, 200:300])
    for box in [np.s_[2:5], np.s_[:, -10:], np.s_[3:3], ()]:
        assert np.array_equal(lazy.read("w", box=box), WHOLE[box])


@pytest.mark.parametrize("box", [np.s_[::2], np.s_[1], np.s_[:, :, :], np.s_[:8], np.s_[5:2]])
def test_what_is_no_box_is_refused(context, lazy, box):
    lazy.commit_shards([own_rows(context)])
    with pytest.raises(repliq.ArgumentError, match="array ['\"]w"):
        lazy.read("w", box=box)


def test_one_ranks_bad_input_is_every_ranks_error(context, lazy):
    is_last = context.rank == context.ranks - 1
    with pytest.raises(repliq.Error, match="expected a Shard"):
        lazy.commit_shards([WHOLE if is_last else own_rows(context)])
    with pytest.raises(repliq.MismatchError, match='no rank has box .* of array "w"'):
        lazy.commit_shards([repliq.Shard("w", WHOLE[:1], WHOLE.shape, (0, 0))])
    assert lazy.commit_shards([own_rows(context)]) == 1


def test_every_ranks_metadata_counts(context, lazy):
    lazy.commit_shards(metadata={"step": "1", f"rank {context.rank}": "here"})
    lazy.commit_shards(metadata={"step": "2"} if context.rank == context.ranks - 1 else {})
    expected = {f"rank {rank}": "here" for rank in range(context.ranks)}
    assert lazy.snapshot().metadata == {"step": "2", **expected}
    if context.ranks > 1:
        with pytest.raises(repliq.MismatchError, match='ranks 0 and 1 differ on metadata "step"'):
            lazy.commit_shards(metadata={"step": str(context.rank)})
