"""What a model of Hugging Face's transformers says about its own checkpoints.

For any other module the answers are empty, and that package is not imported.
"""

import collections
import contextlib
import copy
import functools
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ._arguments import to_dtype
from ._sources import CONVERTIBLE, Source, Spelling


def is_pretrained_model(module: nn.Module) -> bool:
    utilities = sys.modules.get("transformers.modeling_utils")
    return utilities is not None and isinstance(module, utilities.PreTrainedModel)


def translations(module: nn.Module, stored: Spelling, wanted: Collection[str]) -> list[Spelling]:
    """What from_pretrained would make of the stored arrays, for each outermost model."""
    models = dict(_models_in(module))
    # What has the very names of a module around a model was saved from that, and not published.
    if "" not in models and all(name in stored for name in module.state_dict()):
        return []
    return [
        _translate(model, stored, wanted)
        for path, model in models.items()
        if not any(path.startswith(other) and path != other for other in models)
        if not sys.modules["transformers"].__version__.startswith("4.")  # It has no such tables.
    ]


def _translate(model: Any, stored: Spelling, wanted: Collection[str]) -> Spelling:
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    steps = get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    spelling: dict[str, Source] = {}
    recipes = collections.defaultdict(list)
    for name in sorted(stored, key=loading.dot_natural_key):
        renamed, pattern = loading.rename_source_key(name, renamings, converters)
        if name in wanted and (renamed not in wanted or (renamed == name and pattern is None)):
            spelling[name] = stored[name]
        elif pattern is None:
            spelling.setdefault(renamed, stored[name])
        else:
            recipes[renamed].append((pattern, stored[name]))

    by_pattern = {pattern: step for step in converters for pattern in step.source_patterns}
    for renamed, inputs in recipes.items():
        run = functools.partial(_convert, model, by_pattern[inputs[0][0]], renamed, inputs)
        arrays = tuple(source.arrays[0] for _, source in inputs)
        # Arrays that do not fit together are left over, and what they were for is unfilled.
        with contextlib.suppress(KeyError, RuntimeError, ValueError):
            shapes = {
                s.arrays[0]: torch.empty(s.shape, dtype=CONVERTIBLE[s.dtype], device="meta")
                for _, s in inputs
            }
            for name, result in run(shapes).items():
                make = functools.partial(lambda run, name, values: run(values)[name], run, name)
                spelling[name] = Source(arrays, to_dtype(result.dtype).name, (*result.shape,), make)
    return spelling


def _convert(
    model: Any,
    converter: Any,
    renamed: str,
    inputs: list[tuple[str, Source]],
    values: Mapping[str, torch.Tensor],
) -> dict[str, torch.Tensor]:
    """Fuses, splits or transposes arrays, as it does the experts of a mixture."""
    converter = copy.deepcopy(converter)
    for pattern, source in inputs:
        converter.add_tensor(renamed, source.arrays[0], pattern, values[source.arrays[0]])
    results = converter.convert(renamed, model=model, config=model.config)
    return {name: r[0] if isinstance(r, list) else r for name, r in results.items()}


def needs_float32(module: nn.Module, name: str, dtype: torch.dtype) -> bool:
    """Whether the model says that a weight of that dtype would give wrong results."""
    return (dtype == torch.float16 and _declares(module, "_keep_in_fp32_modules", name)) or (
        dtype in (torch.float16, torch.bfloat16)
        and _declares(module, "_keep_in_fp32_modules_strict", name)
    )


def declared_ties(module: nn.Module) -> Iterator[tuple[str, str]]:
    """Pairs of names that are one weight, though a move to the meta device may have parted them."""
    for path, model in _models_in(module):
        for first, second in getattr(model, "all_tied_weights_keys", {}).items():
            yield path + first, path + second


def may_be_missing(module: nn.Module, name: str) -> bool:
    return _declares(module, "_keys_to_ignore_on_load_missing", name)


def may_be_left_over(module: nn.Module, name: str) -> bool:
    return _declares(module, "_keys_to_ignore_on_load_unexpected", name)


def _declares(module: nn.Module, field: str, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in getattr(module, field, None) or ())


def _models_in(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, child in module.named_modules():
        if is_pretrained_model(child):
            yield (path + "." if path else ""), child
