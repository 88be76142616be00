"""Each format's size and error on the weight matrices of GPT-2's blocks, which it downloads."""

import argparse
import math

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from opsmith.quant import quantize

FORMATS = (
    *("fp12_e4m7", "int8", "fp8_e4m3", "fp8_e5m2", "mxfp8", "mxfp8_e5m2"),
    *("fp6_e2m3", "fp6_e3m2", "mxfp6_e2m3", "mxfp6", "nvfp4", "fp4_e2m1", "mxfp4", "int4"),
)


def load_matrices() -> list[torch.Tensor]:
    """Each as `[outputs, inputs]`, the transpose of how GPT-2 stores it, so that groups run along a dot product."""
    weights = load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    return [weight.T.contiguous() for name, weight in weights.items() if name.startswith("h.") and weight.dim() == 2]


def measure(matrices: list[torch.Tensor], format: str, symmetric: bool) -> None:
    errors, norms, size = [], [], 0
    for matrix in matrices:
        q = quantize(matrix, format, symmetric=symmetric)
        errors.append(q.dequantize().sub_(matrix).square_().sum().item() ** 0.5)
        norms.append(matrix.square().sum().item() ** 0.5)
        size += q.nbytes
    bits = 8 * size / sum(matrix.numel() for matrix in matrices)
    overall = math.hypot(*errors) / math.hypot(*norms)
    worst = max(error / norm for error, norm in zip(errors, norms, strict=True))
    title = f"`{format}`" + ("" if symmetric else ", asymmetric")
    print(f"| {title} | {q.group_size} | {bits:.2f} | {overall:.2%} | {worst:.2%} |", flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    matrices = load_matrices()
    print(f"{len(matrices)} matrices, {sum(matrix.numel() for matrix in matrices):,} values\n")
    print("| Format | Group | Bits a value | Relative error | In the worst matrix |\n|---|---|---|---|---|")
    for format in FORMATS:
        measure(matrices, format, symmetric=True)
        if format.startswith("int"):
            measure(matrices, format, symmetric=False)


if __name__ == "__main__":
    main()
