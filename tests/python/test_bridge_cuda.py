"""Streams, graphs and devices."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import exerciser
import pytest
import torch

import opsmith

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def op():
    return opsmith.load(exerciser.FOLDER)


@pytest.fixture
def x():
    return torch.arange(1000.0, device="cuda")


def test_one_function_serves_both_devices(op, x):
    for source in (x, x.cpu(), x.cpu().pin_memory(), torch.nn.Parameter(x)):
        out = torch.zeros_like(source)
        op.scale(source, out, 2)
        assert torch.equal(out, source * 2)


def test_an_empty_tensor_chooses_its_device(op):
    assert op.current_device_for(torch.empty(0, device="cuda:0")) == 0


def test_a_call_runs_on_the_current_stream(op, x):
    out, side = torch.zeros_like(x), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert op.stream_for(x) == side.cuda_stream
        # On any other stream the op would overtake the fill.
        torch.cuda._sleep(50_000_000)
        x.fill_(3)
        op.scale(x, out, 2)
    side.synchronize()
    assert out.tolist() == [6] * 1000
    assert op.stream_for(x) == torch.cuda.current_stream().cuda_stream


def test_a_captured_call_replays_after_its_op_is_gone(x):
    op, out, graph = opsmith.load(exerciser.FOLDER), torch.zeros_like(x), torch.cuda.CUDAGraph()
    op.scale(x, out, 0)
    with torch.cuda.graph(graph):
        op.scale(x, out, 2)
    del op
    assert not out.any()
    x.fill_(4)
    graph.replay()
    assert out.tolist() == [8] * 1000


def test_a_handle_chooses_its_device_and_the_stream(op, x):
    out, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
    scaler = op.make_scaler(x, out)
    op.run_scaler(scaler, 2)
    with torch.cuda.graph(graph):
        op.run_scaler(scaler, 3)
    assert torch.equal(out, x * 2)
    graph.replay()
    assert torch.equal(out, x * 3)


def test_a_thread_that_never_used_the_gpu_may_call(op, x):
    out = torch.zeros_like(x)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(op.scale, x, out, 2).result()
    assert torch.equal(out, x * 2)


def test_a_gpu_array_comes_through_dlpack(op, x):
    class Foreign:
        __dlpack__ = staticmethod(x.__dlpack__)
        __dlpack_device__ = staticmethod(x.__dlpack_device__)

    out = torch.zeros_like(x)
    op.scale(Foreign(), out, 2)
    assert torch.equal(out, x * 2)


def test_mixed_devices_are_refused(op, x):
    with pytest.raises(ValueError, match="argument 2 is on cpu, but argument 1 is on cuda:0"):
        op.scale(x, x.cpu(), 2)
    with pytest.raises(ValueError, match=r"argument 1\[1\] is on cuda:0, but argument 1\[0\] is on cpu"):
        op.read_all([op.make_reader([torch.ones(1)], torch.ones(1)), op.make_scaler(x, x)])


def test_a_call_runs_on_its_tensors_gpu(op):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert op.current_device_for(torch.ones(1, device="cuda:1")) == 1
    assert torch.cuda.current_device() == 0


def test_a_cpu_call_leaves_the_gpu_alone():
    not_initialized = "3"
    assert exerciser.run_script("""
        import ctypes, numpy
        op.scale(numpy.float32([1]), numpy.float32([1]), 2)
        print(ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())))
    """) == [not_initialized]


def test_another_librarys_array_is_written_when_the_call_returns(op, x):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    out = torch.zeros_like(x)
    op.scale(x, out, 1)
    torch.cuda._sleep(200_000_000)
    op.scale(x, Foreign(out), 2)
    assert torch.cuda.current_stream().query()
    assert torch.equal(out, x * 2)


def test_a_replaced_build_is_unloaded_once_its_kernels_have_run(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSMITH_CACHE", str(tmp_path / "cache"))
    folder = shutil.copytree(exerciser.FOLDER, tmp_path / "op")
    assert exerciser.run_script(f"""
        import torch
        x = torch.ones(4, device="cuda")
        for count in (1, 2, 3):
            with open({str(folder / "cuda" / "exerciser.cu")!r}, "a") as source:
                source.write(f"int edit{{count}};\\n")
            torch.cuda._sleep(50_000_000)
            opsmith.load({str(folder)!r}).scale(x, x, 2)
        print(x[0].item(), len({{line.split()[-1] for line in open("/proc/self/maps") if "exerciser_cuda" in line}}))
    """) == ["8.0", "1"]
