"""`opsmith new`, and the op that it writes."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import types
from pathlib import Path

import numpy
import pytest
import torch

import opsmith


def program(*words, **options):
    return subprocess.run([sys.executable, "-m", "opsmith", *words], capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new") / "scale"
    program("new", folder, check=True)
    return folder


@pytest.fixture(scope="module")
def op(folder):
    return opsmith.load(folder)


@pytest.mark.parametrize(
    ("path", "name"),
    [("my-op", "my_op"), ("a/b/Fast op.v2/", "Fast_op_v2"), ("日本", "op"), ("x" * 99, "x" * 64), (".", "here")],
)
def test_the_op_is_named_after_its_folder(tmp_path, path, name):
    (here := tmp_path / "here").mkdir()
    program("new", path, cwd=here, check=True)
    assert json.loads((here / path / "op.json").read_text())["name"] == name
    assert "compile_commands.json" in (here / path / ".gitignore").read_text()


def test_the_printed_steps_run_as_they_are(tmp_path):
    printed = program("new", "--", """-a 'b' "c" $(touch ran) é""", cwd=tmp_path, check=True).stdout
    steps = "\n".join(line for line in printed.splitlines() if line.startswith("  "))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    script = f'opsmith() {{ python -m opsmith "$@"; }}\n{steps}'
    ran = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env={**os.environ, "PATH": path}, capture_output=True)
    assert ran.stdout.endswith(b"[2. 2. 2.]\n"), ran.stderr
    assert not list(tmp_path.rglob("ran"))


@pytest.mark.parametrize("path", [".", "notes", "notes/op", "dangling"])
def test_nothing_is_overwritten(tmp_path, path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "dangling").symlink_to("nowhere")
    result = program("new", path, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert "\n  fix: " in result.stderr
    assert sorted(item.name for item in tmp_path.iterdir()) == ["dangling", "notes"]
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.parametrize("path", [".", "deep/op"])
def test_a_failed_write_leaves_nothing(tmp_path, path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    result = program("new", path, cwd=tmp_path, preexec_fn=limit_file_size, restore_signals=False)
    assert result.returncode == 1
    assert "cannot write" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("words", [[], [""], ["one", "two"]])
def test_one_folder_is_needed(tmp_path, words):
    assert program("new", *words, cwd=tmp_path).returncode == 2
    assert not list(tmp_path.iterdir())


def test_the_template_is_no_bundled_op():
    with pytest.raises(opsmith.BuildError, match="neither a bundled op"):
        opsmith.load("template")


def test_the_cuda_back_end_compiles(folder):
    result = program("build", folder, "--backend", "cuda", "--arch", "7.5", "--json", check=True)
    assert json.loads(result.stdout)["ops"][0]["architectures"] == ["sm_75"]


def test_its_check_passes_and_can_fail(tmp_path):
    program("new", tmp_path, check=True)
    assert program("report", tmp_path, "--check").returncode == 0
    source = tmp_path / "cpu" / "scale.cpp"
    source.write_text(source.read_text().replace("source[index] *", "source[index] +"))
    result = program("report", tmp_path, "--check")
    assert result.returncode == 1
    assert "should be 2.5" in result.stdout


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (7, 37), (100_003,)])
def test_it_scales_tensors(op, device, shape):
    x = torch.randn(shape, device=device)
    out, expected = torch.zeros_like(x), x * 2.5
    op.scale(x, out, 2.5)
    op.scale(x, out=x, factor=2.5)
    assert torch.equal(out, expected)
    assert torch.equal(x, expected)


def test_it_scales_numpy_arrays(op):
    both = numpy.arange(6, dtype="float32")
    op.scale(both[:3], both[3:], -2)
    assert both.tolist() == [0, 1, 2, 0, -2, -4]


@pytest.mark.parametrize(
    ("pick", "message"),
    [
        (lambda x: (x[1:], x[:-1]), "overlaps"),
        (lambda x: (x[:-1], x[1:]), "overlaps"),
        (lambda x: (x[:2], x[2:]), "out must have the shape of x"),
        (lambda x: (x.double(), x), "x must be float32"),
        (lambda x: (x, x.half()), "out must be float32"),
        (lambda x: (x[:3].clone(), x[::2]), "out must be contiguous"),
    ],
)
def test_it_checks_its_arguments(op, device, pick, message):
    x = torch.ones(6, device=device)
    with pytest.raises(ValueError, match=message):
        op.scale(*pick(x), 2)
    assert x.tolist() == [1] * 6


@pytest.mark.gpu
def test_it_reaches_past_32_bit_indices(op):
    count = 2**31 + 5
    if torch.cuda.mem_get_info()[0] < 5 * count:
        pytest.skip("needs a GPU with 10 GiB free")
    x = torch.ones(count, device="cuda")
    op.scale(x, x, 3)
    assert (x.min().item(), x.max().item()) == (3, 3)
    del x
    torch.cuda.empty_cache()


def test_the_tutorial_works_as_it_is_written(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "your-own-op.md").read_text()
    first, cpu, cuda, table, *rest = re.findall(r"^```\w+\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    monkeypatch.chdir(tmp_path)
    program("new", "my-op", check=True)
    monkeypatch.setitem(sys.modules, "tutorial", tutorial := types.ModuleType("tutorial"))
    exec(first, vars(tutorial))
    for source, addition in ((Path("my-op/cpu/scale.cpp"), cpu), (Path("my-op/cuda/scale.cu"), cuda)):
        start, _ = source.read_text().split("}  // namespace")
        source.write_text(f"{start}{addition}}}\n{table}")
    exec("".join(rest), vars(tutorial))
    assert tutorial.weight.grad.tolist() == [8, 8]
    program("build", "my-op", "--arch", "9.0", check=True)


def test_the_program_needs_neither_the_bridge_nor_torch(tmp_path):
    for part in opsmith.__path__:
        shutil.copytree(part, tmp_path / "opsmith", dirs_exist_ok=True, ignore=shutil.ignore_patterns("_bridge*"))
    for broken in ("opsmith/_bridge.py", "torch.py"):
        (tmp_path / broken).write_text("raise ImportError('broken')")
    # -S keeps the installed package out of the way.
    python = [sys.executable, "-S"]
    assert (
        b"broken"
        in subprocess.run([*python, "-c", "from opsmith import load"], cwd=tmp_path, capture_output=True).stderr
    )
    subprocess.run([*python, "-m", "opsmith", "new", "op"], cwd=tmp_path, check=True)
    assert (tmp_path / "op" / "op.json").is_file()
