"""GPT-2 to every rank of one host, from Python, against sharing its pages by hand.

Every rank reads a byte of every page of every array before the clock stops.
"""

import json
import mmap
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import repliq
from mpi4py import MPI
from numpy.typing import NDArray
from results import CHECK_ONLY, report

WARM_UP, ROUNDS = 2, 1 if CHECK_ONLY else 15
WIDTH = 48 if CHECK_ONLY else 768
Floats = NDArray[np.float32]


def gpt2_sizes() -> Iterator[int]:
    yield from (50257 * WIDTH, 1024 * WIDTH, WIDTH, WIDTH)
    for _ in range(12):
        for rows, columns in [(1, 1), (WIDTH, 3), (WIDTH, 1), (1, 1), (WIDTH, 4), (4 * WIDTH, 1)]:
            yield from (rows * columns * WIDTH, columns * WIDTH)


world = MPI.COMM_WORLD
context = repliq.Context(world, devices="host")
ends = np.cumsum(list(gpt2_sizes()))
flat = np.zeros(ends[-1] if world.rank == 0 else 0, np.float32)
names = [f"array {index}" for index in range(len(ends))]
arrays = dict(zip(names, np.split(flat, ends[:-1]), strict=True)) if world.rank == 0 else None


def race(
    case: str, prepare: Callable[[], None], contenders: dict[str, Callable[[], Iterable[Floats]]]
) -> None:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    value = 0
    for _ in range(WARM_UP + ROUNDS):
        for name, work in contenders.items():
            value += 1
            flat.fill(value)
            prepare()
            world.Barrier()
            start = time.perf_counter()
            seen = [array[:: mmap.PAGESIZE // 4].min() for array in work()]
            world.Barrier()
            times[name].append(1e3 * (time.perf_counter() - start))
            if seen != [value] * len(names):
                sys.exit(f"{name} gave rank {world.rank} the wrong values")
    if world.rank == 0:
        medians = {name: statistics.median(each[WARM_UP:]) for name, each in times.items()}
        report(f"{case}.{world.size}ranks", medians, f"our cold run {times['repliq'][0]:.4g} ms")


def read(store: repliq.Store) -> list[Floats]:
    with store.snapshot() as pinned:
        return [np.from_dlpack(pinned[name]) for name in names]


def broadcast() -> None:
    store = repliq.Store(context, "weights")
    window = MPI.Win.Allocate_shared(flat.nbytes, comm=world)
    shared = np.frombuffer(window.Shared_query(0)[0], np.float32)
    views = np.split(shared, ends[:-1])

    def ours() -> list[Floats]:
        store.broadcast(arrays)
        return read(store)

    def by_window() -> list[Floats]:
        if world.rank == 0:
            shared[:] = flat
        world.Barrier()
        return views

    race("python.window", lambda: None, {"repliq": ours, "a shared MPI window": by_window})
    window.Free()


def load(path: Path) -> None:
    source = repliq.Store(context, "source")
    store = repliq.Store(context, "weights")

    def rewrite() -> None:
        if arrays is not None:
            source.update(arrays)
            source.save(path)

    def ours() -> list[Floats]:
        store.load(path)
        return read(store)

    def by_mapping() -> list[Floats]:
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            payload = np.frombuffer(
                mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8, offset=file.tell()
            )
        return [payload[slice(*header[name]["data_offsets"])].view(np.float32) for name in names]

    race("load.mmap", rewrite, {"repliq": ours, "every rank maps the cached file": by_mapping})


broadcast()
with tempfile.TemporaryDirectory() as folder:
    load(Path(world.bcast(os.path.join(folder, "model.safetensors"))))
