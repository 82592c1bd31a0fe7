"""The values that a checkpoint or a store offers to a module."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from ._arguments import to_dtype

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
CONVERTIBLE = {to_dtype(dtype).name: dtype for dtype in FLOATS + INTEGERS}


@dataclass(frozen=True)
class Source:
    """One stored array, or a tensor that is made of some."""

    arrays: tuple[str, ...]
    dtype: str
    shape: tuple[int, ...]
    make: Callable[[Mapping[str, torch.Tensor]], torch.Tensor] | None = None

    def __str__(self) -> str:
        more = f" and {len(self.arrays) - 1} more" if len(self.arrays) > 1 else ""
        return f"array {self.arrays[0]!r}{more}"


Spelling = Mapping[str, Source]
"""Sources, by the names that a module may have for them."""
