"""Keeps named arrays replicated on every device of a job. For PyTorch, see repliq.torch."""

from . import _core
from ._array import Array, ArrayLike
from ._context import Context
from ._core import Device, MemoryStats, Prefetch, WorkspaceStats
from ._errors import (
    AgreedError,
    ArgumentError,
    DeviceError,
    Error,
    EvictedError,
    ExpiredError,
    FatalError,
    FileError,
    MismatchError,
    NotAnArrayError,
    NotFoundError,
    NotWriterError,
    OutOfMemoryError,
    PinLimitError,
    RankLostError,
    TimedOutError,
    TransportError,
)
from ._follower import ConnectionStatus, Follower, follow
from ._reductions import (
    Contribution,
    Multicast,
    Reduction,
    average,
    broadcast,
    multicast,
    start_average,
    start_multicast,
    start_sum,
    verify,
)
from ._reductions import sum as sum  # Not for `import *`, where it would hide the builtin.
from ._reports import (
    ArrayInfo,
    CheckpointInfo,
    Mismatch,
    Regrouping,
    StoreLoss,
    SyncReport,
    VerifyReport,
)
from ._reports import inspect as inspect
from ._serving import FollowerStatus, ServerStatus, ask_status
from ._shards import Shard
from ._snapshot import Snapshot
from ._store import Store
from ._transaction import Transaction
from ._working_copy import StagedPull, WorkingCopy
from ._workspace import Workspace, WorkspaceScope

__version__: str = _core.version

__all__ = [
    "AgreedError",
    "ArgumentError",
    "Array",
    "ArrayInfo",
    "ArrayLike",
    "CheckpointInfo",
    "ConnectionStatus",
    "Context",
    "Contribution",
    "Device",
    "DeviceError",
    "Error",
    "EvictedError",
    "ExpiredError",
    "FatalError",
    "FileError",
    "Follower",
    "FollowerStatus",
    "MemoryStats",
    "Mismatch",
    "MismatchError",
    "Multicast",
    "NotAnArrayError",
    "NotFoundError",
    "NotWriterError",
    "OutOfMemoryError",
    "PinLimitError",
    "RankLostError",
    "Regrouping",
    "StoreLoss",
    "Prefetch",
    "Reduction",
    "ServerStatus",
    "Shard",
    "Snapshot",
    "StagedPull",
    "Store",
    "SyncReport",
    "TimedOutError",
    "Transaction",
    "TransportError",
    "VerifyReport",
    "WorkingCopy",
    "Workspace",
    "WorkspaceScope",
    "WorkspaceStats",
    "ask_status",
    "average",
    "broadcast",
    "follow",
    "multicast",
    "start_average",
    "start_multicast",
    "start_sum",
    "verify",
]
