"""Brings readers that hear of versions at their own pace to one of them."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from ._errors import Error, MismatchError
from ._snapshot import Snapshot
from ._store import Store

Gather = Callable[[Any], Sequence[Any]]
"""Collective among the readers. Takes a value that can be pickled, and returns each reader's."""
_Result = TypeVar("_Result")
_ROUNDS, _PAUSE = 600, 0.05


def together(gather: Gather, work: Callable[[], _Result]) -> _Result:
    """Collective. If `work` fails on any reader, it fails on all."""
    try:
        result = work()
    except Exception as error:
        gather(str(error) or repr(error))
        raise
    for reader, cause in enumerate(gather(None)):
        if cause is not None:
            raise Error(f"reader {reader} has failed: {cause}")
    return result


def newest_in_common(gather: Gather, snapshots: Iterable[Snapshot]) -> Snapshot | None:
    """Collective. Every reader gets the same version, or else none does."""
    own = {each.id: each for each in sorted(snapshots, key=lambda each: -each.version)}
    first, *others = gather(list(own))
    return next((own[id_] for id_ in first if all(id_ in other for other in others)), None)


def same_snapshot(gather: Gather, store: Store) -> Snapshot:
    """Collective. One version for all, which is no older than the one that any of them has now."""
    seen: list[Snapshot] = []
    for _ in range(_ROUNDS):
        seen = [*(each for each in seen[-2:] if each.version != store.version), store.snapshot()]
        if (common := newest_in_common(gather, seen)) is not None:
            return common
        time.sleep(_PAUSE)
    raise MismatchError(
        f"the readers of store {store.name!r} have had no version in common for "
        f"{_ROUNDS * _PAUSE:.0f} s; this one has version {store.version}"
    )
