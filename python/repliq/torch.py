"""Keeps a live PyTorch module's weights replicated, in place.

weights = repliq.torch.lend(context, model)
weights.broadcast(store)      # Every rank starts from rank 0's.
weights.average_gradients()   # After backward.
weights.commit(store)         # On the writer.
weights.pull(store)           # On a reader.
"""

import contextlib
from collections.abc import Iterator

import torch

from ._context import Context
from ._errors import ArgumentError, Error
from ._reductions import average, verify
from ._reports import SyncReport, VerifyReport
from ._snapshot import Snapshot
from ._store import Store
from ._working_copy import WorkingCopy

__all__ = ["LentModule", "lend"]

_WAS_USED = "(whether each parameter has a gradient)"


def lend(context: Context, module: torch.nn.Module) -> "LentModule":
    """Lends the tensors of the module's state dict, tied ones included. Not collective.

    They lie on one device. Move or convert the module first, not afterwards.
    """
    return LentModule(context, module)


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class LentModule:
    """A module's tensors as a working copy. On a GPU, calls follow PyTorch's current stream."""

    def __init__(self, context: Context, module: torch.nn.Module) -> None:
        self.module = module
        self._context = context
        tensors = self._tensors()
        self._device = next((tensor.device for tensor in tensors.values()), torch.device("cpu"))
        with self._current_stream() as stream:
            self.working_copy = WorkingCopy.lend(context, tensors, stream=stream)
        self._layouts = {name: _layout(tensor) for name, tensor in tensors.items()}

    def broadcast(self, store: Store, root: int = 0) -> SyncReport:
        """Collective. Commits `root`'s tensors as one version, and pulls it on every other rank."""
        try:
            self._unmoved_tensors()
        except Error as error:
            store._refuse_broadcast(root, error)
        with self._current_stream() as stream:
            report = store.broadcast(self.working_copy, root, stream=stream)
        if store.lazy:
            # Until every rank has pinned this version, the root must not make the next.
            pinned = store.snapshot()
            store.sync()
        if self._context.rank != root:
            self.pull(pinned if store.lazy else store)
        return report

    def commit(self, store: Store) -> int:
        """On the writer: makes the tensors the store's next version, and returns that."""
        self._unmoved_tensors()
        with self._current_stream() as stream:
            return self.working_copy.commit(store, stream=stream)

    def pull(
        self, source: Store | Snapshot, *, everything: bool = False, stage_on_host: bool = False
    ) -> int:
        """Writes what the store has changed into the tensors, and returns its version."""
        tensors = self._unmoved_tensors()
        with self._current_stream() as stream:
            version = self.working_copy.pull(
                source, stream=stream, everything=everything, stage_on_host=stage_on_host
            )
        # So that a backward pass through the old values is an error, as after any write in place.
        torch.autograd.graph.increment_version([t for t in tensors if not t.is_inference()])
        return version

    def average_gradients(self, weight: float = 1) -> None:
        """Collective. Replaces each `grad` by the weighted mean over the ranks, in place.

        One that is None counts as zeros, and stays None only if it is so on every rank.
        """
        trained = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        found = {name: p.grad for name, p in trained.items()}
        # PyTorch makes new gradients at each step, so they are lent for this call alone.
        gradients = {
            name: torch.zeros_like(trained[name]) if gradient is None else gradient
            for name, gradient in found.items()
        }
        was_used = torch.tensor([g is not None for g in found.values()], dtype=torch.float32)
        gradients[_WAS_USED] = was_used = was_used.to(self._device, non_blocking=True)
        with self._current_stream() as stream:
            try:
                copy = self._lend_gradients(gradients, stream)
            except Error as error:
                self._context._core.refuse("average", str(error))
            average(copy, weight, stream=stream)
        if any(gradient is None for gradient in found.values()):
            for (name, parameter), share in zip(trained.items(), was_used.tolist(), strict=True):
                if share > 0:
                    parameter.grad = gradients[name]

    def verify(self) -> VerifyReport:
        """Collective. Names each tensor and rank that differs from most."""
        with self._current_stream() as stream:
            return verify(self.working_copy, stream=stream)

    def _lend_gradients(
        self, gradients: dict[str, torch.Tensor], stream: int | None
    ) -> WorkingCopy:
        for name, gradient in gradients.items():
            if gradient.is_complex() and gradient.layout == torch.strided:
                gradients = {**gradients, name: torch.view_as_real(gradient)}
        return WorkingCopy.lend(self._context, gradients, stream=stream)

    def _tensors(self) -> dict[str, torch.Tensor]:
        state = self.module.state_dict(keep_vars=True)
        return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}

    def _unmoved_tensors(self) -> list[torch.Tensor]:
        tensors = self._tensors()
        layouts = {name: _layout(tensor) for name, tensor in tensors.items()}
        for name in self._layouts | layouts:
            if layouts.get(name) != self._layouts.get(name):
                raise ArgumentError(
                    f"tensor {name!r} has been added, replaced, moved or converted since its "
                    "module was lent; lend the module again"
                )
        return list(tensors.values())

    @contextlib.contextmanager
    def _current_stream(self) -> Iterator[int | None]:
        if self._device.type != "cuda":
            yield None
            return
        # PyTorch exports a tensor only from the current device.
        with torch.cuda.device(self._device):
            yield torch.cuda.current_stream().cuda_stream
