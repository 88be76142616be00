"""The lifetime and ownership of handles."""

import copy
import gc
import shutil
import weakref

import exerciser
import numpy as np
import pytest
import torch

import opsmith


@pytest.fixture(scope="module")
def op():
    return opsmith.load(exerciser.FOLDER)


def test_handles_pass_alone_and_in_lists(op):
    readers = [op.make_reader([torch.tensor([value])], torch.zeros(1)) for value in (1.0, 2.0)]
    assert op.read_one(readers[1]) == 2
    assert op.read_all(readers) == 3


@pytest.mark.parametrize("make_array", [torch.tensor, np.float32], ids=["torch", "numpy"])
def test_a_handle_keeps_its_arguments_until_it_is_destroyed(op, make_array):
    sources, farewell = [make_array([7.0])], torch.zeros(1)
    source = weakref.ref(sources[0])
    reader = op.make_reader(sources, farewell)
    sources.clear()
    assert source() is not None
    assert farewell.item() == 0
    del reader
    assert source() is None
    assert farewell.item() == 7


def test_a_handle_keeps_memory_that_its_tensor_has_left(op):
    array = np.float32([7])
    memory, weight = weakref.ref(array), torch.nn.Parameter(torch.from_numpy(array))
    reader = op.make_reader([weight], torch.zeros(1))
    weight.data = torch.zeros(1)
    del array
    assert memory() is not None
    assert op.read_one(reader) == 7


def test_a_handle_in_a_cycle_is_collected(op):
    source, farewell = torch.tensor([7.0]), torch.zeros(1)
    source.reader = op.make_reader([source], farewell)
    del source
    gc.collect()
    assert farewell.item() == 7


def test_a_handle_raises_the_version_of_what_it_may_write(op):
    def fails_backward_after(action):
        loss = (torch.ones(1, requires_grad=True) * farewell).sum()
        action()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    source, farewell = torch.tensor([7.0]), torch.zeros(1)
    readers = [op.make_reader([source], farewell)]
    fails_backward_after(lambda: op.read_one(readers[0]))
    fails_backward_after(lambda: op.read_all(readers))
    fails_backward_after(readers.clear)
    assert (farewell.item(), source._version) == (7, 0)


def test_a_handle_in_a_cycle_with_what_it_writes_raises_its_version(op):
    farewell = torch.zeros(1)
    alias = farewell.detach()
    alias.reader = op.make_reader([torch.tensor([7.0])], alias)
    version = farewell._version
    del alias
    gc.collect()
    assert (farewell.item(), farewell._version) == (7, version + 1)


def test_a_handle_outlives_its_op():
    assert exerciser.run_script("""
        import gc, numpy
        farewell = numpy.float32([0])
        reader = op.make_reader([numpy.float32([7])], farewell)
        del op
        gc.collect()
        del reader
        print(farewell[0])
    """) == ["7.0"]


def test_a_handle_suits_only_the_library_that_made_it(op, tmp_path, monkeypatch):
    reader = op.make_reader([torch.ones(1)], torch.zeros(1))
    assert opsmith.load(exerciser.FOLDER).read_one(reader) == 1

    twin = shutil.copytree(exerciser.FOLDER, tmp_path / "twin")
    with (twin / "cpu" / "exerciser.cpp").open("a") as source:
        source.write("// Another build.\n")
    monkeypatch.setenv("OPSMITH_CACHE", str(tmp_path / "cache"))
    with pytest.raises(ValueError, match="a handle was made by another op"):
        opsmith.load(twin).read_one(reader)


def test_only_an_op_makes_handles(op):
    reader = op.make_reader([torch.ones(1)], torch.zeros(1))
    with pytest.raises(TypeError):
        type(reader)()
    with pytest.raises(TypeError):
        copy.copy(reader)
