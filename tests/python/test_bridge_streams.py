"""A call's stream and its library's lifetime, seen without a GPU: the driver and CuPy are stand-ins."""

import subprocess
import textwrap

import exerciser
import pytest
from test_cli import DRIVER

CONTEXTS = """
#include <unistd.h>
extern "C" {
int capturing = 0;
int cuStreamIsCapturing(void*, int* status) { *status = capturing; return 0; }
int cuStreamSynchronize(void*) { return write(1, "stream-done ", 12) < 0; }
int cuCtxSynchronize() { return write(1, "gpu-done ", 9) < 0; }
int cuCtxGetDevice(int* device) { *device = 0; return 0; }
int cuDevicePrimaryCtxRetain(void**, int) { return 0; }
int cuDevicePrimaryCtxRelease_v2(int) { return 0; }
int cuCtxPushCurrent_v2(void*) { return 0; }
int cuCtxPopCurrent_v2(void**) { return 0; }
}"""

STAND_INS = """
import contextlib, ctypes, sys, types, numpy

sys.stdout.reconfigure(line_buffering=True)
capturing = ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "capturing")

class GpuArray:
    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        print(f"export:{stream}")
        capsule = numpy.zeros(1, "float32").__dlpack__()
        get_pointer = ctypes.pythonapi.PyCapsule_GetPointer
        get_pointer.restype, get_pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        ctypes.c_int32.from_address(get_pointer(capsule, b"dltensor") + 8).value = 2  # the type of device
        return capsule

class CupyArray(GpuArray):
    pass

Fake = types.SimpleNamespace
sys.modules["cupy"] = Fake(ndarray=CupyArray)
sys.modules["cupy.cuda"] = Fake(
    get_current_stream=lambda device: Fake(ptr=700 + device),
    Device=contextlib.nullcontext,
    Event=lambda disable_timing: Fake(ptr=9),
    runtime=Fake(
        eventRecord=lambda event, stream: print(f"record:{stream}"),
        streamWaitEvent=lambda stream, event: print(f"wait:{stream}"),
    ),
)
"""


@pytest.fixture(autouse=True)
def driver(tmp_path, monkeypatch):
    compile_driver = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compile_driver, input=DRIVER + CONTEXTS, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")


def run(script):
    return exerciser.run_script(STAND_INS + textwrap.dedent(script))


def test_cupys_stream_is_used_or_waited_for_and_other_libraries_get_finished_work():
    both_ways = ["record:700", "wait:0", "stream-done", "record:0", "wait:700"]
    assert run("""
        print(op.stream_for(CupyArray()), op.stream_for(GpuArray()))
        print(op.stream_of(op.make_scaler(CupyArray(), CupyArray())))
        mixed = op.make_scaler(CupyArray(), GpuArray())
        print(op.stream_of(mixed))
        capturing.value = 1
        print(op.stream_for(GpuArray()))
    """) == [
        *["export:-1", "export:1", "stream-done", "700", "0"],
        *["export:-1", "export:-1", "700"],
        *["export:-1", "export:1", *both_ways],
        *[*both_ways, "0"],
        *["export:1", "0"],
    ]


def test_an_edited_op_unloads_its_old_builds_unless_they_are_held_or_captured(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "op.json").write_text('{"format": 1, "name": "edited", "cuda": {"sources": ["op.cpp"]}}')
    output = run("""
        import pathlib
        def load(value):
            pathlib.Path("op.cpp").write_text(f'''#include "opsmith/op.hpp"
                static int64_t get(const opsmith::Context&, const opsmith::Tensor&) {{ return {value}; }}
                OPSMITH_OP(opsmith::function<get>("get", "(Tensor x) -> int"))''')
            op = opsmith.load(".")
            assert op.get(CupyArray()) == value
            print(len({line.split()[-1] for line in open("/proc/self/maps") if "edited_cuda" in line}))
            return op
        load(1)
        held = load(2)
        capturing.value = 1
        load(1)
        capturing.value = 0
        del held
        load(2)
    """)
    assert [word for word in output if word != "export:-1"] == ["1", "gpu-done", "1", "2", "2"]
