"""Uses each op through DeepSpeed's own classes, and prints ds_report's table. argv[1] says when to enable."""

import importlib.util
import inspect
import sys

import torch

import opsmith

if sys.argv[1] == "after":
    from deepspeed.ops.op_builder import CPUAdamBuilder as TakenEarly
opsmith.deepspeed.enable()
opsmith.deepspeed.enable()


def check_optimizers(device):
    from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
    from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion

    places = {DeepSpeedCPUAdam: "cpu", DeepSpeedCPULion: "cpu", DeepSpeedCPUAdagrad: "cpu"}
    for kind, place in (places | {FusedAdam: device, FusedLion: device}).items():
        assert kind.__module__.startswith("deepspeed.ops.")
        param = torch.zeros(2, device=place, requires_grad=True)
        param.grad = torch.tensor([3.0, -5.0], device=place)
        kind([param], lr=0.25).step()
        # Each of these rules starts with a step of lr against the gradient.
        torch.testing.assert_close(param.detach().cpu(), torch.tensor([-0.25, 0.25]))


def check_lamb(device):
    from deepspeed.ops.lamb import FusedLamb

    torch.manual_seed(0)
    param = torch.randn(300, device=device, requires_grad=True)
    optimizer, half = FusedLamb([param], lr=0.1, weight_decay=0.2), param.detach().half()
    p, m, v = param.detach().double(), 0, 0
    for step in range(1, 6):
        # As DeepSpeed's fp16 engine calls it.
        grad = (8 * torch.randn_like(param)).half()
        optimizer.step(grads=[[grad]], output_params=[[half]], scale=8.0)
        m, v = 0.9 * m + 0.1 * grad.double() / 8, 0.999 * v + 0.001 * (grad.double() / 8) ** 2
        u = m / (v.sqrt() + 1e-8) + 0.2 * p
        p = p - 0.1 * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step) * p.norm() / u.norm() * u
    torch.testing.assert_close(param.detach().double(), p, rtol=0, atol=2e-6)
    assert torch.equal(half, param.half())


def check_fp_quantize(device):
    from deepspeed.ops.fp_quantizer import FP_Quantize

    if "group_size" in inspect.signature(FP_Quantize).parameters:
        quantizer = FP_Quantize(group_size=64)
    else:
        from deepspeed.linear import QuantizationConfig

        quantizer = FP_Quantize(QuantizationConfig(group_size=64))
    torch.manual_seed(0)
    # Within one binade every format keeps its full precision.
    x = ((1 + torch.rand(4, 2, 64)) * torch.randn(4, 2, 64).sign()).to(device, torch.bfloat16)
    for bits, mantissa_bits in {4: 1, 6: 2, 12: 7, 8: 3}.items():
        packed = quantizer.quantize(x, q_bits=bits)
        assert packed.numel() == 8 * (64 * bits // 8 + 4)
        y = quantizer.dequantize(packed, q_bits=bits)
        torch.testing.assert_close(y, x, rtol=2 ** -(mantissa_bits + 1) + 2**-8, atol=0)
    if hasattr(quantizer, "selective_dequantize"):
        indexes = torch.tensor([3, 1], dtype=torch.int32, device=device)
        assert torch.equal(quantizer.selective_dequantize(packed, indexes), y[[3, 1]])
    codes, scales = quantizer.quantize(x, return_meta_tensor=True)
    assert torch.equal(quantizer.dequantize(codes, scale=scales), y)


def check_builders():
    from deepspeed.accelerator import get_accelerator
    from deepspeed.ops import op_builder

    from opsmith.quant import deepspeed_fp_quantizer, deepspeed_quantizer

    assert op_builder.QuantizerBuilder().load().quantize is deepspeed_quantizer.quantize
    assert get_accelerator().create_op_builder("FPQuantizerBuilder").load().quantize is deepspeed_fp_quantizer.quantize
    assert (
        "opsmith"
        not in get_accelerator()
        .get_op_builder("ShareMemCommBuilder" if get_accelerator()._name == "cpu" else "GDSBuilder")
        .__module__
    )
    if sys.argv[1] == "after":
        assert TakenEarly().load() is op_builder.CPUAdamBuilder().load()


if __name__ == "__main__":
    from deepspeed import env_report, get_accelerator

    check_optimizers(get_accelerator().device_name())
    check_lamb(get_accelerator().device_name())
    if importlib.util.find_spec("deepspeed.ops.fp_quantizer"):  # from 0.14.1
        check_fp_quantize(get_accelerator().device_name())
    check_builders()
    env_report.op_report(verbose=False)
