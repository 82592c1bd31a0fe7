import os
from dataclasses import dataclass
from pathlib import Path

from . import _core

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class SyncReport:
    """What a collective call replicated. Every rank gets the same."""

    version: int
    arrays: int
    bytes: int
    transports: tuple[str, ...]


@dataclass(frozen=True)
class Mismatch:
    name: str
    rank: int
    device: int
    repaired: bool


@dataclass(frozen=True)
class VerifyReport:
    """The outcome of comparing all replicas. Every rank gets the same."""

    version: int
    digest: int
    replicas: int
    mismatches: tuple[Mismatch, ...]


@dataclass(frozen=True)
class ArrayInfo:
    """What an array is, without its bytes."""

    dtype: str
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class CheckpointInfo:
    files: tuple[Path, ...]
    arrays: dict[str, ArrayInfo]
    metadata: dict[str, str]
    warnings: tuple[str, ...]


def sync_report(core: _core.SyncReport) -> SyncReport:
    return SyncReport(core.version, core.arrays, core.bytes, tuple(core.transports))


def verify_report(core: _core.VerifyReport) -> VerifyReport:
    found = (Mismatch(each.name, each.rank, each.device, each.repaired) for each in core.mismatches)
    return VerifyReport(core.version, core.digest, core.replicas, tuple(found))


def array_infos(core: list[_core.ArrayInfo]) -> dict[str, ArrayInfo]:
    return {info.name: ArrayInfo(info.dtype.name, tuple(info.shape), info.bytes) for info in core}


def inspect(checkpoint: PathLike) -> CheckpointInfo:
    """Reads and checks every header, and no array. Needs no context."""
    core = _core.inspect(checkpoint)
    arrays = array_infos(core.arrays)
    return CheckpointInfo(tuple(core.files), arrays, core.metadata, tuple(core.warnings))


@dataclass(frozen=True)
class StoreLoss:
    """What a store has lost with ranks of its job."""

    store: str
    writer_was_lost: bool
    """If so, versions that no survivor has heard of may be lost too."""
    newest_version: int
    """The newest that a survivor knew of."""
    restored_version: int
    """The one whose arrays it has now. With 0 it keeps the newest, less its lost arrays."""


@dataclass(frozen=True)
class Regrouping:
    newcomers: tuple[int, ...]
    """The ranks that need the job's state. It is the same on every rank, and never has them all."""
    stores: tuple[StoreLoss, ...]


def regrouping(core: _core.Regrouping) -> Regrouping:
    losses = (
        StoreLoss(each.store, each.writer_was_lost, each.newest_version, each.restored_version)
        for each in core.stores
    )
    return Regrouping(tuple(core.newcomers), tuple(losses))
