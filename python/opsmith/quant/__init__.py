"""Tensors in 4 to 12 bits a value, on the `fp_quantizer` and `quantizer` ops."""

from opsmith.quant.encoding import quantize
from opsmith.quant.files import load, save
from opsmith.quant.tensor import QuantizedTensor

__all__ = ["QuantizedTensor", "load", "quantize", "save"]
