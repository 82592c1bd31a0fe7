"""Notices whether a program uses a step's gradient again, or only clears it.

A watched gradient is the same Python object as before, with another class until its first use.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch._guards import CompileContext
from torch.utils._foreach_utils import _foreach_supported_types
from torch.utils._pytree import tree_leaves

_LOST = (
    "the last gradient of {!r} was not kept through a repeated step or a join, since the job had "
    "only ever cleared such gradients; pass undo=True to `steps`, or check step.is_done first if "
    "this follows a block"
)
_ZEROING = {torch.Tensor.zero_, torch._foreach_zero_}
# These neither read the values nor lead to them.
_FIELDS = "device dtype grad_fn is_cuda is_sparse layout ndim requires_grad shape"
_METHODS = "detach_ dim element_size numel requires_grad_ size stride"
_HARMLESS = {getattr(torch.Tensor, name).__get__ for name in _FIELDS.split()}
_HARMLESS |= {getattr(torch.Tensor, name) for name in _METHODS.split()}
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__

Contents = Literal["values", "zeros", "lost"]


class Watched(torch.Tensor):
    contents: Contents
    parameter: nn.Parameter
    before_use: Callable[["Watched"], None]
    """Called before the first use of its values. It may use the tensor itself."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _call(func, args, kwargs or {})


_foreach_supported_types.append(Watched)


def watch(
    parameter: nn.Parameter, contents: Contents, before_use: Callable[[Watched], None]
) -> None:
    gradient = parameter.grad
    vars(gradient).update(contents=contents, parameter=parameter, before_use=before_use)
    gradient.__class__ = Watched


def stop_watching(tensor: torch.Tensor | None) -> None:
    if isinstance(tensor, Watched):
        del tensor.contents, tensor.parameter, tensor.before_use
        tensor.__class__ = torch.Tensor  # type: ignore[assignment]


def is_lost(tensor: object) -> bool:
    return isinstance(tensor, Watched) and tensor.contents == "lost"


def note_use(tensor: torch.Tensor | None) -> None:
    """For a use that is no call of a PyTorch function, such as a backward pass that adds to it."""
    if isinstance(tensor, Watched):
        with torch._C.DisableTorchFunctionSubclass():
            tensor.data_ptr()  # A stand-in raises.
            if tensor.contents == "values":
                tensor.before_use(tensor)
        stop_watching(tensor)


def stand_in_for_lost(parameter: torch.Tensor, name: str) -> torch.Tensor:
    """It has no memory, and any access to that raises, even from a C++ extension."""
    element = parameter.new_empty((), dtype=gradient_dtype(parameter))
    tensor = element.expand(parameter.shape).detach()
    storage = tensor.untyped_storage()
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _LOST.format(name))
    return tensor


def gradient_dtype(parameter: torch.Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def zeros_for(parameter: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(parameter, dtype=gradient_dtype(parameter))


@_disable_dynamo
def _call(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    # The compiler looks at the form of every parameter's gradient, and the graph calls this again.
    is_harmless = func in _HARMLESS or CompileContext.try_get() is not None
    watched = [] if is_harmless else _watched_among(args, kwargs)
    if func == _SET_DATA:
        stop_watching(args[0])
    for tensor in watched:
        if func in _ZEROING:
            if is_lost(tensor):
                with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(False):
                    tensor.data = zeros_for(tensor.parameter)
            tensor.contents = "zeros"
        elif not is_lost(tensor):  # The function may need no more than the shape of a lost one.
            note_use(tensor)
    if watched and not any(isinstance(each, Watched) for each in watched):
        return func(*args, **kwargs)
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def _watched_among(args: Any, kwargs: Any) -> list[Watched]:
    return [each for each in tree_leaves((args, kwargs)) if isinstance(each, Watched)]
