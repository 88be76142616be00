"""torch optimizers on the `optimizer` op."""

from opsmith.optim.offload import OffloadAdamW
from opsmith.optim.optimizers import Adagrad, Adam, AdamW, Lion

__all__ = ["Adagrad", "Adam", "AdamW", "Lion", "OffloadAdamW"]
