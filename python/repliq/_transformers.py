"""What a model of Hugging Face's transformers says about its own checkpoints.

That package is never imported here. For any other module, the answers are empty.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn


def is_pretrained_model(module: nn.Module) -> bool:
    utilities = sys.modules.get("transformers.modeling_utils")
    return utilities is not None and isinstance(module, utilities.PreTrainedModel)


def translate(module: nn.Module, stored: Iterable[str]) -> tuple[dict[str, str], set[str]]:
    """Today's name for each stored one, and the stored arrays whose layout would have to change."""
    mapping = sys.modules.get("transformers.conversion_mapping")
    if mapping is None or not is_pretrained_model(module):
        return {name: name for name in stored}, set()
    loading = sys.modules["transformers.core_model_loading"]
    steps = mapping.get_model_conversion_mapping(module)
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    answers = {name: loading.rename_source_key(name, renamings, converters) for name in stored}
    return (
        {name: renamed for name, (renamed, _) in answers.items()},
        {name for name, (_, converter) in answers.items() if converter is not None},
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
