"""Stochastic rounding with a seed in device memory, which is what a CUDA graph needs."""

import pytest
import torch
from quant_support import noise

from opsmith.quant import deepspeed_fp_quantizer as fp
from opsmith.quant import deepspeed_quantizer as ds
from opsmith.quant import encoding, quantize
from opsmith.quant.formats import load_op


def through_deepspeeds_floats(x):
    out = torch.empty_like(x)
    fp.dequantize(out, fp.quantize(fp.empty_rows(x, 64, 6, 2), x, 64, True, 6, 2), 64, 2, 3)
    return out


ROUNDINGS = {
    "fp4_e2m1": lambda x: quantize(x, "fp4_e2m1", stochastic=True).dequantize(),
    "nvfp4": lambda x: quantize(x, "nvfp4", stochastic=True).dequantize(),
    "int4": lambda x: quantize(x, "int4", stochastic=True).dequantize(),
    "deepspeed fp6": through_deepspeeds_floats,
    "deepspeed in place": lambda x: ds.ds_sr_quantize_fp32(x.clone(), len(x), 4),
}
every_rounding = pytest.mark.parametrize("rounded", ROUNDINGS.values(), ids=list(ROUNDINGS))


@every_rounding
def test_a_seed_in_a_tensor_draws_as_its_number_does(rounded, device, monkeypatch):
    def with_seed(seed):
        for module in (encoding, fp, ds):
            monkeypatch.setattr(module, "draw_seed", lambda _: seed)
        return rounded(noise(8, 64, device=device))

    number = 2**40 + 5
    assert torch.equal(with_seed(torch.tensor(number, device=device)), with_seed(number))
    assert not torch.equal(with_seed(torch.tensor(number + 1, device=device)), with_seed(number))


@pytest.mark.parametrize("seed", [torch.tensor(1.0), torch.tensor([1, 2]), torch.tensor(1, dtype=torch.int32)])
def test_a_seed_is_one_int64(seed):
    with pytest.raises(ValueError, match="seed"):
        load_op("quantizer").deepspeed_round_seeded(noise(8), 1, 4, False, seed)


@pytest.mark.gpu
@every_rounding
def test_the_replays_of_a_graph_are_unbiased(rounded):
    """The first value sets the scale, and the rest lie well inside every format's range."""
    torch.manual_seed(0)
    x = torch.linspace(0.1, 0.7, 64, device="cuda").repeat(4, 1)
    x[:, 0] = -1
    rounded(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = rounded(x)
    total = torch.zeros_like(x)
    for _ in range(2000):
        graph.replay()
        total += out
    assert (out - x).abs().max() > 0.03
    # No step exceeds a third, so a mean's standard deviation is below 0.004.
    assert (total / 2000 - x).abs().max() < 0.02
