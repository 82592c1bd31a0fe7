import atexit
import contextlib
import json
import logging
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Literal, Protocol, TypeVar

from . import _core
from ._arguments import Size, captures_graphs, current_gpu, to_bytes, to_choice, to_duration
from ._errors import ArgumentError, FatalError, errors_for_all, make_error
from ._reports import PathLike, Regrouping, regrouping
from ._torch_launch import StoreAllGather, is_launched_by_pytorch, process_group_size

DeviceLike = _core.Device | int | None
"""One of `Context.devices`, its position there, or None for the first."""

_Given = TypeVar("_Given")
_Converted = TypeVar("_Converted")

_LEVELS = {
    _core.LogLevel.debug: logging.DEBUG,
    _core.LogLevel.info: logging.INFO,
    _core.LogLevel.warn: logging.WARNING,
    _core.LogLevel.error: logging.ERROR,
}


class Communicator(Protocol):
    """An mpi4py communicator."""

    def py2f(self) -> int: ...


def _unless_none(
    convert: Callable[[_Given], _Converted], value: _Given | None
) -> _Converted | None:
    return None if value is None else convert(value)


def _checked(all_gather: Callable[[bytes], Iterable[bytes]]) -> Callable[[bytes], list[bytes]]:
    def gather(own: bytes) -> list[bytes]:
        result = all_gather(own)
        parts = list(result) if isinstance(result, Iterable) else [result]
        if not all(isinstance(part, bytes) for part in parts):
            raise ArgumentError("all_gather must return a list with each rank's bytes")
        return parts

    return gather


def _require_cuda_unless_on_host(devices: str | None) -> None:
    """A machine with a GPU must not work on the host in silence, for want of a library."""
    wanted = devices or os.environ.get("REPLIQ_DEVICES") or "auto"
    has_gpu = os.path.exists("/dev/nvidiactl")
    if _core.why_no_cuda and (wanted.startswith("cuda") or (wanted == "auto" and has_gpu)):
        message = (
            f"cannot use GPUs: {_core.why_no_cuda}. Install that with PyTorch for the same CUDA, "
            'or build repliq from source, or ask for devices "host"'
        )
        raise make_error("local", _core.ErrorCode.device, message, [])


class Context:
    """One rank's runtime: its devices, its memory and its links to the other ranks.

    Making and closing it are collective. It joins the job of mpirun, srun or torchrun, or else
    PyTorch's process group. `comm`, `rendezvous` or `all_gather` names other ranks. It is one rank
    if no launcher started it, or with `alone=True`. By default a rank takes one GPU: PyTorch's
    current one if that has been set, and otherwise that of its local rank.
    It stays open until `close`, the end of a `with` block, or the interpreter's exit.
    docs/configuration.md explains the keywords; times are in seconds here.
    """

    def __init__(
        self,
        comm: Communicator | None = None,
        *,
        alone: bool | None = None,
        rendezvous: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        all_gather: Callable[[bytes], Iterable[bytes]] | None = None,
        token: str | None = None,
        interface: str | None = None,
        start_timeout: float | None = None,
        survive: bool | None = None,
        heartbeat_timeout: float | None = None,
        replacement: bool | None = None,
        devices: str | None = None,
        timeout: float | None = None,
        stall_warning: float | None = None,
        nccl: bool | None = None,
        nccl_fetch: bool | None = None,
        deltas: Literal["off", "auto", "always"] | None = None,
        shared_memory: bool | None = None,
        chunk_bytes: Size | None = None,
        bucket_bytes: Size | None = None,
        threads: int | None = None,
        log_level: Literal["debug", "info", "warn", "error", "off"] | None = None,
        logger: logging.Logger | None = None,
        trace: PathLike | None = None,
        memory_limit: Size | None = None,
        cache_limit: Size | None = None,
    ) -> None:
        if comm is not None and not hasattr(comm, "py2f"):
            raise ArgumentError(f"{comm!r} is not an mpi4py communicator")
        _require_cuda_unless_on_host(devices)
        options = _core.Options()
        options.alone = alone
        options.rendezvous = rendezvous
        options.rank = rank
        options.world_size = world_size
        options.token = token
        options.interface = interface
        options.start_timeout = _unless_none(to_duration, start_timeout)
        options.survive = survive
        options.heartbeat_timeout = _unless_none(to_duration, heartbeat_timeout)
        options.replacement = replacement
        options.devices = devices
        options.one_gpu = True
        options.preferred_gpu = current_gpu()
        options.timeout = _unless_none(to_duration, timeout)
        options.stall_warning = _unless_none(to_duration, stall_warning)
        options.nccl = nccl
        options.nccl_fetch = nccl_fetch
        options.deltas = None if deltas is None else to_choice(_core.Deltas, deltas)
        options.shared_memory = shared_memory
        options.chunk_bytes = _unless_none(to_bytes, chunk_bytes)
        options.bucket_bytes = _unless_none(to_bytes, bucket_bytes)
        options.threads = threads
        options.log_level = None if log_level is None else to_choice(_core.LogLevel, log_level)
        options.trace = _unless_none(str, trace)
        options.memory_limit = _unless_none(to_bytes, memory_limit)
        options.cache_limit = _unless_none(to_bytes, cache_limit)
        if logger is not None:
            options.set_logger(
                lambda level, rank, device, message: logger.log(
                    _LEVELS[level], "[rank %d, %s] %s", rank, device, message
                )
            )

        self._start(options, comm, all_gather)
        # Counts its regroups.
        self._group = 0
        self._read_ranks()
        self.devices = tuple(self._core.devices)
        # What repliq.torch keeps for each context, by its type. It goes with the context.
        self._attached: dict[type, Any] = {}

    def _read_ranks(self) -> None:
        self.rank = self._core.rank
        self.ranks = self._core.ranks
        self.node = self._core.node
        self.nodes = self._core.nodes
        self.local_rank = self._core.local_rank

    def _start(
        self,
        options: _core.Options,
        comm: Communicator | None,
        all_gather: Callable[[bytes], Iterable[bytes]] | None,
    ) -> None:
        by_launcher = comm is None and all_gather is None and options.leaves_it_to_mpi()
        if by_launcher and is_launched_by_pytorch():
            all_gather = StoreAllGather(options.start_timeout_over_tcp())
        if all_gather is not None:
            options.set_all_gather(_checked(all_gather))

        self._core = _core.Context(options, None if comm is None else comm.py2f())
        _exit.watch(self)
        if by_launcher and self._core.ranks == 1 and process_group_size() > 1:
            self.close()
            raise ArgumentError(
                f"this process is one of {process_group_size()} in PyTorch's process group, but "
                "its launcher makes it a job of one rank. Pass all_gather or rendezvous; or ask "
                "for one rank on purpose, with alone=True"
            )

    def _close(self, in_haste: bool) -> None:
        _exit.close(self, in_haste)

    @property
    def failed(self) -> bool:
        """Whether a FatalError has ended this context's collective calls."""
        return self._core.failed

    @property
    def closed(self) -> bool:
        return self._core.closed

    def device(self, device: DeviceLike = None) -> _core.Device:
        if isinstance(device, _core.Device) and device in self.devices:
            return device
        if device is None or (isinstance(device, int) and 0 <= device < len(self.devices)):
            return self.devices[device or 0]
        raise ArgumentError(f"{device!r} is not among this rank's devices, {list(self.devices)}")

    def all_gather(self, data: bytes) -> list[bytes]:
        """Collective. Returns every rank's bytes. It is meant for small records."""
        with self._input_to("all_gather"):
            if not isinstance(data, bytes):
                raise ArgumentError(f"all_gather takes bytes, not {type(data).__name__}")
        return self._core.all_gather(data)

    def synchronize(self) -> None:
        """Waits until the averages that are queued on GPUs have succeeded on every rank.

        Raises a FatalError if one has not. A commit does this itself. Not collective.
        """
        self._core.synchronize()

    @property
    def survives(self) -> bool:
        return self._core.survives

    @property
    def is_newcomer(self) -> bool:
        """Whether this process came to a running job, or was voted out, and has made no step since.

        Until its first regroup it is rank 0 of a group of its own.
        """
        return self._core.is_newcomer

    @property
    def should_regroup(self) -> bool:
        """Whether the group has failed or is a newcomer's own, or newcomers are waiting."""
        return self._core.should_regroup

    def regroup(self) -> Regrouping:
        """Collective among the survivors and the newcomers, who all get new ranks.

        Stores and working copies live on. No other thread may use them during it.
        """
        try:
            report = regrouping(self._core.regroup())
        finally:
            self._group += 1
            self._read_ranks()
        if captures_graphs():  # The frees of the old NCCL communicator would spoil a capture.
            with contextlib.suppress(FatalError):
                self.synchronize()
        return report

    def commit_step(self) -> None:
        """Collective, before a step changes the model. It returns on all survivors, or on none."""
        self._core.commit_step()

    def abort_step(self) -> None:
        """In place of `commit_step`. All ranks must then regroup, though none is lost."""
        self._core.abort_step()

    def confirm_membership(self) -> None:
        """Raises unless a majority has lately had this rank in the job. A save asks them itself."""
        self._core.confirm_membership()

    def counters(self) -> dict[str, Any]:
        """What this rank has moved, by transport, and what coding and laziness have saved it."""
        return dict(json.loads(self._core.counters_json()))

    def memory_stats(self, device: DeviceLike = None) -> _core.MemoryStats:
        return self._core.memory_stats(self.device(device))

    def reclaim(self) -> None:
        """Gives idle cached memory back to the system, for another allocator to use."""
        self._core.reclaim()

    def close(self) -> None:
        """Collective. Resident arrays stay readable."""
        self._close(in_haste=False)

    def _input_to(self, call: str) -> AbstractContextManager[None]:
        return errors_for_all(lambda cause: self._core.refuse(call, cause))

    def __enter__(self) -> "Context":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # An exception should be seen soon, even if the other ranks are busy elsewhere.
        succeeds = error is None or (isinstance(error, SystemExit) and not error.code)
        self._close(in_haste=not succeeds)

    def __repr__(self) -> str:
        return f"<repliq.Context rank {self.rank} of {self.ranks}, with {list(self.devices)}>"


class _Exit:
    """Closes contexts as the interpreter exits, and after a failure waits for no other rank."""

    def __init__(self) -> None:
        self._open: list[Context] = []
        self._process: int | None = None
        self._failed = False
        self._next_hook = sys.excepthook
        sys.excepthook = self._on_uncaught
        atexit.register(self._run)

    def watch(self, context: Context) -> None:
        self._open.append(context)
        self._process = os.getpid()

    def close(self, context: Context, in_haste: bool) -> None:
        if context not in self._open or os.getpid() != self._process:
            return
        self._open.remove(context)
        try:
            context._core.close(in_haste)
        finally:
            self._failed |= context.failed

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        self._next_hook(kind, error, traceback)
        self._fail(error)  # Now, as other threads that are waiting would hold up the exit.

    def _fail(self, error: BaseException) -> None:
        if hasattr(sys, "ps1") or sys.flags.inspect:  # At a prompt the program goes on.
            return
        self._failed = True
        for context in self._open:
            context._core.fail(f"rank {context.rank} ended with {error!r}")

    def _run(self) -> None:
        if self._process not in (None, os.getpid()):
            return
        # Another hook may have taken the place of ours.
        if sys.excepthook != self._on_uncaught and hasattr(sys, "last_value"):
            if sys.last_value is not None and "pytest" not in sys.modules:  # It sets that too.
                self._fail(sys.last_value)
        try:
            for context in self._open[::-1]:
                self.close(context, in_haste=False)
        finally:
            if self._failed:
                self._skip_mpi_finalize()

    @staticmethod
    def _skip_mpi_finalize() -> None:
        _core.skip_mpi_finalize()
        if "mpi4py.MPI" in sys.modules:
            __import__("mpi4py.run").run.set_abort_status(1)


_exit = _Exit()
