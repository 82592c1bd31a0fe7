import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy as shallow_copy

from . import _core
from ._arguments import DTypeLike, StreamLike, stream_on, to_dtype, to_name, to_shape
from ._array import Array, ArrayLike, borrow_all
from ._context import Context, DeviceLike
from ._errors import ArgumentError, NotFoundError
from ._reports import SyncReport, sync_report
from ._shards import Shard, borrow_shards, commit_options
from ._snapshot import Snapshot
from ._store import COMMIT_OF_SHARDS, Store


class _LastWrite:
    """The end of repliq's queued writes to some arrays, which whoever takes one must follow."""

    mark: _core.Mark | None = None

    def __call__(self) -> _core.Mark | None:
        return self.mark


class WorkingCopy(Mapping[str, Array]):
    """Writable arrays on one device, whose addresses never change.

    Make one with `lend`, `lend_shards`, `allocate` or `Store.checkout`. On a GPU, a call reads and
    writes the arrays in the order of its `stream`. Only `broadcast` is collective, and the `commit`
    of shards.
    """

    def __init__(self, context: Context, core: _core.WorkingCopy) -> None:
        self.context = context
        self._core = core
        self._written = _LastWrite()
        self._arrays: dict[str, Array] = {}
        for array in core.arrays():
            self._arrays.setdefault(array.name, Array(context._core, array.value, self._written))

    @staticmethod
    def lend(
        context: Context,
        arrays: Mapping[str, ArrayLike],
        *,
        device: DeviceLike = None,
        stream: StreamLike = None,
    ) -> "WorkingCopy":
        """Uses the caller's arrays where they lie, and keeps them alive.

        They may be strided, or overlap. Names for the very same array are tied, and count once.
        `device` is needed only to choose among logical devices that share their memory.
        """
        place = None if device is None else context.device(device)
        views = borrow_all(context._core, arrays, stream, place, to_write=True)
        return WorkingCopy(context, _core.WorkingCopy.lend(context._core, views))

    @staticmethod
    def lend_shards(
        context: Context,
        shards: Iterable[Shard],
        *,
        device: DeviceLike = None,
        stream: StreamLike = None,
    ) -> "WorkingCopy":
        """The same for boxes of larger arrays. A pull then fetches only those.

        Of several shards under one name, `copy[name]` is the first.
        """
        place = None if device is None else context.device(device)
        views = borrow_shards(context._core, shards, stream, place, to_write=True)
        return WorkingCopy(context, _core.WorkingCopy.of_shards(context._core, views))

    @staticmethod
    def allocate(
        context: Context,
        arrays: Mapping[str, tuple[DTypeLike, int | Sequence[int]]],
        *,
        device: DeviceLike = None,
    ) -> "WorkingCopy":
        """Packed and zeroed arrays of those dtypes and shapes, which average faster than lent."""
        infos = [
            _core.ArrayInfo(to_name(name), to_dtype(dtype), to_shape(shape))
            for name, (dtype, shape) in arrays.items()
        ]
        core = _core.WorkingCopy.allocate(context._core, context.device(device), infos)
        return WorkingCopy(context, core)

    def zeros_like(self) -> "WorkingCopy":
        return WorkingCopy(self.context, self._core.zeros_like())

    @property
    def device(self) -> _core.Device:
        return self._core.device

    @property
    def valid(self) -> bool:
        """False after a pull or a reduction has failed halfway, until the next pull or zero."""
        return self._core.valid

    def zero(self, *, stream: StreamLike = None) -> None:
        order = stream_on(self.device, stream)
        self._core.zero(order)
        self._note_write(order)

    def pull(
        self,
        source: Store | Snapshot,
        *,
        stream: StreamLike = None,
        everything: bool = True,
        stage_on_host: bool = True,
        cast: bool = False,
    ) -> int:
        """Gives every array its bytes in the newest version, or a snapshot's, and returns that.

        All is fetched and checked before anything is written. With `everything=False` it writes
        only the arrays that the store has changed since the last pull or commit. With `cast`, a
        float array may have another dtype in the store.
        """
        order = stream_on(self.device, stream)
        version = with_pin(
            source,
            lambda pinned: self._core.pull(pinned._core, order, everything, stage_on_host, cast),
        )
        self._note_write(order)
        return version

    def stage(
        self,
        source: Store | Snapshot,
        *,
        everything: bool = True,
        stage_on_host: bool = True,
        cast: bool = False,
    ) -> "StagedPull":
        """Starts the slow half of a pull, and leaves the arrays free for use until its `apply`."""
        return StagedPull(
            self, self._core.stage(pin(source)._core, everything, stage_on_host, cast)
        )

    def commit(
        self,
        store: Store,
        *,
        stream: StreamLike = None,
        dtype: DTypeLike = None,
        keep_dtype: Iterable[str] = (),
        metadata: Mapping[str, str] | None = None,
    ) -> int:
        """Sets every array in one version, and returns it. Collective, if they are shards.

        Float arrays are cast to `dtype` on their device, except those that `keep_dtype` names.
        `metadata` is set in the same version.
        """
        with (
            store._input_to(COMMIT_OF_SHARDS) if self._core.is_sharded else contextlib.nullcontext()
        ):
            order, options = (
                stream_on(self.device, stream),
                commit_options(dtype, keep_dtype, metadata),
            )
        return self._core.commit(store._core, order, options)

    def broadcast(self, store: Store, *, root: int = 0, stream: StreamLike = None) -> SyncReport:
        """Collective. Commits `root`'s arrays as one version, and pulls it on every other rank."""
        with store._input_to(name_lent_broadcast(root)):
            order = stream_on(self.device, stream)
        report = self._core.broadcast(store._core, root, order)
        self._note_write(order)
        return sync_report(report)

    def _write_to(self, change: _core.Transaction, stream: StreamLike) -> None:
        self._core.write_to(change, stream_on(self.device, stream))

    def _note_write(self, stream: _core.Stream) -> None:
        self._written.mark = self.context._core.mark(self.device, stream)

    def __getitem__(self, name: str) -> Array:
        if name not in self._arrays:
            raise NotFoundError(f"there is no array {name!r} in the working copy")
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<repliq.WorkingCopy of {len(self)} arrays on {repr(self.device)[1:-1]}>"


class StagedPull:
    """The slow half of a pull, on its way in the background. Dropping it changes nothing."""

    def __init__(self, copy: WorkingCopy, core: _core.StagedPull) -> None:
        self._copy = copy
        self._core = core

    def done(self) -> bool:
        """Whether `apply` would have only the local copy to do."""
        return self._core.done()

    def wait(self) -> None:
        """Waits for that, and raises if `apply` would refuse the version. It writes nothing."""
        self._core.wait()

    def apply(self, *, stream: StreamLike = None) -> int:
        order = stream_on(self._copy.device, stream)
        version = self._core.apply(order)
        self._copy._note_write(order)
        return version


def name_lent_broadcast(root: int) -> str:
    return f"broadcast of a working copy from rank {root}"


def pin(source: Store | Snapshot) -> Snapshot:
    """One of its own, which the caller cannot release."""
    if not isinstance(source, Store | Snapshot):
        raise ArgumentError(f"expected a Store or a Snapshot, not {type(source).__name__}")
    if isinstance(source, Snapshot):
        return shallow_copy(source)
    source._core.require_live_writer()
    return source.snapshot()


def with_pin(source: Store | Snapshot, pull: Callable[[Snapshot], int]) -> int:
    """A pull from a store may have any version, and so outlives the eviction of one."""
    if not isinstance(source, Store):
        return pull(pin(source))
    source._core.require_live_writer()
    return source._with_newest(pull)
