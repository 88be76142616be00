"""Calls the exerciser op in the folder given, and prints what came of it."""

import ctypes
import json
import struct
import subprocess
import sys

import opsmith


class Floats:
    """The least array that speaks DLPack."""

    def __init__(self, values):
        self.values = (ctypes.c_float * len(values))(*values)
        self.shape = ctypes.c_int64(len(values))
        cpu, float32 = (1, 0), (2, 32, 1)
        fields = (ctypes.addressof(self.values), *cpu, 1, *float32, ctypes.addressof(self.shape), 0, 0, 0, 0)
        self.tensor = ctypes.create_string_buffer(struct.pack("PiiiBBHPPQPP", *fields))

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, stream=None):
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        return signature(("PyCapsule_New", ctypes.pythonapi))(self.tensor, b"dltensor", None)


op = opsmith.load(sys.argv[1])
x, out = Floats([1, -2, 3]), Floats([0, 0, 0])
op.scale(x, out, 2.5)
seen = {"scaled": list(out.values), "total": op.total([2**40, -1]), "byte_count": op.byte_count("é日本")}
try:
    op.scale(x, out, "2")
except (TypeError, ValueError) as error:
    seen["refusal"] = str(error)
seen["cleaning"] = subprocess.check_output([sys.executable, "-B", "-m", "opsmith", "cache", "clean"], encoding="utf-8")
print(json.dumps(seen))
