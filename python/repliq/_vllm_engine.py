"""vLLM's interface for weight transfers, over an EngineWorker."""

import os
from dataclasses import dataclass
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.weight_transfer import base
from vllm.logger import init_logger
from vllm.model_executor.model_loader.reload import check_plannable

from ._dtensors import gather_over
from ._engine_worker import EngineWorker
from ._errors import ArgumentError
from ._follower import follow
from ._same_version import together
from ._vllm_model import VllmModel

_log = init_logger("vllm.repliq")


@dataclass
class InitInfo(base.WeightTransferInitInfo):
    """The token is never in a request. Each worker has it from its environment."""

    address: str


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):
    version: int | None = None
    """What the trainer's commit returned. By default, its newest."""


class RepliqEngine(base.WeightTransferEngine[InitInfo, UpdateInfo]):
    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        """With REPLIQ_FOLLOW, the server starts with the trainer's newest weights."""
        super().__init__(*arguments, **keywords)
        self._worker: EngineWorker | None = None
        if (address := os.environ.get("REPLIQ_FOLLOW")) and self._follow(address):
            with set_current_vllm_config(self.vllm_config):
                self.receive_weights(UpdateInfo())

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self._follow(init_info.address)

    def _follow(self, address: str) -> bool:
        """Says whether the trainer has a version."""
        check_plannable(self.model)
        self.shutdown()
        groups = (get_tp_group(), get_pp_group())
        gather = gather_over([group.cpu_group for group in groups if group.world_size > 1])
        devices = "host" if self.device.type == "cpu" else f"cuda:{self.device.index}"
        store = together(gather, lambda: follow(address, devices=devices))
        parallel = self.parallel_config
        self._worker = EngineWorker(
            store,
            VllmModel(store.context, self.model, self.model_config, self.device),
            gather,
            has_every_expert=not parallel.enable_expert_parallel
            and not (self.model_config.is_moe and parallel.data_parallel_size > 1),
        )
        with set_current_vllm_config(self.vllm_config):
            return self._worker.prepare()

    def start_weight_update(self) -> None:
        """The reload begins only once a version has been accepted."""

    def receive_weights(self, update_info: UpdateInfo) -> None:
        if self._worker is None:
            raise ArgumentError(
                "there is no trainer to follow; set REPLIQ_FOLLOW, or call "
                "init_weight_transfer_engine"
            )
        if not isinstance(update_info.version, int | None):
            raise ArgumentError(f"a version is a number, not {update_info.version!r}")
        _log.info("repliq: loaded version %d", self._worker.update(update_info.version))

    def finish_weight_update(self) -> None:
        """Each update is whole by itself."""

    def shutdown(self) -> None:
        if self._worker is not None:
            self._worker.close()
        self._worker = None
