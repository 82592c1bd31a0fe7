"""Keeps a live PyTorch module's weights replicated through a store, in place."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping

import torch

from ._arguments import DTypeLike, StreamLike, to_names
from ._context import Context
from ._core import UNSAVED
from ._dtensors import gather_over_mesh, is_dtensor, shards_of
from ._errors import ArgumentError
from ._loan import Loan, device, layout_of
from ._module_tensors import ModuleTensors, unwrapped
from ._reductions import VERIFY, average, verify
from ._reports import SyncReport, VerifyReport
from ._same_version import Gather, same_snapshot, together, with_same_snapshot
from ._save_guard import guard_saves
from ._snapshot import Snapshot
from ._store import COMMIT_OF_SHARDS, Store
from ._working_copy import StagedPull, WorkingCopy, name_lent_broadcast, pin, with_pin

_WAS_USED = "(whether each parameter has a gradient)"


def lend(
    context: Context, module: torch.nn.Module, *, ignore: Iterable[str] = (), sharded: bool = False
) -> "LentModule":
    """Lends all the module's parameters and buffers, under the names of its plain state dict.

    Buffers outside the state dict travel too, but no checkpoint has them. A weight that cannot be
    reached is an error, unless `ignore` has its name or that of a submodule above it.

    They lie on one device. Move or convert the module first, not afterwards. Not collective.

    A module with DTensors is *sharded*: each rank commits and pulls only its own part. So is
    one that is lent as `sharded`, such as a pipeline's stage that has only plain tensors.
    """
    return LentModule(context, module, ignore, sharded)


class LentModule:
    """What `lend` returns. On a GPU, its calls follow PyTorch's current stream."""

    def __init__(
        self, context: Context, module: torch.nn.Module, ignore: Iterable[str], sharded: bool
    ) -> None:
        self.module = unwrapped(module)
        self._context = context
        self._found = ModuleTensors(self.module, ignore, in_shards=True)
        tensors = self._found.find()
        self._is_sharded = sharded or any(map(is_dtensor, tensors.values()))
        self._lend(tensors)
        self._gradients = Loan(context)
        self._shares = torch.empty(
            0, dtype=torch.float32, device=device(context, self.working_copy.device)
        )

    def _lend(self, tensors: dict[str, torch.Tensor]) -> None:
        if self._is_sharded:
            shards = [
                shard for name, tensor in tensors.items() for shard in shards_of(name, tensor)
            ]
            self.working_copy = WorkingCopy.lend_shards(self._context, shards)
        else:
            self.working_copy = WorkingCopy.lend(self._context, tensors)
        self._tensors = tensors
        self._layouts = {name: layout_of(tensor) for name, tensor in tensors.items()}
        # The store's version that the tensors last had, and how often they had been written then.
        self._version: tuple[object, int] | None = None
        self._writes = self._count_writes()

    def broadcast(self, store: Store, *, root: int = 0) -> SyncReport:
        """Collective. Commits `root`'s tensors as one version, and pulls it on every other rank."""
        with store._input_to(name_lent_broadcast(root)):
            self._require_whole("broadcast")
            whole = self._with_caches()
        report = whole.broadcast(store, root=root)
        if whole is not self.working_copy:
            self.working_copy._core.forget_origins()  # What it last pulled is not what it has.
        if self._context.rank != root:
            self._count_as_written()
        self._note_version(store, report.version)
        return report

    def commit(
        self,
        store: Store,
        *,
        dtype: DTypeLike = None,
        keep_dtype: Iterable[str] = (),
        metadata: Mapping[str, str] | None = None,
    ) -> int:
        """Makes the tensors the store's next version, and returns that.

        It is for the writer, or collective if the module is sharded. Float tensors are cast to
        `dtype`, except those that `keep_dtype` names or lies above, and those that are not in the
        state dict.
        """
        with store._input_to(COMMIT_OF_SHARDS) if self._is_sharded else contextlib.nullcontext():
            self._require_unmoved()
            kept = [*to_names(keep_dtype), *(n for n in self.working_copy if n.startswith(UNSAVED))]
        version = self.working_copy.commit(store, dtype=dtype, keep_dtype=kept, metadata=metadata)
        self._note_version(store, version)
        if dtype is not None:
            self._version = None  # The tensors have other values than that version.
        return version

    def pull(
        self,
        source: Store | Snapshot,
        *,
        everything: bool = True,
        stage_on_host: bool = True,
        cast: bool = False,
    ) -> int:
        """Makes the tensors those of the newest version, or of a snapshot's, and returns it.

        With `everything=False` it writes only what the store has changed, unless PyTorch has
        counted a write to the module since. It misses fused optimizers and `.data`. With `cast`, a
        float tensor may have another dtype in the store.

        A sharded module's pull from a store is collective over its mesh: all its ranks take one
        version, or none does. It always writes everything.
        """
        options = {"stage_on_host": stage_on_host, "cast": cast}
        if self._is_sharded and isinstance(source, Store):
            mesh = gather_over_mesh(self._tensors)
            return with_same_snapshot(
                mesh, source, lambda pinned: self._stage_on(mesh, pinned, options).apply()
            )
        self._require_unmoved()
        return with_pin(
            source, lambda pinned: self._stage(pinned, everything, options).write(stream=None)
        )

    def stage(
        self,
        source: Store | Snapshot,
        *,
        everything: bool = True,
        stage_on_host: bool = True,
        cast: bool = False,
    ) -> StagedPull:
        """Starts the slow half of a pull. The module is free for use until its `apply`.

        Where a pull is collective, so are this and `apply`.
        """
        options = {"stage_on_host": stage_on_host, "cast": cast}
        if self._is_sharded and isinstance(source, Store):
            mesh = gather_over_mesh(self._tensors)
            return self._stage_on(mesh, same_snapshot(mesh, source), options)
        self._require_unmoved()
        return self._stage(source, everything, options)

    def _stage_on(self, mesh: Gather, pinned: Snapshot, options: dict[str, bool]) -> StagedPull:
        def stage() -> _StagedModulePull:
            self._require_unmoved()
            return self._stage(pinned, True, options)

        return _StagedMeshPull(mesh, together(mesh, stage))

    def _require_whole(self, action: str) -> None:
        if self._is_sharded:
            raise ArgumentError(f"cannot {action} a sharded module; it can commit and pull")

    def _stage(
        self, source: Store | Snapshot, everything: bool, options: dict[str, bool]
    ) -> "_StagedModulePull":
        pinned = pin(source)
        # PyTorch counts no write that an optimizer's default path makes to a DTensor.
        rewrites = everything or self._is_sharded or self._count_writes() != self._writes
        staged = self.working_copy.stage(pinned, everything=rewrites, **options)
        return _StagedModulePull(self, staged, pinned, rewrites, options)

    def average_gradients(self, *, weight: float = 1) -> None:
        """Collective. Replaces each `grad` by the weighted mean over the ranks, in place.

        One that is None counts as zeros, and is None afterwards if no rank with weight had one.
        """
        with self._context._input_to("average"):
            self._require_whole("average the gradients of")
            trained = {n: p for n, p in self._found.parameters().items() if p.requires_grad}
            used = [parameter.grad is not None for parameter in trained.values()]
            gradients = {
                name: torch.zeros_like(p) if p.grad is None else p.grad.resolve_conj().resolve_neg()
                for name, p in trained.items()
            }
            if not len(self._shares):
                guard_saves(self._context, self.module)
            if len(self._shares) != len(used):
                self._shares = self._shares.new_empty(len(used))
            shares = self._shares.detach().copy_(
                torch.tensor(used, device="cpu"), non_blocking=True
            )
            copy = self._gradients.of({**gradients, _WAS_USED: shares})
        average(copy, weight=weight)
        if weight == 0 or not all(used):  # Otherwise a GPU is spared the wait.
            used = [share > 0 for share in shares.tolist()]
        for (name, parameter), is_used in zip(trained.items(), used, strict=True):
            parameter.grad = gradients[name] if is_used else None

    def verify(self) -> VerifyReport:
        """Collective. Names each tensor and rank that differs from most."""
        with self._context._input_to(VERIFY):
            self._require_whole("compare the replicas of")
            whole = self._with_caches()
        report = verify(whole)
        named = (
            dataclasses.replace(found, name=found.name.removeprefix(UNSAVED))
            for found in report.mismatches
        )
        return dataclasses.replace(report, mismatches=tuple(named))

    def _with_caches(self) -> WorkingCopy:
        """The working copy, or a passing one that has the buffers which the module manages too."""
        tensors = self._require_unmoved()
        if len(tensors) == len(self._tensors):
            return self.working_copy
        return WorkingCopy.lend(self._context, tensors)

    def _require_unmoved(self) -> dict[str, torch.Tensor]:
        """Returns the module's tensors as they are now.

        An unsaved buffer that the module has replaced is a cache that it manages, often together
        with plain attributes. A pull would put the two out of step, so it is no longer lent.
        """
        tensors = self._found.find()
        layouts = {name: layout_of(tensor) for name, tensor in tensors.items()}
        if layouts == self._layouts:
            return tensors
        moved = [n for n in self._layouts | layouts if layouts.get(n) != self._layouts.get(n)]
        for name in moved:
            if not name.startswith(UNSAVED):
                raise ArgumentError(
                    f"tensor {name!r} has been added, replaced, moved or converted since its "
                    "module was lent; lend the module again"
                )
        if not self._tensors.keys().isdisjoint(moved):
            self._lend({name: t for name, t in self._tensors.items() if name not in moved})
        return tensors

    def _tracked_tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor in self._tensors.values() if not tensor.is_inference()]

    def _count_as_written(self) -> None:
        """So that a backward pass through the old values is an error, as after any write."""
        torch.autograd.graph.increment_version(self._tracked_tensors())

    def _count_writes(self) -> int:
        return sum(tensor._version for tensor in self._tracked_tensors())

    def _note_version(self, source: Store | Snapshot, version: int) -> int:
        self._version = source._identity, version
        self._writes = self._count_writes()
        return version


class _StagedModulePull(StagedPull):
    def __init__(
        self,
        lent: LentModule,
        staged: StagedPull,
        pinned: Snapshot,
        rewrites: bool,
        options: dict[str, bool],
    ) -> None:
        super().__init__(lent.working_copy, staged._core)
        self._lent = lent
        self._pinned = pinned
        self._rewrites = rewrites
        self._options = options

    def wait(self) -> None:
        self._lent._require_unmoved()
        super().wait()

    def apply(self, *, stream: StreamLike = None) -> int:
        lent = self._lent
        lent._require_unmoved()
        was_written = not self._rewrites and lent._count_writes() != lent._writes
        if was_written or self._copy is not lent.working_copy:
            return lent._stage(self._pinned, True, self._options).write(stream)
        return self.write(stream)

    def write(self, stream: StreamLike) -> int:
        lent, pinned = self._lent, self._pinned
        is_current = lent._version == (pinned._identity, pinned.version) and lent.working_copy.valid
        if self._rewrites or not is_current:
            super().apply(stream=stream)
            lent._count_as_written()
        pinned.release()
        return lent._note_version(pinned, pinned.version)


class _StagedMeshPull(StagedPull):
    """No rank writes its shard until every rank has its own at hand."""

    def __init__(self, mesh: Gather, own: StagedPull) -> None:
        super().__init__(own._copy, own._core)
        self._mesh = mesh
        self._own = own

    def apply(self, *, stream: StreamLike = None) -> int:
        together(self._mesh, self._own.wait)
        return together(self._mesh, lambda: self._own.apply(stream=stream))
