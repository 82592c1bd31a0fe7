from collections.abc import Iterable, Iterator, Mapping

from . import _core
from ._arguments import Size, to_bytes, to_name, to_names
from ._array import Array
from ._context import Context, DeviceLike
from ._core import Prefetch
from ._errors import ArgumentError, NotFoundError
from ._reports import ArrayInfo, PathLike, array_infos
from ._shards import Box, to_box


def to_key(name: object) -> str:
    """A mapping has no key that could not be a name."""
    try:
        return to_name(name)
    except ArgumentError as error:
        raise NotFoundError(str(error)) from None


class Snapshot(Mapping[str, Array]):
    """One version of a whole store, unchanged by later commits.

    It pins that version until `release`, the end of a `with` block, or its own. Arrays that have
    been read from it outlive it.
    """

    def __init__(self, context: Context, core: _core.Snapshot, identity: object) -> None:
        self._identity = identity
        self._context = context
        self._pinned: _core.Snapshot | None = core
        self.version = core.version
        self.id = core.id
        """Names the version in every process that has it, through restarts of a server."""
        self.writer_version = core.writer_version
        """The number that its commit returned. A follower's own differs after a restart."""

    @property
    def _core(self) -> _core.Snapshot:
        if self._pinned is None:
            raise ArgumentError(f"the snapshot of version {self.version} has been released")
        return self._pinned

    @property
    def metadata(self) -> dict[str, str]:
        return self._core.metadata

    def describe(self) -> dict[str, ArrayInfo]:
        """Every array's dtype and shape, with nothing fetched."""
        return array_infos(self._core.arrays())

    def read(self, name: str, device: DeviceLike = None, *, box: Box | None = None) -> Array:
        """The replica on `device`, fetched first if need be. Of a `box`, no more is fetched."""
        key, place = to_key(name), self._context.device(device)
        if box is None:
            return Array(self._context._core, self._core.get(key, place))
        core = self._core.get_box(key, to_box(box, self._core.info(key)), place)
        return Array(self._context._core, core)

    def is_resident(self, name: str, device: DeviceLike = None, *, box: Box = ()) -> bool:
        key = to_key(name)
        return self._core.is_resident(
            key, to_box(box, self._core.info(key)), self._context.device(device)
        )

    def prefetch_boxes(
        self, boxes: Iterable[tuple[str, Box]], device: DeviceLike = None, *, on_host: bool = False
    ) -> Prefetch:
        """Starts fetching those boxes of arrays: to `device`, or `on_host` as for a pull."""
        named = [
            _core.NamedBox(name, to_box(box, self._core.info(to_key(name)))) for name, box in boxes
        ]
        return self._core.prefetch_boxes(named, None if on_host else self._context.device(device))

    def prefetch(self, names: Iterable[str] | None = None, device: DeviceLike = None) -> Prefetch:
        """Starts fetching those arrays, or all."""
        wanted = to_names(self._every_name() if names is None else names)
        return self._core.prefetch(wanted, self._context.device(device))

    def save(self, path: PathLike, *, shard_bytes: Size = 0) -> None:
        """Writes safetensors. Whenever it fails, `path` has the old checkpoint or the new one."""
        self._core.save(path, to_bytes(shard_bytes))

    def release(self) -> None:
        self._pinned = None

    def _every_name(self) -> list[str]:
        return [info.name for info in self._core.arrays() + self._core.unsaved_arrays()]

    def __getitem__(self, name: str) -> Array:
        return self.read(name)

    def __contains__(self, name: object) -> bool:
        try:
            return self._core.contains(to_key(name))
        except NotFoundError:
            return False

    def __iter__(self) -> Iterator[str]:
        return (info.name for info in self._core.arrays())

    def __len__(self) -> int:
        return self._core.size

    # Mapping's own would fetch every array.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<repliq.Snapshot of version {self.version}>"
