"""A wrong argument is refused by name, before anything is written."""

import pytest
import torch
from quant_calls import Buffers, Guarded, assert_decoded, best, each_of, random_values
from quant_reference import BY_NAME, DEEPSPEED, F32, FORMATS, MX, NVFP4, UNSIGNED

pytestmark = pytest.mark.usefixtures("one_thread")

ROWS, COLUMNS = 4, 96
FAMILIES = [BY_NAME[name] for name in ("fp6_e3m2", "mxfp4_e2m1", "nvfp4", "int4", "uint8", "deepspeed_fp8_e4m3")]


class Refusals:
    """Sound calls of `encode` and `decode`, to spoil."""

    def __init__(self, fmt, device):
        self.op = best(fmt, device)
        group_size = COLUMNS if fmt in DEEPSPEED else fmt.group_size(32)
        self.buffers = Buffers(fmt, ROWS, COLUMNS, group_size, device, F32(0.01) if fmt is NVFP4 else None)
        self.shared = self.buffers.arguments
        self.x = random_values((ROWS, COLUMNS)).to(device)
        self.out = Guarded(ROWS, COLUMNS, torch.float32, device).tensor
        self.calls = {"encode": {"x": self.x, "seed": -1}, "decode": {"rows": None, "out": self.out}}
        self.op.encode(**self.shared, **self.calls["encode"])
        self.op.decode(**self.shared, **self.calls["decode"])
        assert_decoded(self.out, self.buffers.read().decode())
        # So that a call which went ahead would change something.
        self.x.neg_().mul_(2)
        self.out.fill_(7)

    def check(self, words, functions=("encode", "decode"), **changes):
        for function in functions:
            call = self.shared | self.calls[function] | changes
            tensors = [value for value in call.values() if isinstance(value, torch.Tensor)]
            before = [tensor.clone() for tensor in tensors]
            with pytest.raises(ValueError, match=words):
                getattr(self.op, function)(**call)
            assert all(map(torch.equal, tensors, before))


def misshapen(tensor):
    rows, columns = tensor.shape
    shapes = [(rows - 1, columns), (rows + 1, columns), (rows, columns - 1), (rows, columns + 1), (0,), ()]
    return [
        *(tensor.new_zeros(shape) for shape in shapes),
        tensor.new_zeros(rows, 2 * columns)[:, ::2],
        torch.zeros_like(tensor, dtype=torch.float16),
        torch.zeros_like(tensor, dtype=torch.uint8 if tensor.is_floating_point() else torch.float32),
    ]


@each_of(FAMILIES)
def test_wrong_codes_scales_and_offsets(device, fmt):
    refusals = Refusals(fmt, device)
    for name in refusals.buffers.parts:
        for wrong in misshapen(refusals.shared[name]):
            refusals.check(name, **{name: wrong})
        # Rows that share memory cannot all be written.
        sound = refusals.shared[name]
        refusals.check(name, ["encode"], **{name: sound[:1].expand_as(sound)})


@each_of(FAMILIES)
def test_wrong_x_and_out(device, fmt):
    refusals = Refusals(fmt, device)
    for dtype in (torch.float64, torch.int32, torch.uint8):
        refusals.check(r"\bx\b", ["encode"], x=refusals.x.to(dtype))
        refusals.check(r"\bout\b", ["decode"], out=refusals.out.to(dtype))
    for shape in [(ROWS + 1, COLUMNS), (ROWS - 1, COLUMNS), (ROWS, COLUMNS + 32), (ROWS * COLUMNS,)]:
        refusals.check("codes|scales|group_size", ["encode"], x=refusals.x.new_ones(shape))
        refusals.check("codes|scales|group_size|out", ["decode"], out=refusals.x.new_ones(shape))
    refusals.check(r"\bout\b", ["decode"], out=refusals.x.new_ones(COLUMNS, ROWS).t())


@each_of(FAMILIES)
def test_wrong_rows(device, fmt):
    refusals = Refusals(fmt, device)
    rows = torch.zeros(2 * ROWS, dtype=torch.int64, device=device)
    for wrong in (rows, rows[: ROWS - 1], rows[::2], rows[:ROWS].int(), rows[:ROWS].float()):
        refusals.check("rows", ["decode"], rows=wrong)


@each_of(FAMILIES)
def test_wrong_group_sizes(device, fmt):
    refusals = Refusals(fmt, device)
    for group_size in (0, -1, -(2**63)):
        refusals.check("group", group_size=group_size)
    refusals.check("group|scales", group_size=8)
    if fmt in (*MX, NVFP4):
        scales = torch.zeros(ROWS, 2, dtype=torch.uint8, device=device)
        refusals.check(str(fmt.group_size(0)), group_size=48, scales=scales)


@each_of([BY_NAME["fp8_e4m3"], BY_NAME["int8"]])
def test_an_unknown_format_lists_the_known_ones(device, fmt):
    refusals = Refusals(fmt, device)
    for wrong in ("", "fp7", fmt.name.upper(), fmt.name + "x", "int8" if fmt.op == "fp_quantizer" else "fp8_e4m3"):
        refusals.check("".join(rf"(?=[\s\S]*\b{each}\b)" for each in FORMATS if each.op == fmt.op), format=wrong)


@each_of(FAMILIES)
def test_tensor_scale_and_offsets_belong_to_their_formats(device, fmt):
    refusals = Refusals(fmt, device)
    one = torch.ones(1, device=device)
    if fmt is NVFP4:
        for wrong in (None, one[:0], one.repeat(2), one.half()):
            refusals.check("tensor_scale", tensor_scale=wrong)
    elif fmt.op == "fp_quantizer":
        refusals.check("tensor_scale", tensor_scale=one)
    else:
        refusals.check("offsets", offsets=None if fmt in UNSIGNED else refusals.shared["scales"].clone())


def test_wrong_arguments_of_find_tensor_scale(device):
    op, x = best(NVFP4, device), torch.ones(8, device=device)
    for wrong in (x.new_zeros(0), x.new_zeros(2), x.new_zeros(1).half()):
        with pytest.raises(ValueError, match="tensor_scale"):
            op.find_tensor_scale(x, wrong)
        assert not wrong.any()
    with pytest.raises(ValueError, match=r"\bx\b"):
        op.find_tensor_scale(x.double(), x.new_zeros(1))


@pytest.mark.gpu
@each_of(FAMILIES)
def test_tensors_on_two_devices(fmt):
    refusals = Refusals(fmt, "cuda")
    for name, value in refusals.shared.items():
        if isinstance(value, torch.Tensor):
            refusals.check("(?i)cpu", **{name: value.cpu()})
    refusals.check("(?i)cpu", ["decode"], rows=torch.arange(ROWS))
