"""Fills a module that was made on the meta device, from a checkpoint or a store."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from . import _core, _transformers
from ._context import Context
from ._errors import ArgumentError, Error, FatalError, make_error
from ._filling import Filling, Rename, name_some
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
    if isinstance(source, Store | Snapshot):
        with pin(source) as pinned:
            stored = pinned.describe() | array_infos(pinned._core.unsaved_arrays())
            filling = Filling(context, module, stored, ignore, rename, is_checkpoint=False)
            filling.fill(pinned, filling.weights)
    else:
        filling = _fill_from_checkpoint(
            context,
            source,
            root,
            lambda stored: Filling(context, module, stored, ignore, rename, is_checkpoint=True),
        )
    filling.assign()
    surprising = [n for n in filling.unused if not _transformers.may_be_left_over(module, n)]
    if surprising and rename is None:
        warnings.warn(f"the module has no place for {name_some(surprising)}", stacklevel=2)
    return FillReport(tuple(filling.unused), tuple(filling.converted), tuple(filling.computed))


def _fill_from_checkpoint(
    context: Context, path: PathLike, root: int, begin: Callable[[Mapping[str, ArrayInfo]], Filling]
) -> Filling:
    with context._input_to(f"the opening of a checkpoint by rank {root}"):
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"expected a path, a Store or a Snapshot, not {type(path).__name__}")
    checkpoint = _core.Checkpoint(context._core, path, root)
    stored = array_infos(checkpoint.arrays())
    filling = _together(context, lambda: begin(stored))

    # Ranks may have different modules, such as the stages of a pipeline.
    own = json.dumps([weight.sources for weight in filling.weights]).encode()
    groups = {tuple(g) for text in set(context.all_gather(own)) for g in json.loads(text)}
    weights = {tuple(weight.sources): weight for weight in filling.weights}
    store = Store(context, "a checkpoint on its way into a module", writer=root)
    for part in _cut_into_parts(groups, stored):
        checkpoint.load(store._core, [name for group in part for name in group])
        mine = [weights[group] for group in part if group in weights]
        _together(context, lambda: filling.fill(store.snapshot(), mine))  # noqa: B023
    del store
    context.all_gather(b"")  # Memory that a node shares is free once all its ranks have let go.
    context.reclaim()
    return filling


def _cut_into_parts(
    groups: Iterable[tuple[str, ...]], stored: Mapping[str, ArrayInfo]
) -> Iterator[list[tuple[str, ...]]]:
    """In the order of the files. A group of tied names stays together, to be compared."""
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
