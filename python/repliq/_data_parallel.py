import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ._backward import reaches_every_leaf, uncompiled
from ._context import Context
from ._errors import AgreedError, ArgumentError
from ._lent_module import lend
from ._module_tensors import Wrapper
from ._replica import Replica
from ._reports import VerifyReport


class DataParallel(Wrapper):
    """Trains `module` on every rank, as DistributedDataParallel does. Making it is collective.

    All ranks start from the parameters and buffers of rank 0's, less the tensors and submodules
    that `ignore` names. From then on each backward pass is collective: it leaves the mean of the
    ranks' gradients, and rank 0's buffers. A forward pass is not, so one rank may evaluate alone
    under `no_grad` or in eval mode.
    """

    def __init__(self, context: Context, module: nn.Module, *, ignore: Iterable[str] = ()) -> None:
        super().__init__()
        self.module = module
        self._ignored = [ignore] if isinstance(ignore, str) else list(ignore)
        self._replica: Replica | None = Replica(context, module, self._ignored)
        self.training = module.training
        self._around_forward = uncompiled(_before_forward), uncompiled(_after_forward)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        before, after = self._around_forward
        forward = before(self)
        outputs = self.module(*args, **kwargs)
        if torch.is_grad_enabled():
            after(self, forward, outputs)
        return outputs

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Backward passes inside it only accumulate. The next one outside averages their sum."""
        return self._with("syncs", False)

    def weighted(self, weight: float) -> contextlib.AbstractContextManager[None]:
        """An average inside it counts this rank with that weight, such as its batch's size."""
        if not (math.isfinite(weight) and weight >= 0):
            raise ArgumentError(f"the weight is {weight}, and must be finite and not negative")
        return self._with("weight", float(weight))

    def average_gradients(self) -> None:
        """Collective. Does what the end of a backward pass does, for gradients from `no_sync`."""
        replica = self._require_original()
        replica.begin(overlaps=False)
        replica.finish(has_no_pass=True)

    def sit_out(self) -> bool:
        """Collective, in place of a step's passes: gets the gradients of the ranks that have data.

        Returns False, and leaves no gradients, if every rank sits out.
        """
        self._require_original().clear_gradients()
        try:
            with self.weighted(0):
                self.average_gradients()
        except AgreedError as error:
            if str(error) != "every weight is zero":
                raise
            return False
        return True

    def verify(self) -> VerifyReport:
        """Collective. Names each parameter or buffer, and rank, that differs from most."""
        replica = self._require_original()
        replica.buffers.catch_up()
        ignored = self._ignored + replica.buffers.caches()
        return lend(replica.context, self.module, ignore=ignored).verify()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as an average of the weights over time, can be evaluated but not trained."""
        return {
            **vars(self),
            "_replica": None,
            "_around_forward": (_before_forward, _after_forward),
        }

    def _require_original(self) -> Replica:
        if self._replica is None:
            raise ArgumentError("a copy of a DataParallel cannot be trained; wrap its module anew")
        return self._replica

    @contextlib.contextmanager
    def _with(self, setting: str, value: object) -> Iterator[None]:
        replica = self._require_original()
        outer = getattr(replica, setting)
        setattr(replica, setting, value)
        try:
            yield
        finally:
            setattr(replica, setting, outer)


def _before_forward(model: DataParallel) -> object:
    return None if model._replica is None else model._replica.before_forward()


def _after_forward(model: DataParallel, forward: object, outputs: object) -> None:
    def refuse_training(_gradients: object) -> None:
        if reaches_every_leaf():
            model._require_original()

    tensors = list(_tensors_in(outputs))
    if model._replica is not None:
        model._replica.after_forward(forward, tensors)
    elif any(parameter.requires_grad for parameter in model.parameters()):
        for node in filter(None, (tensor.grad_fn for tensor in tensors)):
            node.register_prehook(refuse_training)


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors_in(list(value.values()))
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in([getattr(value, f.name, None) for f in dataclasses.fields(value)])
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _tensors_in(part)
