"""Data-parallel training, and replicated weights for a live PyTorch module.

model = repliq.torch.DataParallel(context, module)   # In place of DistributedDataParallel.

weights = repliq.torch.lend(context, module)
weights.commit(store)                                # On the writer.
weights.pull(store)                                  # On a reader.
"""

from ._data_parallel import DataParallel
from ._ddp_hook import average_hook
from ._lent_module import LentModule, lend
from ._loan import device
from ._optimizer_state import broadcast_optimizer

__all__ = ["DataParallel", "LentModule", "average_hook", "broadcast_optimizer", "device", "lend"]
