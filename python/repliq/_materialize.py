"""Fills a module that was made on the meta device, from a checkpoint or a store."""

import collections
import functools
import json
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from . import _core, _transformers
from ._context import Context
from ._errors import Error, FatalError, make_error
from ._fill_plan import FillPlan, Rename, name_some
from ._filling import Filling
from ._module_tensors import unwrapped
from ._reports import ArrayInfo, PathLike, array_infos
from ._snapshot import Snapshot
from ._store import Store
from ._working_copy import pin

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class FillReport:
    unused: tuple[str, ...]
    """The stored arrays for which the module has no place."""
    converted: tuple[str, ...]
    """The module's tensors that were stored in another dtype."""
    computed: tuple[str, ...]
    """The module's tensors that were not stored, and that it has computed itself."""


def materialize(
    context: Context,
    module: nn.Module,
    source: PathLike | Store | Snapshot,
    *,
    root: int = 0,
    ignore: Iterable[str] = (),
    rename: Rename | None = None,
) -> FillReport:
    """Gives a module on the meta device its tensors, on this rank's device and in its own dtypes.

    From a checkpoint, which `root` must see, this is collective. From a store it is not. Whatever
    would stay unfilled is an error, unless `ignore` has its name or that of a submodule above it.
    After any error the module is as it was. Make its optimizer afterwards.

    `rename` gives the module's name for a stored one, or None to leave that array out.
    """
    module = unwrapped(module)

    def begin(stored: Mapping[str, ArrayInfo], is_checkpoint: bool) -> Filling:
        plan = FillPlan(module, stored, ignore, rename, is_checkpoint)
        surprising = [n for n in plan.unused if not _transformers.may_be_left_over(module, n)]
        if surprising and rename is None:
            message = f"the module has no place for {name_some(surprising)}"
            warnings.warn(message, stacklevel=4 if is_checkpoint else 3)
        return Filling(context, plan)

    if isinstance(source, Store | Snapshot):
        with pin(source) as pinned:
            filling = begin(pinned.describe() | array_infos(pinned._core.unsaved_arrays()), False)
            filling.fill(pinned, filling.plan.clusters)
    else:
        with context._input_to(f"the opening of a checkpoint by rank {root}"):
            path, root = os.fspath(source), operator.index(root)
        checkpoint = _core.Checkpoint(context._core, path, root)
        stored = array_infos(checkpoint.arrays())
        filling = _together(context, functools.partial(begin, stored, True))
        _pass_through_a_store(context, checkpoint, filling)
        context.all_gather(b"")  # Memory that a node shares is free once all its ranks have let go.
        context.reclaim()
    filling.assign()
    plan = filling.plan
    return FillReport(tuple(plan.unused), tuple(plan.converted), tuple(plan.computed))


def _pass_through_a_store(context: Context, checkpoint: _core.Checkpoint, filling: Filling) -> None:
    clusters = collections.defaultdict(list)
    for cluster in filling.plan.clusters:
        arrays = {name for w in cluster for source in w.sources for name in source.arrays}
        clusters[tuple(sorted(arrays))].append(cluster)
    # Ranks may have different modules, such as the stages of a pipeline.
    texts = set(context.all_gather(json.dumps(list(clusters)).encode()))
    groups = {tuple(group) for text in texts for group in json.loads(text)}
    store = Store(context, "a checkpoint on its way into a module")
    for part in _cut_into_parts(groups, filling.plan.stored):
        checkpoint.load(store._core, [name for group in part for name in group])
        mine = [cluster for group in part for cluster in clusters[group]]
        _together(context, functools.partial(filling.fill, store.snapshot(), mine))


def _cut_into_parts(
    groups: Iterable[tuple[str, ...]], stored: Mapping[str, ArrayInfo]
) -> Iterator[list[tuple[str, ...]]]:
    """In the order of the files. A group stays together, to be compared or fused."""
    position = {name: at for at, name in enumerate(stored)}
    ordered = sorted(groups, key=lambda group: [position[name] for name in group])
    sizes = [sum(stored[name].nbytes for name in group) for group in ordered]
    room = min(max(sum(sizes) // 16, 8 << 20), 1 << 30)
    part: list[tuple[str, ...]] = []
    taken = 0
    for group, size in zip(ordered, sizes, strict=True):
        if part and taken + size > room:
            yield part
            part, taken = [], 0
        part.append(group)
        taken += size
    if part:
        yield part


def _together(context: Context, work: Callable[[], _Result]) -> _Result:
    """Collective. If any rank's `work` raises, every rank raises the same AgreedError."""
    failure = None
    try:
        result = work()
    except FatalError:
        raise
    except Exception as error:
        failure = error
    own = b"" if failure is None else json.dumps([_code_of(failure), str(failure)]).encode()
    answers = context.all_gather(own)
    if failed := [rank for rank, answer in enumerate(answers) if answer]:
        code, message = json.loads(answers[failed[0]])
        raise make_error(
            "agreed", _core.ErrorCode[code], f"rank {failed[0]}: {message}", failed
        ) from failure
    return result


def _code_of(error: Exception) -> str:
    if isinstance(error, Error):
        return error.code
    # PyTorch has no class for a lack of host memory.
    lacks_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return "out_of_memory" if lacks_memory or "can't allocate memory" in str(error) else "other"
