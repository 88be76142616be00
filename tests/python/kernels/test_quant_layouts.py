"""Any shape, group size, stride and address. A GPU has a path of its own for each list of shapes."""

import itertools

import instruction_sets
import numpy as np
import pytest
import torch
from quant_calls import (
    BACKENDS,
    TYPES,
    Buffers,
    Guarded,
    Placement,
    assert_decoded,
    assert_same_encoding,
    best,
    check_decode,
    check_encode,
    check_round_trip,
    each_of,
    encode,
    load,
    random_values,
)
from quant_reference import BY_NAME, DEEPSPEED, FORMATS

pytestmark = pytest.mark.usefixtures("one_thread")

# Rows, columns and group size.
POWERS_OF_TWO = [(7, 48, 16), (33, 160, 32), (3, 64, 64), (37, 384, 128), (5, 768, 256), (11, 1536, 512)]
MULTIPLES_OF_8 = [
    (5, 40, 8),
    (9, 72, 24),
    (3, 1040, 520),
    (3, 2048, 1024),
    (2, 8192, 4096),
    (3, 6144, 2048),
    (2, 40_008, 40_008),
]
ODD_GROUPS = [(3, 17, 1), (4, 24, 3), (5, 300, 100), (2, 2002, 1001), (1, 18_002, 9001)]
SHORT_LAST_GROUPS = [(3, 136, 128), (4, 200, 48), (3, 129, 128), (5, 7, 128), (2, 1027, 512), (3, 50, 2**40)]
SHAPES = [POWERS_OF_TWO, MULTIPLES_OF_8, ODD_GROUPS, SHORT_LAST_GROUPS]
# Every code width and every kind of scale.
SAMPLE = [BY_NAME[name] for name in ("fp8_e4m3", "fp12_e4m7", "mxfp6_e2m3", "nvfp4", "int8", "uint4")]
PLACEMENTS = [
    *(Placement(codes=shift) for shift in (1, 2, 4, 8)),
    *(Placement(gap=gap) for gap in (1, 4, 16)),
    Placement(scales=1, offsets=3),
    Placement(out=1),
    Placement(out=4),
    Placement(codes=3, scales=3, offsets=1, out=3, gap=5),
]


@each_of(FORMATS)
def test_shapes_and_group_sizes(device, fmt):
    for index, (rows, columns, group_size) in enumerate(itertools.chain(*SHAPES)):
        # A CPU converts every type before it looks at groups, so one type a shape is enough there.
        for dtype in TYPES if device == "cuda" else [TYPES[(index + FORMATS.index(fmt)) % 3]]:
            check_round_trip(device, fmt, random_values((rows, columns), dtype, index), group_size)


@each_of(DEEPSPEED)
def test_deepspeed_rows(device, fmt):
    for index, columns in enumerate([1, 3, 8, 16, 24, 100, 128, 512, 1536, 9000]):
        for at in (Placement(), Placement(gap=4), PLACEMENTS[-1]):
            check_round_trip(device, fmt, random_values((5, columns), TYPES[index % 3], index), columns, at)


@each_of(SAMPLE)
def test_every_row_length(device, fmt):
    for columns in range(1, 67):
        check_round_trip(device, fmt, random_values((3, columns), TYPES[columns % 3], columns), 32)


@each_of(SAMPLE)
def test_odd_addresses_and_row_pitches(device, fmt):
    for index, at in enumerate(PLACEMENTS):
        for columns, group_size in [(256, 128), (240, 24), (101, 10)]:
            check_round_trip(device, fmt, random_values((5, columns), TYPES[index % 3], index), group_size, at)


@each_of(SAMPLE)
def test_inputs_with_any_strides(device, fmt):
    for dtype in TYPES:
        x = random_values((4, 6, 256), dtype)
        shifted = [x.view(-1)[shift : shift + 1024].view(4, 256) for shift in (1, 2, 4)]
        sliced = [x[0], x[:, 1], x[:, :3], x[..., :128], x[..., 1:129], x[..., ::2], x.view(-1, 12)[:, :9]]
        turned = [x.view(64, 96).t(), x.transpose(0, 1), x.view(2, 2, 3, 2, 4, 64).permute(3, 0, 4, 2, 1, 5)]
        expanded = [x[0, 0].expand(3, 256), x[0, :, :1].expand(6, 64), x[:, :1].expand(4, 2, 256)]
        for view in [x, *shifted, *sliced, *turned, *expanded]:
            check_encode(device, fmt, view, 64)


@each_of(FORMATS)
def test_a_scalar_and_a_vector(device, fmt):
    check_round_trip(device, fmt, torch.tensor(-2.7))
    check_round_trip(device, fmt, random_values(300))


@each_of(SAMPLE)
def test_out_may_have_any_rank(device, fmt):
    for shape in [(), (40,), (2, 3, 40)]:
        encoded = encode(device, fmt, random_values(shape), 16)
        out = torch.full(shape, torch.nan, device=device)
        best(fmt, device).decode(rows=None, out=out, **Buffers.holding(encoded, device).arguments)
        assert_decoded(out.view(len(encoded.codes), -1), encoded.decode())


@each_of(SAMPLE)
def test_empty_tensors(device, fmt):
    for shape in [(0,), (0, 128), (3, 0), (2, 0, 5)]:
        assert check_round_trip(device, fmt, torch.empty(shape)).size == 0


@each_of([*SAMPLE, DEEPSPEED[2]])
def test_chosen_rows(device, fmt):
    for dtype, (columns, group_size) in zip(TYPES, [(256, 128), (240, 24), (101, 10)], strict=True):
        encoded = encode(device, fmt, random_values((9, columns)), columns if fmt in DEEPSPEED else group_size)
        for rows in ([8], [3, 3, 0, 8, 1], [*range(8, -1, -1)] * 5):
            check_decode(device, encoded, dtype, rows)
        check_decode(device, encoded, dtype, [7, 2], PLACEMENTS[-1])


@each_of(SAMPLE)
def test_an_empty_list_of_rows_decodes_nothing(device, fmt):
    for columns in (256, 101):
        assert check_decode(device, encode(device, fmt, random_values((9, columns))), rows=[]).size == 0


@each_of(SAMPLE)
@pytest.mark.parametrize("wrong", [9, -1, 2**32, 2**63 - 1, -(2**63)])
def test_a_row_out_of_range(device, fmt, wrong):
    for columns, group_size in [(256, 128), (240, 24), (101, 10)]:
        encoded = encode("cpu", fmt, random_values((9, columns)), group_size)
        out = Guarded(3, columns, torch.bfloat16, device)
        call = Buffers.holding(encoded, device).arguments | {"rows": torch.tensor([2, wrong, 8], device=device)}
        if device == "cpu":
            before = out.read()
            with pytest.raises(ValueError, match=str(wrong)):
                best(fmt, device).decode(out=out.tensor, **call)
            assert torch.equal(out.read(), before)
        else:
            best(fmt, device).decode(out=out.tensor, **call)
            expected = encoded.decode()[[2, 0, 8]]
            expected[1] = np.nan
            assert_decoded(out.read(), expected)


@each_of(SAMPLE)
@pytest.mark.parametrize("name", instruction_sets.COMPILED)
def test_each_instruction_set(fmt, name):
    """The other tests go through all the sets that the processor has. This one shows which they leave out."""
    op, x = load(fmt.op, name), random_values((5, 256))
    expected = check_encode("cpu", fmt, x)
    buffers = Buffers(fmt, *x.shape, expected.group_size, "cpu", expected.tensor_scale)
    op.encode(x=x, seed=-1, **buffers.arguments)
    assert_same_encoding(buffers.read(), expected)


@each_of(SAMPLE)
def test_any_thread_count(fmt, set_num_threads):
    """Threads that split a row within a byte would race for it."""
    for shape, group_size in [((1, 200_001), 3), ((401, 512), 128), ((2, 100_001), 70_001)]:
        x = random_values(shape, torch.bfloat16)
        set_num_threads(1)
        expected = {-1: check_encode("cpu", fmt, x, group_size), 5: encode("cpu", fmt, x, group_size, seed=5)}
        decoded = expected[5].decode()
        op = load(fmt.op, BACKENDS["cpu"][-1])
        for threads in (2, 7):
            for seed, encoded in expected.items():
                buffers = Buffers(fmt, *shape, encoded.group_size, "cpu", encoded.tensor_scale)
                out = torch.full(shape, torch.nan)
                set_num_threads(threads)
                op.encode(x=x, seed=seed, **buffers.arguments)
                op.decode(rows=None, out=out, **buffers.arguments)
                set_num_threads(1)
                assert_same_encoding(buffers.read(), encoded)
            assert_decoded(out, decoded)
