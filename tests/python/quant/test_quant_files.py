"""Saving and loading."""

import json
import os
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
from quant_support import FORMATS, assert_same, every_format, noise

from opsmith import drafts
from opsmith.quant import QuantizedTensor, load, quantize, save

# Written by the first release. Users have such files, so never make them anew. NAME/expected holds NAME's values.
STORED = Path(__file__).parents[2] / "data" / "version1" / "quant" / "tensors.safetensors"
PICKLED = STORED.with_name("tensors.pt")
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs file modes and size limits")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "größe 1.safetensors"


@every_format
@pytest.mark.parametrize("pickled", [False, True], ids=["safetensors", "pickle"])
def test_stored_data_keeps_its_values(format, symmetric, device, pickled):
    safe = hasattr(torch.serialization, "add_safe_globals")
    stored = torch.load(PICKLED, device, weights_only=safe) if pickled else load(STORED, device)
    name = format + ("" if symmetric else "_asymmetric")
    q = stored[name]
    assert (q.format, q.symmetric, q.shape, q.dtype) == (format, symmetric, (2, 37), torch.bfloat16)
    assert torch.equal(q.dequantize(torch.float32), stored[f"{name}/expected"])


def test_a_pickle_of_a_later_version_is_refused():
    state = quantize(noise(8), "int8").__getstate__()
    assert state["version"] == 1
    with pytest.raises(ValueError, match=r"(?s)format version 2.*upgrade opsmith"):
        QuantizedTensor.__new__(QuantizedTensor).__setstate__(state | {"version": 2, "zero_points": None})


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0), (2, 3, 37)])
def test_several_come_back_in_order(shape, path, device):
    x = noise(*shape, dtype=torch.float16, device=device)
    saved = {f"{name}.{symmetric}": quantize(x, name, symmetric=symmetric) for name, symmetric, *_ in FORMATS}
    save(saved, path)
    loaded = load(path, device)
    assert list(loaded) == list(saved)
    for name, q in saved.items():
        assert_same(loaded[name], q)
        assert loaded[name].device == q.device


def test_plain_tied_and_strided_tensors_are_kept(path):
    x = noise(4, 6)
    q = quantize(x, "int8")
    plain = {"x": x, "view": x[1:], "turned": x.T, "parameter": torch.nn.Parameter(x), "a.offsets": torch.arange(3)}
    save({"a": q, "tied": q, **plain}, path)
    loaded = load(path)
    assert_same(loaded.pop("a"), q)
    assert_same(loaded.pop("tied"), q)
    torch.testing.assert_close(loaded, plain, rtol=0, atol=0)


def test_one_comes_back_and_outlives_its_file(path):
    q = quantize(noise(3, 37), "fp6_e2m3", 5)
    q.save(str(path))
    loaded = QuantizedTensor.load(path, device="cpu")
    path.write_bytes(bytes(path.stat().st_size))
    assert_same(loaded, q)
    with pytest.raises(ValueError, match="holds 16 quantized and 16 plain tensors"):
        QuantizedTensor.load(STORED)


@needs_posix
def test_saving_follows_links_and_keeps_permissions(path):
    usual, link = path.with_name("usual"), path.with_name("link")
    usual.touch()
    link.symlink_to(path)
    save({}, link)
    assert path.stat().st_mode == usual.stat().st_mode
    path.chmod(0o640)
    save({"x": torch.ones(1)}, link)
    assert link.is_symlink() and list(load(path)) == ["x"] and stat.S_IMODE(path.stat().st_mode) == 0o640


@needs_posix
def test_a_write_that_fails_midway_leaves_the_old_file(path):
    import resource

    path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot write"):
            save({"x": torch.ones(10_000)}, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


STALLED_SAVE = """
import runpy, sys
with runpy.run_path(sys.argv[1])["replacing"](sys.argv[2]) as draft:
    draft.write_text("half")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def stalled_save(path):
    """A process that is in the middle of replacing `path`, and goes on once its input is closed."""
    path.write_text("old")
    command = [sys.executable, "-c", STALLED_SAVE, drafts.__file__, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


def test_the_next_save_in_the_folder_removes_a_killed_saves_draft(path, stalled_save):
    stalled_save.kill()
    stalled_save.wait()
    assert list(path.parent.glob("*/draft"))
    save({}, other := path.with_name("other"))
    assert path.read_text() == "old" and set(path.parent.iterdir()) == {path, other}


def test_a_save_under_way_keeps_its_draft(path, stalled_save):
    save({}, path)
    stalled_save.stdin.close()
    assert stalled_save.wait() == 0
    assert path.read_text() == "half" and list(path.parent.iterdir()) == [path]


def test_another_hosts_draft_is_removed_after_a_day(path, stalled_save, monkeypatch):
    stalled_save.kill()
    stalled_save.wait()
    monkeypatch.setattr("platform.node", lambda: "another host")
    save({}, path)
    assert list(path.parent.glob("*/draft"))
    for entry in path.parent.iterdir():
        os.utime(entry, (time.time() - 25 * 3600,) * 2)
    save({}, path)
    assert list(path.parent.iterdir()) == [path]


def test_a_tilde_is_the_home_folder(path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(path.parent))
    q = quantize(noise(8), "int8")
    q.save(f"~/{path.name}")
    assert_same(load(path)["tensor"], q)
    assert_same(QuantizedTensor.load(Path("~", path.name)), q)


def test_a_relative_path_survives_a_change_of_folder_during_the_save(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    with drafts.replacing(path.name) as draft:
        os.chdir(path.parents[1])
        draft.write_text("new")
    assert path.read_text() == "new" and list(path.parent.iterdir()) == [path]


def test_what_cannot_be_saved_leaves_the_old_file(path):
    q = quantize(noise(8), "int8")
    path.write_text("old")
    for tensors, error, words in [
        (q, TypeError, "must map names to tensors"),
        ({1: q}, TypeError, "must be a string"),
        ({"a": [1.0]}, TypeError, "'a' is a list"),
        ({"a": q, "a.codes": noise(1)}, ValueError, "both named 'a.codes'"),
        ({"__metadata__": noise(1)}, ValueError, "for itself"),
    ]:
        with pytest.raises(error, match=words):
            save(tensors, path)
    assert path.read_text() == "old"


def test_wrong_paths(path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        save({}, path / "inner")
    with pytest.raises(OSError, match="not a regular file"):
        save({}, path.parent)
    with pytest.raises(FileNotFoundError):
        load(path)
    with pytest.raises(IsADirectoryError):
        load(path.parent)


def test_a_file_cut_anywhere_is_refused(path):
    quantize(noise(2, 9), "nvfp4").save(path)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"cannot load .*größe 1.* truncated"):
            load(path)


def test_foreign_files_are_refused(path):
    torch.save({"x": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="not a safetensors file"):
        load(path)
    safetensors.torch.save_file({"x": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="did not write it"):
        load(path)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"version": "2"}, "(?s)version is '2'.*upgrade opsmith"),
        ({"contents": "{"}, "not JSON"),
        ({"contents": "[]"}, "lists no tensors"),
        ({"contents": '{"w": 1}'}, "'w' is described by 1"),
        ({"contents": '{"w": null}'}, "'w' is missing"),
        ({"contents": "{}"}, "'w.codes' is not in its list"),
        ({"format": "int3"}, "no format 'int3'"),
        ({"format": "int8"}, "in 'w', codes is"),
        ({"shape": [2**40, 4]}, "in 'w', codes is"),
        ({"shape": [1, "4"]}, "must be an integer"),
        ({"group_size": None}, r"needs .*group_size \(int\)"),
        ({"group_size": 2}, "in 'w', scales is"),
        ({"dtype": "int64"}, "dtype is 'int64'"),
        ({"symmetric": True}, "offsets is given"),
        ({"w.offsets": None}, "offsets is missing"),
        ({"w.codes": None}, "codes is missing"),
    ],
)
def test_a_file_as_the_docs_describe_it_loads_unless_inconsistent(changes, words, path):
    def write(changes):
        def changed(values):
            return {key: changes.get(key, value) for key, value in values.items()}

        fields = changed({"format": "int4", "symmetric": False, "group_size": 4, "shape": [1, 4], "dtype": "float16"})
        metadata = changed({"version": "1", "contents": json.dumps({"w": fields})})
        codes = torch.tensor([[0x10, 0xF2]], dtype=torch.uint8)
        parts = changed({"w.codes": codes, "w.scales": torch.tensor([[2.0]]), "w.offsets": torch.tensor([[-1.0]])})
        present = {key: part for key, part in parts.items() if part is not None}
        safetensors.torch.save_file(present, path, {f"opsmith.quant.{key}": text for key, text in metadata.items()})

    write({})
    assert load(path)["w"].dequantize().tolist() == [[-1, 1, 3, 29]]
    write(changes)
    with pytest.raises(ValueError, match=words):
        load(path)


def test_without_safetensors_the_error_says_what_to_install(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    with pytest.raises(ImportError, match="pip install safetensors"):
        save({}, path)
