"""A writer or a follower for test_chaos.py. Each array's values follow from its name and from a
stamp in the version's metadata, so a follower can tell a torn or wrong read by itself."""

import json
import os
import random
import select
import sys
import time

import numpy as np
import repliq

SIZES = {"large": 700_001, "medium": 300_000, "seldom": 200_000, "small": 900, "tiny": 3}
MODEL_BYTES = 4 * sum(SIZES.values())
START = {name: np.sin(np.arange(size, dtype=np.float32) + size) for name, size in SIZES.items()}


def value_of(name, stamp):
    """Few elements differ between two stamps, as after a step, but some do in every chunk."""
    value = START[name].copy()
    value[stamp % 3 :: 97] += stamp
    return value


def told_to_report():
    return select.select([sys.stdin], [], [], 0)[0] and sys.stdin.readline()


def report(**figures):
    print(json.dumps({**figures, "descriptors": len(os.listdir("/proc/self/fd"))}), flush=True)


def resident_bytes():
    with open("/proc/self/status") as status:
        return sum(1024 * int(line.split()[1]) for line in status if line.startswith("RssAnon"))


def write(address, stamp):
    context = repliq.Context(alone=True, deltas="always")
    store = repliq.Store(context, "chaos", lazy=True)

    def commit(names):
        with store.begin() as change:
            for name in names:
                change[name] = value_of(name, stamp)
                change.set_metadata(name, str(stamp))

    commit(SIZES)
    print(store.serve(address, lease=1.5, pin_limit=4 * MODEL_BYTES), flush=True)
    longest, is_paused = 0.0, False
    while True:
        if order := told_to_report():
            is_paused = order == "pause\n"
            status = store.status()
            report(
                stamp=stamp,
                longest_commit=longest,
                followers=len(status.followers),
                pinned=status.pinned_bytes,
                evictions=status.evictions,
                memory=resident_bytes(),
            )
        time.sleep(random.choice([0, 0.002, 0.05]))
        if not is_paused:
            stamp += 1
            began = time.monotonic()
            commit(
                ["tiny", *(n for n in SIZES if random.random() < (0.05 if n == "seldom" else 0.8))]
            )
            longest = max(longest, time.monotonic() - began)


def require_whole(arrays, metadata, names=SIZES):
    for name in names:
        assert np.array_equal(arrays[name], value_of(name, int(metadata[name]))), f"{name} is wrong"


def follow(address, seed):
    choose = random.Random(seed)
    store = repliq.follow(
        address, shared_memory=seed % 2 == 0, deltas="always" if seed % 3 else "off"
    )
    live = {name: np.zeros(size, np.float32) for name, size in SIZES.items()}
    copy, applied = repliq.WorkingCopy.lend(store.context, live), None
    held, last, reads = [], 0, 0
    while True:
        if told_to_report():
            held.clear()
            report(
                reads=reads, stamp=int(store.snapshot().metadata["tiny"]), memory=resident_bytes()
            )
        snapshot = store.snapshot()
        assert snapshot.version >= last, "the version went backwards"
        last = snapshot.version
        try:
            match choose.randrange(5):
                case 0:
                    copy.stage(snapshot).apply()
                    applied = snapshot.metadata
                case 1:
                    require_whole(snapshot, snapshot.metadata)
                case 2:
                    require_whole(snapshot, snapshot.metadata, choose.sample(list(SIZES), 2))
                    held = [*held[-2:], snapshot]
                case 3:
                    old = held.pop(0) if held else snapshot
                    require_whole(old, old.metadata)
                case 4:
                    assert not store.verify().mismatches
            reads += 1
        except (repliq.EvictedError, repliq.TransportError):
            pass
        if applied:
            require_whole(live, applied)  # A pull that has failed has changed nothing.
        snapshot = old = None
        time.sleep(choose.random() / 20)


if __name__ == "__main__":
    {"write": write, "follow": follow}[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
