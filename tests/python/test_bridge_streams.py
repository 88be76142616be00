"""Which stream a call on CuPy's arrays gets, seen without a GPU: the driver and CuPy are stand-ins."""

import subprocess

import exerciser
from test_cli import DRIVER

CONTEXTS = """extern "C" {
int cuCtxGetDevice(int* device) { *device = 0; return 0; }
int cuDevicePrimaryCtxRetain(void**, int) { return 0; }
int cuDevicePrimaryCtxRelease_v2(int) { return 0; }
int cuCtxPushCurrent_v2(void*) { return 0; }
int cuCtxPopCurrent_v2(void**) { return 0; }
}"""

SCRIPT = """
import contextlib, ctypes, sys, types, numpy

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
print(op.stream_for(CupyArray()), op.stream_for(GpuArray()))
print(op.stream_of(op.make_scaler(CupyArray(), CupyArray())))
mixed = op.make_scaler(CupyArray(), GpuArray())
print(op.stream_of(mixed))
"""


def test_cupys_stream_is_used_or_waited_for(tmp_path, monkeypatch):
    compile_driver = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compile_driver, input=DRIVER + CONTEXTS, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    both_ways = ["record:700", "wait:0", "record:0", "wait:700"]
    assert exerciser.run_script(SCRIPT) == [
        *["export:-1", "export:1", "700", "0"],
        *["export:-1", "export:-1", "700"],
        *["export:-1", "export:1", *both_ways],
        *[*both_ways, "0"],
    ]
