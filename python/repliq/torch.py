"""Data-parallel training, and replicated weights for a live PyTorch module.

model = repliq.torch.DataParallel(context, module)   # In place of DistributedDataParallel.

repliq.torch.materialize(context, module, path)      # Fills one from the meta device.

weights = repliq.torch.lend(context, module)
weights.commit(store)                                # On the writer.
weights.pull(store)                                  # On a reader.
"""

from ._data_parallel import DataParallel
from ._ddp_hook import average_hook
from ._lent_module import LentModule, lend
from ._loan import device
from ._materialize import FillReport, materialize
from ._optimizer_state import broadcast_optimizer
from ._steps import Step, steps

__all__ = [
    "DataParallel",
    "FillReport",
    "LentModule",
    "Step",
    "average_hook",
    "broadcast_optimizer",
    "device",
    "lend",
    "materialize",
    "steps",
]
