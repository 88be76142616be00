"""Streams, graphs, and tensors too large for one wave of blocks or for 32-bit indices."""

import pytest
import quant_reference as reference
import torch
from quant_calls import (
    Buffers,
    as_matrix,
    assert_decoded,
    assert_same_encoding,
    best,
    each_of,
    encode,
    random_values,
)
from quant_reference import BY_NAME, F32, NVFP4

pytestmark = pytest.mark.usefixtures("one_thread")

PATHS = [(512, 128), (2064, 1032), (101, 10)]
SAMPLE = [BY_NAME["fp6_e3m2"], NVFP4, BY_NAME["uint8"]]


class Pipeline:
    """Every function of an op in turn, on tensors that stay where they are."""

    def __init__(self, fmt, columns, group_size):
        self.format, self.op = fmt, best(fmt, "cuda")
        self.x = torch.zeros(33, columns, dtype=torch.bfloat16, device="cuda")
        self.out, self.rows = torch.zeros_like(self.x), torch.arange(33, device="cuda").flip(0)
        self.buffers = Buffers(fmt, *self.x.shape, fmt.group_size(group_size), "cuda", F32(1) if fmt is NVFP4 else None)

    def run(self):
        if self.format is NVFP4:
            self.op.find_tensor_scale(self.x, self.buffers.arguments["tensor_scale"])
        self.op.encode(x=self.x, seed=-1, **self.buffers.arguments)
        self.op.decode(rows=self.rows, out=self.out, **self.buffers.arguments)

    def check(self, x):
        torch.cuda.synchronize()
        matrix = as_matrix(x.cpu())
        expected = reference.encode(self.format, matrix, self.buffers.group_size, reference.tensor_scale_of(matrix))
        assert_same_encoding(self.buffers.read(), expected)
        assert_decoded(self.out, expected.decode()[self.rows.tolist()])


@pytest.mark.gpu
@each_of(SAMPLE)
def test_a_side_stream(fmt):
    """The input arrives late on that stream, so a kernel on any other would find zeros."""
    for path in PATHS:
        pipeline = Pipeline(fmt, *path)
        # A kernel's first launch may wait for the whole device.
        pipeline.run()
        x = random_values(pipeline.x.shape, torch.bfloat16).cuda()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            pipeline.x.copy_(x)
            pipeline.run()
        pipeline.check(x)


@pytest.mark.gpu
@each_of(SAMPLE)
def test_a_graph_reads_its_inputs_at_each_replay(fmt):
    for path in PATHS:
        pipeline = Pipeline(fmt, *path)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            pipeline.run()
        for seed, size in enumerate([100, 1]):
            x = random_values(pipeline.x.shape, torch.bfloat16, seed) * size
            pipeline.x.copy_(x)
            pipeline.rows.copy_(pipeline.rows.roll(5))
            graph.replay()
            pipeline.check(x)


@pytest.mark.gpu
@each_of([*SAMPLE, BY_NAME["fp12_e4m7"]])
@pytest.mark.parametrize("seed", [-1, 3])
def test_millions_of_values_give_the_bytes_of_the_cpu(fmt, seed):
    for rows, columns, group_size in [(70_001, 32, 16), (70_001, 24, 24), (70_001, 7, 3), (1, 2**21 + 8, 2**20)]:
        assert encode("cuda", fmt, random_values((rows, columns), torch.bfloat16), group_size, seed).codes.any()


def assert_rows_repeat(tensor, pattern, block=64):
    """Compares in pieces, to need little memory."""
    for piece in tensor.view(-1, *pattern.shape).split(block):
        assert torch.equal(piece, pattern.expand_as(piece))


def encode_repeats(device, fmt, period, x, group_size):
    """Encodes `x`, whose values repeat those of `period`, and checks that its bytes repeat too."""
    expected = reference.encode(fmt, as_matrix(period), group_size)
    rows, columns = x.numel() // x.shape[-1], x.shape[-1]
    buffers = Buffers(fmt, rows, columns, group_size, device)
    best(fmt, device).encode(x=x, seed=-1, **buffers.arguments)
    for name in buffers.parts:
        assert_rows_repeat(buffers.arguments[name], torch.from_numpy(getattr(expected, name)).to(device))
    return buffers.arguments, torch.from_numpy(expected.decode()).to(device, period.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "columns", "group_size", "one_row"),
    [
        ("fp8_e4m3", 4096, 128, False),
        ("fp6_e3m2", 4096, 512, True),
        ("uint4", 4128, 1032, False),
        ("int8", 4100, 100, True),
        ("fp12_e4m7", 4099, 100, False),
    ],
)
def test_more_than_2_to_the_31_elements_on_a_gpu(name, columns, group_size, one_row):
    fmt, period = BY_NAME[name], random_values((251, columns), torch.bfloat16)
    x = period.cuda().repeat(2**31 // period.numel() + 2, 1)
    x = x.view(1, -1) if one_row else x
    arguments, decoded = encode_repeats("cuda", fmt, period, x, group_size)
    best(fmt, "cuda").decode(rows=None, out=x.zero_(), **arguments)
    assert_rows_repeat(x, decoded)
    if not one_row:
        best(fmt, "cuda").decode(rows=torch.tensor([len(x) - 1], device="cuda"), out=x[:1], **arguments)
        assert torch.equal(x[0], decoded[-1])

    x.view(-1)[-1] = -2688 * 2.0**20
    tensor_scale = torch.zeros(1, device="cuda")
    best(NVFP4, "cuda").find_tensor_scale(x, tensor_scale)
    assert tensor_scale.item() == 2**20
    del x, arguments
    torch.cuda.empty_cache()


def test_more_than_2_to_the_31_elements_on_a_cpu():
    fmt, period = BY_NAME["int4"], random_values((3, 4096))
    x = period.expand(2**31 // period.numel() + 2, -1, -1)
    arguments, decoded = encode_repeats("cpu", fmt, period, x, 512)
    out = torch.zeros(1, 4096)
    best(fmt, "cpu").decode(rows=torch.tensor([3 * len(x) - 1]), out=out, **arguments)
    assert torch.equal(out[0], decoded[-1])
