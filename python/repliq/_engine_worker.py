"""One worker of an inference engine, which follows a trainer and takes only its own slices."""

import logging
import threading
from collections.abc import Mapping, Sequence
from typing import Protocol

from ._errors import (
    ArgumentError,
    Error,
    EvictedError,
    MismatchError,
    NotFoundError,
    TransportError,
)
from ._follower import Follower
from ._reports import ArrayInfo
from ._same_version import Gather, newest_in_common, same_snapshot, together
from ._snapshot import Snapshot

Layout = Mapping[str, ArrayInfo]
Boxes = Sequence[tuple[str, tuple[slice, ...]]]
_log = logging.getLogger("repliq")


class Model(Protocol):
    """This worker's part of the engine's model."""

    def plan(self, layout: Layout) -> Boxes:
        """What it needs of such arrays. Raises if they do not fill it. It touches no weight."""

    def load(self, snapshot: Snapshot) -> None:
        """Writes the weights from a version with the layout of the last plan that was accepted."""


class EngineWorker:
    """It fetches each new version in the background. All workers make the same calls together."""

    def __init__(
        self, store: Follower, model: Model, gather: Gather, *, has_every_expert: bool = True
    ) -> None:
        """Without `has_every_expert`, the workers together may use only some of an array."""
        self._store = store
        self._model = model
        self._gather = gather
        self._uses_everything = has_every_expert
        self._planned: tuple[Layout, Boxes] | None = None
        # The newest version that has been fetched, and after how many reconnections it came.
        self._fetched: tuple[Snapshot, int] | None = None
        self._has_news = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(
            target=self._fetch_ahead, name="repliq-prefetch", daemon=True
        )
        self._thread.start()

    def prepare(self) -> bool:
        """Plans for the newest version, so that fetching can begin. Says whether there is one."""
        snapshot = same_snapshot(self._gather, self._store)
        if snapshot.writer_version > 0:
            self._plan(snapshot)
        return snapshot.writer_version > 0

    def update(self, version: int | None = None) -> int:
        """Loads the trainer's `version`, or its newest, and returns the trainer's number for it.

        No weight is touched until every worker has accepted the version, and has its slices.
        """
        snapshot = self._choose(version)
        boxes = self._plan(snapshot)
        together(self._gather, lambda: snapshot.prefetch_boxes(boxes, on_host=True).wait())
        together(self._gather, lambda: self._model.load(snapshot))
        return snapshot.writer_version

    def close(self) -> None:
        self._is_closed = True
        self._has_news.set()
        self._store.close()
        self._thread.join()

    def _choose(self, version: int | None) -> Snapshot:
        # Numbers start again when a trainer does, so only what came over this connection counts.
        fetched, reconnections = self._fetched or (None, -1)
        link = self._store.connection()
        is_current = link.connected and reconnections == link.reconnections
        held = (
            [fetched]
            if fetched is not None and is_current and fetched.writer_version == version
            else []
        )
        together(self._gather, lambda: None if held else self._store.sync())
        if version is None:
            snapshot = same_snapshot(self._gather, self._store)
            if snapshot.writer_version == 0:
                raise NotFoundError("the trainer has not committed a version yet")
            return snapshot
        newest = self._store.snapshot()
        held += [newest] if newest.writer_version == version > 0 else []
        if (common := newest_in_common(self._gather, held)) is None:
            raise NotFoundError(
                f"not every worker has version {version} of store {self._store.name!r}, whose "
                f"newest is {newest.writer_version}; ask for that, or for no version in particular"
            )
        return common

    def _plan(self, snapshot: Snapshot) -> Boxes:
        layout = snapshot.describe()
        if self._planned is None or self._planned[0] != layout:
            self._planned = None
            try:
                boxes = together(self._gather, lambda: self._model.plan(layout))
                self._require_used_up(layout, boxes)
            except Error as error:
                raise ArgumentError(
                    f"version {snapshot.writer_version} is refused, and no weight has changed: "
                    f"{error}"
                ) from error
            self._planned = layout, boxes
            self._has_news.set()
        return self._planned[1]

    def _require_used_up(self, layout: Layout, boxes: Boxes) -> None:
        """A loader takes its slice of an array that is too large without a word."""
        used: dict[str, list[int]] = {}
        for ends in self._gather([(name, [each.stop for each in box]) for name, box in boxes]):
            for name, end in ends:
                used[name] = list(map(max, end, used.get(name, end)))
        for name, shape in used.items():
            if self._uses_everything and tuple(shape) != layout[name].shape:
                raise MismatchError(
                    f"array {name!r} has shape {list(layout[name].shape)}, and the model takes "
                    f"{shape}"
                )

    def _fetch_ahead(self) -> None:
        seen = 0
        while not self._is_closed:
            try:
                if self._has_news.is_set() or self._store.wait_for(seen + 1, timeout=0.1):
                    self._has_news.clear()
                    seen = self._fetch_newest()
            except Error as error:
                # An update meets the same error, or fetches by itself.
                if not self._is_closed and not isinstance(error, EvictedError | TransportError):
                    _log.warning("cannot fetch the next weights ahead: %s", error)
                self._has_news.wait(1)

    def _fetch_newest(self) -> int:
        reconnections = self._store.connection().reconnections
        snapshot, planned = self._store.snapshot(), self._planned
        if planned is not None and planned[0] == snapshot.describe():
            snapshot.prefetch_boxes(planned[1], on_host=True).wait()
            self._fetched = snapshot, reconnections
        return snapshot.version
