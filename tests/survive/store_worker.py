"""A rank that loads, commits, syncs and saves a store, round after round, until a file exists.

Every version and checkpoint has one value throughout, so that a mix of two shows.
"""

import sys
from pathlib import Path

import numpy as np
import repliq

NAMES, ROWS = list("abcdef"), 300


def require_whole(store):
    with store.snapshot() as version:
        values = {value for array in version.values() for value in np.unique(np.asarray(array))}
        assert len(version) in (0, len(NAMES)) and len(values) <= 1, values


def run_round(number):
    def rows(count):
        return np.full((count, 1000), number, np.float32)

    immediate.broadcast({name: rows(ROWS) for name in NAMES}, root=number % context.ranks)
    immediate.save_all(folder / "model", shard_bytes="2MB")
    immediate.load(folder / "model")
    first, last = (ROWS * rank // context.ranks for rank in (context.rank, context.rank + 1))
    lazy.commit_shards(repliq.Shard(n, rows(last - first), (ROWS, 1000), (first, 0)) for n in NAMES)
    lazy.sync(NAMES)
    require_whole(immediate)
    require_whole(lazy)
    context.commit_step()
    print("step", number, context.ranks, flush=True)
    return any(context.all_gather(b"stop" * (folder / "stop").exists()))


folder, number = Path(sys.argv[1]).parent, 0
with repliq.Context(survive=True) as context:
    immediate, lazy = repliq.Store(context, "immediate"), repliq.Store(context, "lazy", lazy=True)
    while True:
        try:
            if context.should_regroup:
                context.regroup()
                number = max(map(int, context.all_gather(b"%d" % number)))
                require_whole(immediate)
                require_whole(lazy)
            if run_round(number := number + 1):
                break
        except repliq.RankLostError:
            pass
