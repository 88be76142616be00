"""Models in int4 and int8 on the CPU's best kernels, which round each product's inputs."""

import input_rounding
import pytest

from .helpers import decode, tokens
from .quantized import matrices_of, quantize_pair, small_model


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_logits_are_as_far_from_the_decoded_models_as_the_rounding_explains(family, format):
    pair, ids = quantize_pair(small_model("cpu", family), format), tokens(1, 40, "cpu")
    exact = pair.stock(ids).logits
    with (
        input_rounding.applied_to(matrices_of(pair.stock), format),
        input_rounding.applied_to([pair.stock.lm_head], "int8"),
    ):
        rounded = pair.stock(ids).logits
    found = decode(pair.fast, ids, prefill=30)
    assert (found - exact).abs().max() <= input_rounding.allowance(exact, rounded)
    # Two draws of the same noise, over thousands of logits.
    ratio = (found - exact).norm() / (rounded - exact).norm()
    assert 0.7 < ratio < 1.3 if input_rounding.is_in_force("cpu") else ratio < 0.01
