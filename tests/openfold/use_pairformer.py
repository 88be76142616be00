"""Holds a Pairformer block with its DeepSpeed switch on against its own torch path. Prints who supplied `deepspeed`."""

import sys
from unittest import mock

import torch

import opsmith
from opsmith import evoformer
from opsmith.deepspeed import standin

TOKENS, PADDING = 27, 4


def make_block():
    from openfold3.core.model.latent.pairformer import PairFormerBlock

    sizes = {"c_s": 48, "c_z": 32, "c_hidden_mul": 16, "transition_n": 2}
    heads = {"c_hidden_pair_bias": 24, "no_heads_pair_bias": 2, "c_hidden_pair_att": 32, "no_heads_pair": 4}
    block = PairFormerBlock(
        **sizes, **heads, transition_type="swiglu", pair_dropout=0, fuse_projection_weights=False, inf=1e9
    )
    # A fresh block's output projections are zero, which would hide its attention.
    for weight in block.parameters():
        if weight.dim() == 2:
            torch.nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
    return block


def results_of(block, inputs, masks, **options):
    """The outputs, and the gradients of the inputs and of each parameter."""
    outputs = block(*inputs, *masks, **options)
    torch.manual_seed(1)
    d_outputs = [torch.randn(output.shape, device=output.device) for output in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [*inputs, *block.parameters()], d_outputs)]


def assert_close(results, expected):
    """OpenFold3 rounds the kernel's inputs to bfloat16. The floor is for gradients that are zero but for rounding."""
    for index, (result, truth) in enumerate(zip(results, expected, strict=True)):
        assert (result - truth).norm() <= 0.02 * truth.norm() + 1e-4, (index, (result - truth).norm(), truth.norm())


def main(device):
    opsmith.deepspeed.enable()
    torch.manual_seed(0)
    block = make_block().to(device)
    inputs = [
        torch.randn(shape, device=device, requires_grad=True) for shape in [(2, TOKENS, 48), (2, TOKENS, TOKENS, 32)]
    ]
    mask = torch.ones(2, TOKENS, device=device)
    mask[1, -PADDING:] = 0
    masks = [mask, mask[:, :, None] * mask[:, None]]

    expected = results_of(block, inputs, masks)
    with mock.patch.object(evoformer, "run_backward", wraps=evoformer.run_backward) as backward:
        assert_close(results_of(block, inputs, masks, use_deepspeed_evo_attention=True), expected)
    assert backward.call_count == 2  # around the starting node and around the ending node

    # As in inference, which takes some rows at a time.
    one = [tensor[1:].detach().clone() for tensor in (*inputs, *masks)]
    with torch.no_grad(), mock.patch.object(evoformer, "run_forward", wraps=evoformer.run_forward) as forward:
        outputs = block.eval()(*one, use_deepspeed_evo_attention=True, chunk_size=8, inplace_safe=True)
    assert_close(outputs, [output[1:] for output in expected[:2]])
    assert forward.call_count > 2
    print("the stand-in" if standin.is_imported() else "DeepSpeed")


if __name__ == "__main__":
    main(sys.argv[1])
