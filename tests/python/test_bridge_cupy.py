"""CuPy's arrays, and the order of a call among the work on CuPy's and torch's streams."""

import subprocess
import sys

import exerciser
import pytest
import torch

import opsmith

pytestmark = pytest.mark.gpu

SLOW_FILL = """
extern "C" __global__ void slow_fill(float* x, float value) {
  for (const long long start = clock64(); clock64() - start < 100000000;) {}
  x[threadIdx.x] = value;
}
"""


@pytest.fixture(scope="module")
def cupy():
    import cupy

    return cupy


@pytest.fixture(scope="module")
def op(tmp_path_factory, cupy):
    """Warm, since building or loading a kernel takes long enough to hide a race."""
    folder = tmp_path_factory.mktemp("scale")
    subprocess.run([sys.executable, "-m", "opsmith", "new", folder], check=True)
    op, x = opsmith.load(folder), cupy.ones(256, "float32")
    op.scale(x, x, 1)
    x.copy()
    return op


@pytest.fixture(scope="module")
def slow_fill(cupy):
    kernel = cupy.RawKernel(SLOW_FILL, "slow_fill")
    kernel.compile()
    return lambda x, value: kernel((1,), (len(x),), (x, cupy.float32(value)))


@pytest.fixture
def arrays(cupy):
    pair = cupy.zeros(256, "float32"), cupy.zeros(256, "float32")
    cupy.cuda.Device().synchronize()
    return pair


@pytest.fixture
def side(cupy):
    return cupy.cuda.Stream(non_blocking=True)


def test_the_new_op_scales_cupy_arrays(cupy, op):
    x = cupy.arange(2000, dtype="float32")
    op.scale(x[:1000], x[1000:], 2)
    op.scale(x[:0], cupy.empty(0, "float32"), 2)
    assert x[1000:].tolist() == list(range(0, 2000, 2))
    with pytest.raises(ValueError, match="out must be contiguous"):
        op.scale(x[:1000], x[::2], 2)


def test_a_call_takes_cupys_stream_whatever_torchs_is(arrays, side):
    op = opsmith.load(exerciser.FOLDER)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert op.stream_for(arrays[0]) == 0
        with side:
            assert op.stream_for(arrays[0]) == side.ptr


def test_a_call_lies_between_the_work_on_a_side_stream(op, arrays, side, slow_fill):
    x, out = arrays
    with side:
        slow_fill(x, 3)
        op.scale(x, out, 2)
        assert out.copy().tolist() == [6] * 256


def test_a_handle_made_from_cupy_arrays_follows_cupys_stream(arrays, side, slow_fill):
    op, (x, out) = opsmith.load(exerciser.FOLDER), arrays
    scaler = op.make_scaler(x, out)
    op.run_scaler(scaler, 1)
    torch.cuda.synchronize()
    with side:
        slow_fill(x, 3)
        op.run_scaler(scaler, 2)
        assert out.tolist() == [6] * 256


def test_a_mixed_call_waits_for_cupy(op, arrays, side, slow_fill):
    with torch.cuda.stream(torch.cuda.Stream()), side:
        out = torch.zeros(256, device="cuda")
        slow_fill(arrays[0], 3)
        op.scale(arrays[0], out, 2)
        assert out.tolist() == [6] * 256


def test_cupy_waits_for_a_mixed_call(op, arrays, side):
    with torch.cuda.stream(torch.cuda.Stream()), side:
        x = torch.full((256,), 3.0, device="cuda")
        torch.cuda._sleep(100_000_000)
        op.scale(x, arrays[1], 2)
        assert arrays[1].tolist() == [6] * 256


def test_cupy_can_capture_a_call(op, arrays, side):
    x, out = arrays
    with side:
        side.begin_capture()
        op.scale(x, out, 2)
        graph = side.end_capture()
        x.fill(4)
        assert out.tolist() == [0] * 256
        graph.launch()
        assert out.tolist() == [8] * 256
