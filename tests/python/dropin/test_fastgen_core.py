"""`inference_core_ops` and `ragged_ops`, against float64."""

import pytest
import torch
import torch.nn.functional as F
from fastgen_support import FLOATS, HALVES, assert_product, assert_rounded, buffers, core, cutlass, unwritten

ACTIVATIONS = [lambda x: F.gelu(x, approximate="tanh"), F.relu, F.silu]
E3M2 = [(exponent > 0) * 2.0 ** (exponent - 3) + mantissa * 2.0 ** (max(exponent, 1) - 5)
        for exponent in range(8) for mantissa in range(4)]  # fmt: skip


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [37, 20000])
def test_norms_with_the_engines_aliases(device, dtype, width):
    x, residual = (torch.randn(2, 3, width, device=device) + 0.5).to(dtype)
    gamma, beta = torch.randn(2, width, device=device).to(dtype)
    total = x.double() + residual.double()

    def layer_norm(rows):
        return F.layer_norm(rows.double(), [width], gamma.double(), beta.double(), 0.01)

    def rms_norm(rows):
        return rows.double() * (rows.double().square().mean(-1, keepdim=True) + 0.01).rsqrt() * gamma.double()

    core.layer_norm(out := x.clone(), out, gamma, beta, 0.01)
    assert_rounded(out, layer_norm(x))
    core.rms_norm(out := x.clone(), out, gamma, 0.01)
    assert_rounded(out, rms_norm(x))
    core.post_layer_norm(out, x, residual, gamma, beta, 0.01)
    assert_rounded(out, layer_norm(total))
    core.pre_layer_norm(stream := x.clone(), out.zero_(), stream, residual, gamma, beta, 0.01)
    assert_rounded(out, layer_norm(total))
    assert_rounded(stream, total)
    core.rms_pre_norm(out, stream := residual.clone(), x, stream, gamma, 0.01)
    assert_rounded(out, rms_norm(total))
    assert_rounded(stream, total)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("width", "has_bias"), [(37, True), (37, False), (30001, True)])
def test_activations(device, dtype, width, has_bias):
    x = (2 * torch.randn(3, 2 * width, device=device)).to(dtype)
    bias = torch.randn(2 * width, device=device).to(dtype) if has_bias else None
    y = x.double() + (bias.double() if has_bias else 0)
    for code, function in [*enumerate(ACTIVATIONS), (6, lambda x: x)]:
        core.bias_activation(out := x.clone(), bias, code)
        assert_rounded(out, function(y))
    for code, function in enumerate(ACTIVATIONS, 3):
        core.gated_activation(out := unwritten(3, width, dtype=dtype, device=device), x, bias, code)
        assert_rounded(out, function(y[:, 0::2]) * y[:, 1::2], 5e-5)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("rows", "columns"), [(37, 45), (203, 136), (256, 192)])
@pytest.mark.parametrize("tokens", [1, 7, 19, 131])
def test_linear_in_every_layout(device, dtype, rows, columns, tokens):
    x = torch.randn(tokens, columns, device=device).to(dtype)
    weight = (torch.randn(rows, columns, device=device) / columns**0.5).to(dtype)
    core.create_handle()
    for inputs in (x, x.T.contiguous().T):
        for matrix in (weight, weight.T.contiguous().T):
            core.blas_linear(out := unwritten(tokens, rows, dtype=dtype, device=device), inputs, matrix)
            assert_product(out, x.double() @ weight.double().T, x, weight)


@pytest.mark.parametrize(("rows", "columns"), [(37, 45), (203, 320)])
@pytest.mark.parametrize("tokens", [1, 7, 131])
def test_fp6_pair(device, rows, columns, tokens):
    values = torch.tensor(E3M2)[torch.randint(32, (rows, columns))] * (2 * torch.randint(2, (rows, columns)) - 1)
    # No row needs to reach the largest value.
    values[0], values[1] = 0, 0.0625
    # These round no product of theirs with a code.
    scales = (2.0 ** torch.randint(-9, -6, (rows, 1)) * (1 + torch.randint(8, (rows, 1)) / 8)).half().to(device)
    parts = [part.to(device) for part in core.preprocess_weight(values.half())]
    assert sum(part.nbytes for part in parts) == rows * -(-columns * 6 // 8)
    x = torch.randn(tokens, columns, device=device).half()
    out = unwritten(tokens, rows, dtype=torch.float16, device=device)
    core.cuda_wf6af16_linear(out, x, *parts, scales, torch.empty(0), rows, tokens, columns, 3)
    weight = values.to(device).double() * scales.double()
    assert_product(out, x.double() @ weight.T, x, weight)


@pytest.mark.parametrize("dtype", HALVES)
def test_rounding_to_fp6_takes_the_nearest_value(dtype):
    weight = torch.randn(9, 45).to(dtype)
    values, scales = core.round_to_fp6(weight)
    assert_rounded(scales, weight.double().abs().amax(1, keepdim=True) / 28, 1e-7)
    grid = torch.tensor([*E3M2, *(-value for value in E3M2)], dtype=torch.float64)
    scaled = weight.double() / scales.double()
    assert values.dtype == torch.float16 and torch.isin(values.double(), grid).all()
    assert ((values - scaled).abs() <= (scaled[..., None] - grid).abs().amin(-1) + 1e-5).all()


def test_bad_arguments_are_named(device):
    x, half = torch.ones(2, 64, device=device).half(), torch.ones(64, device=device).half()
    theirs = [torch.zeros(64 * 64 // parts, dtype=torch.uint8, device=device) for parts in (4, 2)]
    for call, message in [
        (lambda: core.bias_activation(x, None, 3), "activation must be one of"),
        (lambda: core.gated_activation(x.clone(), x, None, 5), "x must have 2 rows of 128"),
        (lambda: core.rms_norm(x, x, half[:63], 1e-5), "gamma must have size 64"),
        (lambda: core.rms_norm(x, x.double(), half, 1e-5), "x must be float32, float16 or bfloat16"),
        (lambda: core.blas_linear(x, x, half.repeat(64, 1)), "out must not overlap x"),
        (lambda: core.preprocess_weight(torch.full((2, 4), 29.0).half()), "beyond 28"),
        (lambda: core.cuda_wf6af16_linear(x.clone(), x, *theirs, half, None, 64, 2, 64, 1), "DeepSpeed's own kernel"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    ("module", "name"), [(core, "blas_4d_matmul"), (cutlass, "mixed_gemm"), (cutlass, "mixed_moe_gemm")]
)
def test_what_nothing_calls_is_an_error_with_its_name(module, name):
    with pytest.raises(NotImplementedError, match=f"has no {name},"):
        getattr(module, name)(torch.ones(1))


def test_buffers_and_views(device):
    like = torch.arange(15, device=device).half().view(3, 5).T
    host = buffers.allocate_fast_host_buffer(like)
    assert (host.shape, host.dtype, host.is_cpu) == (like.shape, like.dtype, True)
    assert device == "cpu" or host.is_pinned()

    buffer = torch.zeros(286, dtype=torch.uint8, device=device)
    buffers.allocate_view_on(like, buffer, 256).copy_(like)
    assert buffer[256:].view(torch.float16).tolist() == list(range(15)) and not buffer[:256].any()
    with pytest.raises(ValueError, match="takes bytes 256 to 316, but the buffer has 286"):
        buffers.allocate_view_on(like.float(), buffer, 256)
    view = buffers.allocate_view_like((5, 3), (1, 5), torch.empty([], dtype=torch.float16), buffer, 256)
    del buffer
    torch.ones(286, dtype=torch.uint8, device=device)
    assert torch.equal(view, like)
