"""Runs transformers' language models on the `transformer_inference` op."""

from opsmith.inference import version1
from opsmith.inference.engine import Engine, init_inference, restore
from opsmith.inference.patching.override import unpickle_module, unpickle_override
from opsmith.quant.stored.state_dicts import decode_state
from opsmith.quant.stored.weight import unpickle_weight

__all__ = ["Engine", "init_inference", "restore"]

# Pickles name these functions. They find them here, in whichever file they are defined.
for _named in (decode_state, unpickle_module, unpickle_override, unpickle_weight):
    _named.__module__ = __name__
version1.register()
