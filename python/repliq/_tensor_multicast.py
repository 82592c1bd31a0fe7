"""Multicasts tensors between ranks whose own may differ in form, in ties or in layout."""

from collections.abc import Container, Mapping
from typing import NamedTuple

import torch

from ._context import Context
from ._errors import local_error
from ._loan import Loan, device, layout_of
from ._module_tensors import bounds_in_storage, without_repeats
from ._parts import fingerprints
from ._working_copy import WorkingCopy


class Form(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    first_name: str
    """Its own name, unless it is tied to an earlier one."""

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)} with strides {list(self.strides)}"

    def fits(self, tensor: torch.Tensor) -> bool:
        return (tensor.dtype, tensor.shape) == (self.dtype, self.shape)

    def allocate(self, place: torch.device) -> torch.Tensor:
        """It has no gaps, and its axes lie in the same order."""
        like = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
        return torch.empty_like(like, device=place)


Forms = dict[str, Form]


def forms_of(tensors: Mapping[str, torch.Tensor]) -> Forms:
    first_names: dict[object, str] = {}
    return {
        name: Form(
            tensor.dtype,
            tuple(tensor.shape),
            tensor.stride(),
            first_names.setdefault(layout_of(tensor) if tensor.numel() else name, name),
        )
        for name, tensor in tensors.items()
    }


class Payload:
    """What one rank lends to a multicast of tensors with the first source's `forms`.

    Those are its own, where they fit and share no memory with each other, and else new ones.
    """

    def __init__(
        self,
        context: Context,
        forms: Forms,
        own: Mapping[str, torch.Tensor],
        left_out: Container[str] = (),
    ) -> None:
        self._context = context
        self._forms = {name: form for name, form in forms.items() if name not in left_out}
        fitting = {n: own[n] for n, form in forms.items() if n in own and form.fits(own[n])}
        self._own = {name: tensor for name, tensor in fitting.items() if name in self._forms}
        self.tensors = {
            name: fitting[name] if name in fitting else forms[name].allocate(device(context))
            for name in dict.fromkeys(form.first_name for form in self._forms.values())
        }
        for name in _find_entangled(self.tensors):
            self.tensors[name] = self.tensors[name].detach().clone()

    def lend(self) -> WorkingCopy:
        """The result is good for as long as this lives."""
        return Loan(self._context).of({n: each for n, each in self.tensors.items() if each.numel()})

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.tensors[self._forms[name].first_name]

    def write_back(self) -> None:
        """On a target, after the multicast: fills those of its own tensors that were not lent."""
        rest = {n: own for n, own in self._own.items() if layout_of(own) != layout_of(self[n])}
        for name, own in rest.items():
            with torch.inference_mode(own.is_inference()):
                target = without_repeats(own.detach())
                target.copy_(self[name].detach()[tuple(map(slice, target.shape))])
        received = fingerprints(self._context, {name: self[name] for name in rest})
        for name, fingerprint in fingerprints(self._context, rest).items():
            if fingerprint != received[name]:
                message = f"{name} shares memory with another tensor here, but not in the job"
                raise local_error("mismatch", message)


def _find_entangled(tensors: Mapping[str, torch.Tensor]) -> set[str]:
    """Those that may share bytes with another or among their elements, or that DLPack refuses."""
    found = {n for n, t in tensors.items() if t.is_neg() or t.is_conj() or 0 in t.stride()}
    extents = []
    for name, tensor in tensors.items():
        first, end = (0, tensor.nbytes) if tensor.is_contiguous() else bounds_in_storage(tensor)
        extents.append((tensor.data_ptr(), tensor.data_ptr() + end - first, name))
    farthest, farthest_name = 0, ""
    for start, end, name in sorted(extents):
        if start < min(farthest, end):
            found |= {name, farthest_name}
        farthest, farthest_name = max((farthest, farthest_name), (end, name))
    return found
