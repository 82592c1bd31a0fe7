"""Brings readers that hear of versions at their own pace to one of them."""

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from ._errors import Error, EvictedError, MismatchError, local_error
from ._snapshot import Snapshot
from ._store import Store
from ._working_copy import pin

Gather = Callable[[Any], Sequence[Any]]
"""Collective among the readers. Takes a value that can be pickled, and returns each reader's."""
_Result = TypeVar("_Result")
_ROUNDS, _PAUSE = 600, 0.05


def together(gather: Gather, work: Callable[[], _Result]) -> _Result:
    """Collective. If `work` fails on any reader, it fails on all, with one class of error."""
    try:
        result = work()
    except Exception as error:
        code = error.code if isinstance(error, Error) else Error.code
        if (first := _first_failure(gather((code, str(error) or repr(error))))).code == code:
            raise
        raise first from error
    if any(failures := gather(None)):
        raise _first_failure(failures)
    return result


def _first_failure(failures: Sequence[tuple[str, str] | None]) -> Error:
    reader, (code, cause) = next((at, each) for at, each in enumerate(failures) if each)
    return local_error(code, f"reader {reader} has failed: {cause}")


def newest_in_common(gather: Gather, snapshots: Iterable[Snapshot]) -> Snapshot | None:
    """Collective. Every reader gets the same version, or else none does."""
    own = {each.id: each for each in sorted(snapshots, key=lambda each: -each.version)}
    first, *others = gather(list(own))
    return next((own[id_] for id_ in first if all(id_ in other for other in others)), None)


def same_snapshot(gather: Gather, store: Store) -> Snapshot:
    """Collective. One version for all, which is no older than the one that any of them has now."""
    seen: list[Snapshot] = []
    for _ in range(_ROUNDS):
        newest = together(gather, lambda: pin(store))
        seen = [*(each for each in seen[-2:] if each.version != newest.version), newest]
        if (common := newest_in_common(gather, seen)) is not None:
            return common
        time.sleep(_PAUSE)
    raise MismatchError(
        f"the readers of store {store.name!r} have had no version in common for "
        f"{_ROUNDS * _PAUSE:.0f} s; this one has version {store.version}"
    )


def with_same_snapshot(
    gather: Gather, store: Store, read: Callable[[Snapshot], _Result]
) -> _Result:
    """Collective, and so is `read`. It gets a newer version if one is evicted under it."""
    for _ in range(7):
        with same_snapshot(gather, store) as pinned:
            try:
                return read(pinned)
            except EvictedError:
                wait = functools.partial(store.wait_for, pinned.version + 1, timeout=5)
                if not all(gather(together(gather, wait))):
                    raise
    return read(same_snapshot(gather, store))
