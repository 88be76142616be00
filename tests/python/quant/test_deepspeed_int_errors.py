"""What DeepSpeed's quantizer would read out of bounds, or misread, is refused."""

import pytest
import torch

from opsmith.quant import deepspeed_quantizer as ds

S, A = ds.Symmetric, ds.Asymmetric

REFUSED = {
    "bits must be 4 or 8, but is 3": lambda x, q, p: ds.quantize(x, 8, 3, S),
    "bits must be 4 or 8, but is 0": lambda x, q, p: ds.quantized_reduction(q, p, 8, 4, 0, S, 2),
    "bits must be from 1 to 24, but is 32": lambda x, q, p: ds.ds_quantize_fp16(x, 8, 32),
    "2 is not a valid QuantizationType": lambda x, q, p: ds.quantize(x, 8, 8, 2),
    "groups must be 1 or more, but is 0": lambda x, q, p: ds.quantize(x, 0, 8, S),
    "groups must be 1 or more, but is -1": lambda x, q, p: ds.quantize(x, -1, 8, S),
    "128 values do not split into 3 equal groups": lambda x, q, p: ds.ds_sr_quantize_fp16(x, 3, 8),
    "64 values do not split into 5 equal groups": lambda x, q, p: ds.quantized_reduction(q, p, 8, 5, 8, S, 2),
    "4-bit codes must fill whole bytes": lambda x, q, p: ds.quantize(x, 128, 4, S),
    "last axis has size 1, but must be a multiple of 2": lambda x, q, p: ds.quantize(x.view(-1, 1), 8, 4, S),
    "last axis has size 16, but must be a multiple of 3": lambda x, q, p: ds.quantized_reduction(q, p, 8, 4, 8, S, 3),
    "x must be float32, float16 or bfloat16, but is int8": lambda x, q, p: ds.quantize(q, 8, 8, S),
    "codes must be int8 or uint8, but is float16": lambda x, q, p: ds.dequantize(x, p, 8, 8, S),
    "params must be float32, but is float16": lambda x, q, p: ds.dequantize(q, p.half(), 8, 8, S),
    "one step for each of 16 groups, but has 8": lambda x, q, p: ds.dequantize(q, p, 16, 8, S),
    "a step and an offset for each of 8 groups": lambda x, q, p: ds.quantized_reduction(q, p, 8, 4, 8, A, 2),
    "shared equally when nodes is 3": lambda x, q, p: ds.swizzle_quant(x, 8, 8, S, 1, 3, 1),
    "shared equally when pipeline is 4": lambda x, q, p: ds.swizzle_quant(x, 8, 8, S, 4, 2, 2),
    "shared equally when devices_per_node is 16": lambda x, q, p: ds.quantized_reduction(q, p, 8, 1, 8, S, 16),
    "devices_per_node must be 1 or more": lambda x, q, p: ds.quantized_reduction(q, p, 8, 4, 8, S, 0),
    "error must have 64 elements, but has 128": lambda x, q, p: ds.loco_quantized_reduction(
        q, p, x, 0.5, 8, 4, 8, S, 2
    ),
    "error_beta must be from 0 to 1": lambda x, q, p: ds.loco_swizzle_quant(x.clone(), x, 1.5, 8, 8, S, 1, 1, 1),
    "codes must have 256 elements": lambda x, q, p: ds.dequantize_int8_to_half_experimental(
        q, p.half(), p.half(), 8, 32
    ),
    "scales must be float16": lambda x, q, p: ds.dequantize_int8_to_half_experimental(q, p, p.half(), 8, 16),
    "minima must have 8 elements": lambda x, q, p: ds.dequantize_int4_to_half_experimental(q, p.half(), x, 8, 32),
    "must not be negative": lambda x, q, p: ds.dequantize_int4_to_half_experimental(q, p, p, 8, -1),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments_are_refused_and_change_nothing(device, message):
    x = torch.linspace(-1, 1, 128, device=device).half().view(8, 16)
    before = x.clone()
    with pytest.raises(ValueError, match=message):
        REFUSED[message](x, *ds.quantize(x, 8, 8, S))
    assert torch.equal(x, before)
