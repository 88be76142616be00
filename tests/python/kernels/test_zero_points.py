"""The quantizer's formats with zero points: their search for a range, and GPTQ, beside float64 formulas."""

import pytest
import torch
from quant_calls import BACKENDS, Guarded, device_of, load

OP = "quantizer"


def encode(op, x, bits=4, group=64, hessian=None, scales=None):
    """The codes and the scales, on the CPU."""
    rows, columns = x.shape
    codes = Guarded(rows, (columns * bits + 7) // 8, torch.uint8, x.device, gap=3)
    words = Guarded(rows, -(-columns // group), torch.float32, x.device)
    arguments = (f"int{bits}_zero_point", x, group, codes.tensor, words.tensor)
    if hessian is not None:
        op.encode_calibrated(*arguments, hessian)
    elif scales is not None:
        words.tensor.copy_(scales)
        op.encode_again(*arguments)
    else:
        op.encode(*arguments, None, -1)
    return codes.read(), words.read()


def unpack(codes, words, columns, bits=4, group=64):
    """Each value's code, zero point and scale, in float64."""

    def signed(fields):
        return ((fields & (1 << bits) - 1 ^ 1 << bits - 1) - (1 << bits - 1)).double()

    fields = torch.stack([codes, codes >> 4], dim=2).flatten(1) if bits == 4 else codes
    words = words.view(torch.int32).repeat_interleave(group, dim=1)[:, :columns]
    return signed(fields[:, :columns].int()), signed(words), (words >> bits << bits).view(torch.float32).double()


def values_of(codes, words, columns, bits=4, group=64):
    code, zero, scale = unpack(codes, words, columns, bits, group)
    return (code - zero) * scale


def hessian_of(op, *batches):
    hessian = op.hessian(torch.full((op.hessian_size(batches[0]),), torch.nan).to(batches[0]), batches[0].shape[1])
    for batch in batches:
        op.accumulate(hessian, batch)
    return hessian


def correlated(tokens, columns):
    """A few shared directions, an outlier column and a dead one."""
    x = torch.randn(tokens, 12) @ torch.randn(12, columns) + torch.randn(tokens, columns)
    x[:, 3] *= 30
    x[:, 5] = 0
    return x


@pytest.mark.parametrize(("bits", "group", "columns"), [(4, 64, 192), (4, 32, 77), (8, 128, 200), (4, 128, 5)])
def test_values_get_the_nearest_code_of_a_range_that_beats_their_extremes(backend, bits, group, columns):
    x = (torch.randn(columns, 37) + 0.5).bfloat16().t()
    codes, words = encode(backend.op, x.to(backend.device), bits, group)
    code, zero, scale = unpack(codes, words, columns, bits, group)
    half = 1 << bits - 1
    nearest = (x.double() / scale + zero).clamp(-half, half - 1)
    assert (code - nearest).abs().max() <= 0.5001
    assert torch.equal(scale.bfloat16().double(), scale)

    def spanned(values):
        low, high = values.amin(1, keepdim=True).clamp(max=0), values.amax(1, keepdim=True).clamp(min=0)
        step = (high - low) / (2 * half - 1)
        first = (low / step).round()
        return (values / step).round().clamp(first, first + 2 * half - 1) * step

    plain = torch.cat(list(map(spanned, x.double().split(group, dim=1))), dim=1)
    assert ((code - zero) * scale - x).norm() < (0.97 if bits == 4 else 1.02) * (plain - x).norm()

    out = torch.empty(x.shape, device=backend.device)
    backend.op.decode(f"int{bits}_zero_point", codes.to(out.device), words.to(out.device), None, group, None, out)
    assert torch.equal(out.cpu().double(), (code - zero) * scale)


def test_every_back_end_writes_the_same_bytes(device):
    x = torch.randn(21, 150, generator=torch.Generator().manual_seed(0)) * torch.logspace(-40, 37, 21)[:, None]
    x[4, :64], x[5, 70], x[6, 0], x[7, 130:], x[8] = 0, torch.nan, -torch.inf, 3e38, x[8].abs()
    first, *others = (encode(load(OP, each), x.to(device_of(each))) for each in BACKENDS[device])
    for codes, words in others:
        assert torch.equal(codes, first[0])
        assert torch.equal(words.view(torch.int32), first[1].view(torch.int32))
    decoded = values_of(*first, 150).float()
    spoilt = torch.zeros(x.shape, dtype=torch.bool)
    spoilt[5, 64:128] = spoilt[6, :64] = True
    assert torch.equal(decoded.isnan(), spoilt)
    assert not decoded[4, :64].any()
    assert ((decoded - x).abs() <= 0.15 * x.abs().amax(1, keepdim=True))[7:].all()


def test_encoding_again_keeps_the_ranges_that_still_fit(backend):
    x = torch.randn(20, 128).to(backend.device)
    codes, words = encode(backend.op, x, hessian=hessian_of(backend.op, correlated(300, 128).to(x)))
    edited = values_of(codes, words, 128).float()
    edited[:, 64:] *= 3
    new_codes, new_words = encode(backend.op, edited.to(x), scales=words)
    assert torch.equal(new_codes[:, :32], codes[:, :32])
    assert torch.equal(new_words[:, 0], words[:, 0])
    assert (values_of(new_codes, new_words, 128) - edited).norm() < 0.05 * edited.norm()


def gptq(weights, x, zero, scale):
    """As its paper has it, by the inverse Hessian, with the op's order and damping."""
    hessian = x.double().t() @ x.double()
    diagonal, order = hessian.diag().sort(descending=True, stable=True)
    share = 0.08 + 0.4 * x.shape[1] / len(x)
    damping = share * diagonal + max(0.01, 8 * (1 + share) / len(x)) * diagonal[len(order) // 2]
    factor = torch.linalg.cholesky((hessian[order][:, order] + damping.diag()).inverse(), upper=True)
    rest, codes = weights.double()[:, order], torch.empty_like(scale)
    for place, column in enumerate(order.tolist()):
        codes[:, column] = (rest[:, place] / scale[:, column] + zero[:, column]).round().clamp(-8, 7)
        error = rest[:, place] - (codes[:, column] - zero[:, column]) * scale[:, column]
        rest -= error[:, None] / factor[place, place] * factor[place]
    return codes


@pytest.mark.parametrize(("rows", "columns"), [(70, 203), (100, 40)])
def test_calibrated_codes_are_those_of_gptq(backend, one_thread, rows, columns):
    x, unseen = correlated(700, columns).split(450)
    weights = torch.randn(columns, rows).half().t()
    hessian = hessian_of(backend.op, *x.to(backend.device).split([0, 1, 149, 300]))
    for _ in range(2):
        found = encode(backend.op, weights.to(backend.device), hessian=hessian)
        code, zero, scale = unpack(*found, columns)
        # One value that rounds the other way changes the rest of its row.
        assert (code == gptq(weights, x, zero, scale)).all(dim=1).float().mean() > 0.9
    nearest = encode(backend.op, weights.to(backend.device))
    ours, theirs = ((unseen.double() @ (values_of(*each, columns) - weights).t()).norm() for each in (found, nearest))
    assert ours < 0.5 * theirs


def test_a_wide_matrix_is_calibrated_in_blocks(device):
    torch.manual_seed(0)
    op, x, weights = load(OP, BACKENDS[device][-1]), correlated(128, 4099), torch.randn(4, 4099)
    found = (encode(op, weights.to(device), hessian=each) for each in (hessian_of(op, x.to(device)), None))
    errors = [values_of(*each, 4099) - weights for each in found]
    for block in (slice(64, 2050), slice(2050, None)):
        ours, theirs = ((x[:, block].double() @ each[:, block].t()).norm() for each in errors)
        assert ours < 0.6 * theirs


def test_one_input_does_next_to_no_harm(backend):
    weights, x = torch.randn(64, 256), torch.randn(1, 256).to(backend.device)
    found = (encode(backend.op, weights.to(x), hessian=each) for each in (hessian_of(backend.op, x), None))
    ours, nearest = ((values_of(*each, 256) - weights).norm() for each in found)
    assert ours < 1.01 * nearest


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf, 1e30])
def test_inputs_that_say_nothing_give_the_nearest_codes(backend, value):
    weights = torch.randn(9, 100).to(backend.device)
    found = encode(backend.op, weights, hessian=hessian_of(backend.op, torch.full((7, 100), value).to(weights)))
    torch.testing.assert_close(*(values_of(*each, 100) for each in (found, encode(backend.op, weights))))


def test_mistakes_are_named():
    op, x = load(OP, "baseline"), torch.ones(2, 64)
    used = hessian_of(op, x)
    encode(op, x, hessian=used)
    for call, message in [
        (lambda: encode(op, x, group=16), "groups of 32, 64 or 128"),
        (lambda: encode(op, x, hessian=hessian_of(op, x[:0])), "no inputs"),
        (lambda: encode(op, x[:, :32], hessian=used), "axis 1 of x must have size 64"),
        (lambda: op.accumulate(used, x), "no more inputs"),
        (lambda: op.hessian(torch.empty(100), 64), "memory must hold"),
        (lambda: op.encode("int4_zero_point", x, 64, x.byte()[:, :32], x[:, :1].clone(), None, 1), "no stochastic"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
