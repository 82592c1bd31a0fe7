"""Where a checkpoint's arrays go in one worker's part of a vLLM model, and how they get there."""

import collections
import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.model_loader.reload import direct, finish_reload, plan_loads, start_reload

from ._context import Context
from ._engine_worker import Boxes, Layout
from ._errors import MismatchError
from ._shards import Shard
from ._snapshot import Snapshot
from ._working_copy import WorkingCopy

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _slices(box: tuple[tuple[int, int], ...]) -> tuple[slice, ...]:
    return tuple(slice(*each) for each in box)


@contextlib.contextmanager
def _rehearsed_reload(model: Any) -> Iterator[None]:
    """A reload in which every tensor is a stand-in, in host memory that is never touched.

    vLLM plans only inside a reload, and a real one cannot be taken back.
    """
    tensors = [
        (tensor, tensor.data, dict(vars(tensor))) for _, tensor in direct.loadable_tensors(model)
    ]
    storages: dict[int, torch.UntypedStorage] = {}
    try:
        for tensor, real, _ in tensors:
            memory = real.untyped_storage()
            if memory.data_ptr() not in storages:
                storages[memory.data_ptr()] = torch.UntypedStorage(memory.nbytes())
            stand_in = torch.empty(0, dtype=real.dtype, device="cpu")
            tensor.data = stand_in.set_(
                storages[memory.data_ptr()], real.storage_offset(), real.shape, real.stride()
            )
            vars(tensor).pop("fill_on_reload", None)
        direct.begin_direct_reload(model)
        yield
    finally:
        for mark in ("_direct_reload_begun", "_loaded_params"):
            vars(model).pop(mark, None)
        for tensor, real, attributes in tensors:
            tensor.data = real
            vars(tensor).clear()
            vars(tensor).update(attributes)


class VllmModel:
    def __init__(self, context: Context, model: Any, config: Any, device: torch.device) -> None:
        self._context = context
        self._model = model
        self._config = config
        self._device = device
        self._metas: list[ParamMeta] = []
        # Made in the first reload after each plan, as they need the model's real memory.
        self._plan: Any = None
        self._copy: WorkingCopy | None = None
        self._others: list[tuple[str, tuple[slice, ...], torch.Tensor]] = []

    def plan(self, layout: Layout) -> Boxes:
        self._metas = [
            ParamMeta(name, getattr(torch, info.dtype), info.shape) for name, info in layout.items()
        ]
        self._plan = None
        padded = {
            name
            for name, tensor in self._model.named_parameters()
            if getattr(tensor, "fill_on_reload", False)
        }
        with _rehearsed_reload(self._model):
            try:
                plan = plan_loads(self._model, self._metas)
            except RuntimeError as error:
                raise MismatchError(f"the model's loader does not take it: {error}") from error
            self._require_filled(plan, padded)
        return [(name, _slices(box)) for name in layout for box in plan.get_boxes(name) or ()]

    def _require_filled(self, plan: Any, padded: set[str]) -> None:
        """vLLM itself is content with one part of a fused tensor."""
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        written: collections.Counter[int] = collections.Counter()
        sources = collections.defaultdict(list)
        for name, entry in plan.entries.items():
            for write, (_, target) in zip(
                entry.writes or (), plan.get_dest(name) or (), strict=True
            ):
                key = id(parameters.get(".".join(filter(None, [write.module, write.tensor]))))
                written[key] += target.nbytes
                sources[key].append(name)
        # Arrays that the loader does more than copy show where they go only by being loaded.
        stand_ins = (
            (name, torch.zeros(entry.shape, dtype=entry.dtype, device="cpu"))
            for name, entry in plan.entries.items()
            if entry.writes is None
        )
        has_fallbacks = any(entry.writes is None for entry in plan.entries.values())
        reported = self._model.load_weights(stand_ins) if has_fallbacks else ()
        computed = {id(parameters.get(name)) for name in reported or ()}
        for name in sorted(parameters.keys() & (self._model._required_params or parameters)):
            parameter = parameters[name]
            if id(parameter) in computed:
                continue
            needed = 1 if name in padded else parameter.nbytes
            vocabulary = getattr(
                self._model.get_submodule(name.rpartition(".")[0]), "shard_indices", None
            )
            if vocabulary is not None:
                needed = parameter[: vocabulary.num_org_elements].nbytes
            if not written[id(parameter)] and needed and reported is not None:
                raise MismatchError(f"it has nothing for parameter {name!r}")
            if 0 < written[id(parameter)] < needed:
                raise MismatchError(
                    f"it has only a part of parameter {name!r}, from {sources[id(parameter)][:4]}"
                )

    def _lend(self) -> WorkingCopy:
        """Lends the targets that are boxes of their arrays as they stand, and lists the others."""
        shards, self._others = [], []
        for meta in self._metas:
            for box, target in self._plan.get_dest(meta.name) or ():
                shape = [stop - start for start, stop in box]
                is_plain = target.dtype == meta.dtype or (
                    target.dtype in _FLOATS and meta.dtype in _FLOATS
                )
                is_box = list(target.shape) == shape or (
                    target.is_contiguous() and target.numel() == math.prod(shape)
                )
                if is_plain and is_box:
                    shards.append(
                        Shard(
                            meta.name, target.view(shape), meta.shape, [start for start, _ in box]
                        )
                    )
                else:
                    self._others.append((meta.name, _slices(box), target))
        return WorkingCopy.lend_shards(self._context, shards)

    @torch.no_grad()
    def load(self, snapshot: Snapshot) -> None:
        model = self._model
        start_reload(model)
        if self._plan is None or self._copy is None:
            self._plan = plan_loads(model, self._metas)
            self._copy = self._lend()
        self._copy.pull(snapshot, cast=True)
        for name, box, target in self._others:
            target.copy_(from_dlpack(snapshot.read(name, box=box)).reshape(target.shape))
        fallbacks = []
        for name, entry in self._plan.entries.items():
            fallbacks += [name] if entry.writes is None else []
            for write in entry.writes or ():
                direct.mark_loaded(model, ".".join(filter(None, [write.module, write.tensor])))
        if fallbacks:
            model.load_weights((name, from_dlpack(snapshot[name])) for name in fallbacks)
        finish_reload(model, self._config, self._device)
