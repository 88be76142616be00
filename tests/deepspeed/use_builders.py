"""Uses each op through DeepSpeed's own classes, and prints ds_report's table. argv[1] says when to enable."""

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


def check_builders():
    from deepspeed.accelerator import get_accelerator
    from deepspeed.ops import op_builder

    from opsmith.quant import deepspeed_fp_quantizer, deepspeed_quantizer

    assert op_builder.FPQuantizerBuilder().load().quantize is deepspeed_fp_quantizer.quantize
    assert get_accelerator().create_op_builder("QuantizerBuilder").load().quantize is deepspeed_quantizer.quantize
    assert "opsmith" not in get_accelerator().get_op_builder("AsyncIOBuilder").__module__
    if sys.argv[1] == "after":
        assert TakenEarly().load() is op_builder.CPUAdamBuilder().load()


if __name__ == "__main__":
    from deepspeed import env_report, get_accelerator

    check_optimizers(get_accelerator().device_name())
    check_builders()
    env_report.op_report(verbose=False)
