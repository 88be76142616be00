"""Arrays that come through __dlpack__."""

import exerciser
import numpy as np
import pytest
from old_array import OldArray

import opsmith

CUDA, METAL = 2, 8


@pytest.fixture(scope="module")
def op():
    return opsmith.load(exerciser.FOLDER)


@pytest.mark.parametrize("wrap", [np.asarray, OldArray])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-1, 1::2]], ids=["whole", "strided"])
def test_an_array_arrives_without_a_copy(op, wrap, view):
    array, facts = np.zeros((3, 4), np.float16)[view], np.zeros(7, np.int64)
    op.describe(wrap(array), facts)
    assert facts.tolist() == [2, 16, array.ctypes.data, *array.shape, *(step // 2 for step in array.strides)]


def test_a_read_only_array_is_not_written(op):
    frozen = np.ones(2, np.float32)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match=r"read-?only"):
        op.scale(np.zeros(2, np.float32), frozen, 2)
    assert frozen.tolist() == [1, 1]


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="older NumPy exports no read-only array")
def test_a_read_only_array_can_be_read(op):
    out = np.zeros(2, np.float32)
    op.scale(np.broadcast_to(np.float32(2), 2), out, 2)
    assert out.tolist() == [4, 4]


def test_an_array_that_cannot_be_exported_is_refused(op):
    with pytest.raises(ValueError, match="argument 1 cannot be shared through DLPack"):
        op.is_given(np.array(["text"]))


def test_an_unknown_device_is_refused(op):
    with pytest.raises(ValueError, match="argument 1 is on a device of DLPack type 8"):
        op.is_given(OldArray(np.ones(1), (METAL, 0)))


def test_mixed_devices_are_refused_and_a_gpu_array_is_told_the_stream():
    output = exerciser.run_script(f"""
        import sys, numpy
        sys.path.append({str(exerciser.FOLDER.parents[1] / "python")!r})
        from old_array import OldArray
        remote = OldArray(numpy.ones(1), ({CUDA}, 1))
        try:
            op.scale(numpy.ones(1), out=remote, factor=1)
        except ValueError as error:
            print(error, remote.streams)
    """)
    assert " ".join(output) == "scale: out is on cuda:1, but argument 1 is on cpu; move them to one device [1]"
