"""opsmith.load, and building at first use."""

import copy
import json
import os
import pickle
import signal

import exerciser
import pytest

import opsmith
from opsmith import loader

ANSWER = """
#include "opsmith/op.hpp"
static int64_t answer(const opsmith::Context&) { return 42; }
OPSMITH_OP(opsmith::function<answer>("answer", "() -> int"))
"""


@pytest.fixture
def write_op(tmp_path, monkeypatch):
    """Writes an op of one source file, which no cache has seen."""
    monkeypatch.setenv("OPSMITH_CACHE", str(tmp_path / "cache"))

    def write(source=ANSWER, backend="cpu", file="answer.cpp"):
        folder = tmp_path / "answer"
        folder.mkdir(exist_ok=True)
        (folder / "op.json").write_text(json.dumps({"format": 1, "name": "answer", backend: {"sources": [file]}}))
        (folder / file).write_text(source)
        return folder

    return write


def test_import_and_load_bring_in_neither_torch_nor_numpy():
    assert exerciser.run_script("import sys; print(op.halve(1), {'torch', 'numpy'} & set(sys.modules))") == [
        "0.5",
        "set()",
    ]


def test_the_public_names():
    assert opsmith.__version__.count(".") == 2
    assert issubclass(opsmith.FallbackWarning, UserWarning)
    assert not hasattr(opsmith, "init_training")


def test_init_inference_is_forwarded():
    pytest.importorskip("transformers")
    from opsmith.inference import init_inference

    assert opsmith.init_inference is init_inference


def test_only_the_first_use_builds_and_says_so(write_op, capsys):
    folder = write_op()
    op = opsmith.load(folder)
    assert capsys.readouterr().err == ""
    op.prepare("cpu")
    assert "answer.cpp" in capsys.readouterr().err
    assert op.answer() == opsmith.load(str(folder)).answer() == 42
    assert capsys.readouterr() == ("", "")


def test_a_failed_build_quotes_the_compiler(write_op):
    with pytest.raises(opsmith.BuildError, match="the kettle is missing"):
        opsmith.load(write_op("#error the kettle is missing\n")).answer()


def test_a_build_can_be_interrupted_and_tried_again(write_op, monkeypatch):
    signals = [signal.SIGINT]
    monkeypatch.setattr(loader, "show_progress", lambda line: signals and signal.raise_signal(signals.pop()))
    op = opsmith.load(write_op())
    with pytest.raises(KeyboardInterrupt):
        op.answer()
    assert op.answer() == 42


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers and pipes")
def test_a_signal_stops_a_compiler_that_never_ends(write_op, tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "silent")
    monkeypatch.setattr(loader, "show_progress", lambda line: signal.setitimer(signal.ITIMER_REAL, 0.2))
    op = opsmith.load(write_op(f'#include "{tmp_path / "silent"}"\n'))
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            op.answer()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def test_a_missing_back_end_is_named(write_op):
    with pytest.raises(ValueError, match="answer has no cuda back end"):
        opsmith.load(write_op()).prepare("cuda:0")
    with pytest.raises(ValueError, match="answer has no cpu back end"):
        opsmith.load(write_op(backend="cuda", file="answer.cu")).answer()


def test_wrong_names_are_explained():
    with pytest.raises(opsmith.BuildError, match="no_such_op"):
        opsmith.load("no_such_op")
    op = opsmith.load(exerciser.FOLDER)
    with pytest.raises(AttributeError, match="exerciser has no function scael on cpu; there it has scale, "):
        op.scael()
    with pytest.raises(ValueError, match="the device is 'mps'"):
        op.prepare("mps")


def test_each_load_reads_the_instruction_set_cap(monkeypatch):
    monkeypatch.delenv("OPSMITH_CPU", raising=False)
    free = opsmith.load(exerciser.FOLDER)
    best = free.isa()
    monkeypatch.setenv("OPSMITH_CPU", "baseline")
    assert (opsmith.load(exerciser.FOLDER).isa(), free.isa()) == (0, best)
    monkeypatch.setenv("OPSMITH_CPU", "avx3")
    with pytest.raises(ValueError, match="OPSMITH_CPU is 'avx3', but must be baseline, avx2 or avx512"):
        opsmith.load(exerciser.FOLDER)


def test_an_op_can_be_copied_and_pickled():
    op = opsmith.load(exerciser.FOLDER)
    assert op.halve(1) == copy.deepcopy(op).halve(1) == pickle.loads(pickle.dumps(op)).halve(1) == 0.5
