import weakref
from collections.abc import (
    Callable,
    ItemsView,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    ValuesView,
)
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

from . import _core
from ._arguments import (
    DTypeLike,
    Size,
    StreamLike,
    stream_on,
    to_bytes,
    to_duration,
    to_name,
    to_names,
)
from ._array import Array, ArrayLike, borrow_all
from ._context import Context, DeviceLike
from ._errors import ArgumentError, EvictedError, errors_for_all
from ._reports import PathLike, SyncReport, VerifyReport, sync_report, verify_report
from ._serving import ServerStatus, server_status
from ._shards import Box, Shard, borrow_shards, commit_options
from ._snapshot import Snapshot, to_key
from ._transaction import Transaction

if TYPE_CHECKING:
    from ._working_copy import WorkingCopy

_Result = TypeVar("_Result")
COMMIT_OF_SHARDS = "commit of shards"


class Store(MutableMapping[str, Any]):
    """Named arrays with one history of versions, replicated on every device of the job.

    Making one is collective. As a mapping it shows the newest version that this rank has, and each
    change is a commit, which only the writer may make. Two reads may see two versions; those of one
    `snapshot`, `items` or `values` cannot.
    """

    def __init__(
        self,
        context: Context,
        name: str,
        *,
        lazy: bool = False,
        writer: int = 0,
        pin_limit: Size | None = None,
    ) -> None:
        with context._input_to("the making of a store"):
            name, limit = to_name(name), None if pin_limit is None else to_bytes(pin_limit)
        self._adopt(context, _core.Store(context._core, name, lazy, writer, limit), lazy)

    def _adopt(self, context: Context, core: _core.Store, lazy: bool) -> None:
        self._core = core
        self._identity = object()
        self.context = context
        self.name = core.name
        self.lazy = lazy
        self._stop_serving: weakref.finalize[[], Store] | None = None

    @property
    def writer(self) -> int:
        return self._core.writer

    @property
    def version(self) -> int:
        return self._core.version

    def snapshot(self) -> Snapshot:
        return Snapshot(self.context, self._core.snapshot(), self._identity)

    def wait_for(self, version: int, *, timeout: float) -> bool:
        """Says whether this rank has that version, or a later one, within `timeout` seconds."""
        return self._core.wait_for(max(version, 0), to_duration(timeout))

    def checkout(self, device: DeviceLike = None) -> "WorkingCopy":
        """A writable copy of every array of the newest version, sorted by name, with no ties."""
        from ._working_copy import WorkingCopy  # That module imports this one.

        return WorkingCopy(self.context, self._core.checkout(self.context.device(device)))

    def read(self, name: str, device: DeviceLike = None, *, box: Box | None = None) -> Array:
        """The replica on `device`, fetched first if need be. Of a `box`, no more is fetched."""
        if box is not None:
            return self._with_newest(lambda pinned: pinned.read(name, device, box=box))
        return Array(self.context._core, self._core.get(to_key(name), self.context.device(device)))

    def begin(self, *, stream: StreamLike = None) -> Transaction:
        """Raises unless this rank is the writer.

        GPU arrays are read in the order of `stream`. Without one, they have been read on return.
        """
        return Transaction(self.context, self._core.begin(), stream)

    def sync(self, names: Iterable[str] | None = None) -> SyncReport:
        """Collective. Every rank gets the newest version; if it is lazy, only `names` move."""
        if names is None:
            return sync_report(self._core.sync())
        with self._input_to("sync"):
            names = to_names(names)
        return sync_report(self._core.sync_names(names))

    def broadcast(
        self,
        arrays: Mapping[str, ArrayLike] | None = None,
        *,
        root: int = 0,
        stream: StreamLike = None,
    ) -> SyncReport:
        """Collective. Makes `root` the writer, commits its `arrays` as one version, and syncs.

        Other ranks may pass nothing. What they do pass must match in dtype and shape.
        """
        with self._input_to(f"broadcast from rank {root}"):
            if arrays is None and root == self.context.rank:
                raise ArgumentError("the root has passed no arrays")
            views = borrow_all(self.context._core, {} if arrays is None else arrays, stream)
            devices = (view.value.device for view in views if view.value.device.kind == "cuda")
            order = stream_on(next(devices, self.context.device()), stream)
        return sync_report(self._core.broadcast(views, root, order))

    def commit_shards(
        self,
        shards: Iterable[Shard] = (),
        *,
        dtype: DTypeLike = None,
        keep_dtype: Iterable[str] = (),
        metadata: Mapping[str, str] | None = None,
        stream: StreamLike = None,
    ) -> int:
        """Collective, on a lazy store. Makes one version from all ranks' shards, and returns it.

        Each rank keeps its own, and readers fetch from there. The shards of a name must cover its
        array, and agree where they overlap. The keywords are those of `WorkingCopy.commit`.
        """
        with self._input_to(COMMIT_OF_SHARDS):
            views = borrow_shards(self.context._core, shards, stream)
            gpus = {view.device for view in views if view.device.kind == "cuda"}
            if len(gpus) > 1:
                raise ArgumentError("the shards lie on several GPUs; give each GPU a rank")
            device = next(iter(gpus), self.context.device())
            order, options = stream_on(device, stream), commit_options(dtype, keep_dtype, metadata)
        version = self._core.commit_shards(views, order, options)
        if gpus and stream is None:  # As in a transaction, they have then been read on return.
            self.context._core.mark(device, order).wait()
        return version

    def _input_to(self, action: str) -> AbstractContextManager[None]:
        return errors_for_all(lambda cause: self._core.refuse(action, cause))

    def hand_over(self, rank: int) -> None:
        """Collective. Syncs, then makes `rank` the writer."""
        self._core.hand_over(rank)

    def verify(self) -> VerifyReport:
        """Collective. Syncs, then hashes every resident replica and compares them."""
        return verify_report(self._core.verify())

    def repair(self) -> VerifyReport:
        """Collective. The same, and rewrites those that differ."""
        return verify_report(self._core.repair())

    def load(
        self,
        checkpoint: PathLike,
        *,
        root: int = 0,
        replace: bool = False,
        on_devices: bool = False,
        striped: bool = True,
    ) -> SyncReport:
        """Collective. Commits what `root` finds there as one version.

        With `replace`, all other arrays go. The arrays wait in host memory until they are read,
        unless `on_devices`. Ranks that see the same files read a part each, if `striped`.
        """
        return sync_report(self._core.load(checkpoint, root, replace, on_devices, striped))

    def save(self, path: PathLike, *, shard_bytes: Size = 0) -> None:
        """As `Snapshot.save`, and not collective."""
        self._with_newest(lambda pinned: pinned.save(path, shard_bytes=shard_bytes))

    def save_all(self, path: PathLike, *, shard_bytes: Size = 0) -> None:
        """Collective. One rank per node saves, or every rank if `path` has "{rank}" in it."""
        with self._input_to("save_all"):
            shard_bytes = to_bytes(shard_bytes)
        self._core.save_all(path, shard_bytes)

    def serve(
        self,
        address: str,
        *,
        token: str | None = None,
        lease: float = 10,
        pin_limit: Size | None = None,
    ) -> str:
        """Lets processes outside the job follow this lazy store, and returns the address for them.

        `address` is HOST:PORT, where the port may be 0. It needs a token. Not collective: one rank
        serves, whichever is the writer, until the store is dropped or the context closes.
        A follower that is silent for `lease` seconds is evicted. So are old versions once followers
        pin more than `pin_limit`, which by default is four times the store's size.
        """
        limit = None if pin_limit is None else to_bytes(pin_limit)
        address = self._core.serve(to_name(address, "an address"), token, to_duration(lease), limit)
        # A destructor would wait with the GIL for a thread that may need it to log.
        self._stop_serving = weakref.finalize(self, self._core.stop_serving)
        self._stop_serving.atexit = False
        return address

    def stop_serving(self) -> None:
        if self._stop_serving is not None:
            self._stop_serving()

    def status(self) -> ServerStatus:
        """On the rank that serves: the version, and how each follower is doing."""
        return server_status(self._core.status())

    def _with_newest(self, read: Callable[[Snapshot], _Result]) -> _Result:
        """Gives `read` a snapshot, and a newer one if that is evicted under it."""
        for _ in range(7):
            with self.snapshot() as pinned:
                try:
                    return read(pinned)
                except EvictedError:
                    if not self.wait_for(pinned.version + 1, timeout=5):
                        raise
        return read(self.snapshot())

    def __getitem__(self, name: str) -> Array:
        return self.read(name)

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        with self.begin() as change:
            change[name] = value

    def __delitem__(self, name: str) -> None:
        with self.begin() as change:
            del change[to_key(name)]

    def update(self, arrays: Any = (), /, **more: Any) -> None:
        """Sets them all in one version."""
        with self.begin() as change:
            change.update(arrays if isinstance(arrays, Mapping) else dict(arrays))
            change.update(more)

    def clear(self) -> None:
        """Erases them all in one version."""
        with self.begin() as change:
            for name in self.snapshot()._every_name():
                del change[name]

    def items(self) -> ItemsView[str, Array]:
        return self.snapshot().items()

    def values(self) -> ValuesView[Array]:
        return self.snapshot().values()

    def __contains__(self, name: object) -> bool:
        return name in self.snapshot()

    def __iter__(self) -> Iterator[str]:
        return iter(self.snapshot())

    def __len__(self) -> int:
        return len(self.snapshot())

    # Mapping's own would fetch every array.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<repliq.Store {self.name!r} at version {self.version}, with {len(self)} arrays>"
