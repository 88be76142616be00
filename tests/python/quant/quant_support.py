"""Every format, and ways to compare quantized tensors."""

import pytest
import torch

# The name, whether it is symmetric, the bits of a code, the default group and the bytes that a group adds.
FORMATS = [
    ("fp8_e4m3", True, 8, 128, 4),
    ("fp8_e5m2", True, 8, 128, 4),
    ("fp6_e3m2", True, 6, 128, 4),
    ("fp6_e2m3", True, 6, 128, 4),
    ("fp4_e2m1", True, 4, 128, 4),
    ("fp12_e4m7", True, 12, 128, 4),
    ("mxfp8", True, 8, 32, 1),
    ("mxfp8_e5m2", True, 8, 32, 1),
    ("mxfp6", True, 6, 32, 1),
    ("mxfp6_e2m3", True, 6, 32, 1),
    ("mxfp4", True, 4, 32, 1),
    ("nvfp4", True, 4, 16, 1),
    ("int8", True, 8, 128, 4),
    ("int4", True, 4, 128, 4),
    ("int8", False, 8, 128, 8),
    ("int4", False, 4, 128, 8),
]

every_format = pytest.mark.parametrize(("format", "symmetric"), [row[:2] for row in FORMATS])


def noise(*shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def assert_same(got, want):
    for field in ("format", "symmetric", "group_size", "shape", "dtype"):
        assert getattr(got, field) == getattr(want, field)
    for part in ("codes", "scales", "offsets", "tensor_scale"):
        torch.testing.assert_close(getattr(got, part), getattr(want, part), rtol=0, atol=0, check_device=False)
