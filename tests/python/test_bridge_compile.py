"""Calls inside torch.compile. Where torch is too old to hold them in a graph, the results must still be right."""

import gc
import json
import subprocess
import sys

import exerciser
import numpy
import pytest
import torch

import opsmith

IN_GRAPH = torch.__version__ >= "2.8"

FILL = """
#include "opsmith/op.hpp"
using opsmith::Tensor;
static void fill(const opsmith::Context&, const Tensor& a, const Tensor& b) { *%s.data<float>() = %d; }
OPSMITH_OP(opsmith::function<fill>("fill", "%s"))
"""


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


@pytest.fixture
def op():
    """None of its functions has been touched, and no back end is loaded."""
    return opsmith.load(exerciser.FOLDER)


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=IN_GRAPH, **options)


def write_fill(folder, target, value):
    folder.mkdir(exist_ok=True)
    (folder / "op.json").write_text(json.dumps({"format": 1, "name": "fill", "cpu": {"sources": ["fill.cpp"]}}))
    signature = "(Tensor a, Tensor b)".replace(f" {target}", f"! {target}")
    (folder / "fill.cpp").write_text(FILL % (target, value, signature))
    return opsmith.load(folder)


@pytest.mark.parametrize("touched", [False, True])
def test_reads_before_and_after_a_write_see_their_own_values(op, touched, device):
    if touched:
        op.scale(torch.ones(1), torch.ones(1), 1)

    @compiled
    def run(x, out):
        before = out + 1
        op.scale(x + 1, out, 2)
        op.scale(out, factor=3.0, out=out)
        return before, out + 1

    for start in (0.0, 5.0):
        x, out = torch.arange(start, start + 4, device=device), torch.ones(4, device=device)
        before, after = run(x, out)
        assert before.tolist() == [2] * 4
        assert torch.equal(out, (x + 1) * 6)
        assert torch.equal(after, out + 1)


def test_inductor_keeps_the_order_and_the_strides(op):
    def run(x, grid):
        doubled = torch.empty_like(x)
        op.scale(x.sin(), doubled, 2)
        op.scale(doubled, grid[:, 1], 3)
        op.shift_each([doubled, None], None, [1.0, 2.0], 1, "a", False)
        return doubled + grid.sum(1)

    x, grid = torch.arange(4.0), torch.ones(4, 3)
    # The inductor of old versions is not at stake, since no call reaches it.
    result = compiled(run, "inductor" if IN_GRAPH else "eager")(x, grid)
    torch.testing.assert_close(grid, torch.stack([torch.ones(4), x.sin() * 6, torch.ones(4)], 1))
    torch.testing.assert_close(result, x.sin() * 8 + 4)


@pytest.mark.parametrize("base", [None, torch.tensor([100.0])])
def test_lists_optionals_and_every_scalar(op, base):
    @compiled
    def run(first, second):
        op.shift_each((first, None, second[1:]), base, [1, 0.0, 2.5], subtract=True, times=len(first), **{"in": "abc"})
        return first * 2

    common = 6 if base is None else 106
    first, second = torch.zeros(2), torch.zeros(3)
    assert run(first, second).tolist() == [-2 * (common + 1)] * 2
    assert second.tolist() == [0, -common - 2.5, -common - 2.5]


@pytest.mark.parametrize("targets", [[], [None]])
def test_lists_may_hold_no_tensor(op, targets):
    @compiled
    def run(base):
        op.shift_each(targets, base, [1.0] * len(targets), True, "", False)
        return base + 1

    assert run(torch.ones(1)).item() == 2


def test_one_graph_serves_all_sizes_and_integers(op):
    graphs = []

    def run(x):
        op.shift_each([x], None, [0.0], len(x), "a", False)

    run = compiled(run, lambda graph, inputs: graphs.append(graph) or graph, dynamic=True)
    for size in (3, 5, 8):
        run(x := torch.zeros(size))
        assert x.tolist() == [size] * size
    assert len(graphs) == 1


def test_a_function_can_be_compiled_itself_and_outlive_its_op():
    scale, out = opsmith.load(exerciser.FOLDER).scale, torch.zeros(2)
    gc.collect()
    compiled(scale)(torch.ones(2), out, 4)
    assert out.tolist() == [4, 4]


def test_namesakes_and_edits_each_run_their_own_code(tmp_path):
    @compiled
    def run(fill_op):
        a, b = torch.zeros(1), torch.zeros(1)
        fill_op.fill(a, b)
        return torch.cat([a, b])

    one, other = write_fill(tmp_path / "one", "a", 1), write_fill(tmp_path / "other", "a", 2)
    assert (run(one).tolist(), run(other).tolist()) == ([1, 0], [2, 0])
    edited = write_fill(tmp_path / "one", "b", 3)
    assert (run(edited).tolist(), run(one).tolist()) == ([0, 3], [1, 0])


def test_a_module_trains_around_a_call(op):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.op, self.weight = op, torch.nn.Parameter(torch.tensor([1.0, 2.0]))

        def forward(self, x):
            self.op.scale(self.weight, self.weight, 2)
            tripled = torch.empty_like(x)
            self.op.scale(self.weight * x, tripled, 3)
            return (tripled * self.weight).sum()

    model = Model()
    compiled(model)(torch.ones(2)).backward()
    assert (model.weight.tolist(), model.weight.grad.tolist()) == ([2, 4], [6, 12])


def test_overwriting_what_autograd_saved_is_noticed(op):
    @compiled
    def run(weight):
        saved = weight.exp()
        op.scale(saved, saved, 2)
        return saved.sum()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run(torch.ones(2, requires_grad=True)).backward()


@pytest.mark.filterwarnings("error::UserWarning")
def test_handles_results_and_other_arrays_break_the_graph_and_stay_right(op):
    @torch.compile(backend="aot_eager")
    def run(x, farewell):
        source = x + 1
        reader = op.make_reader([source], farewell)
        op.scale(source, source, numpy.float32(2))
        return x + op.read_one(reader) + op.fill_each([source], [7.0]) + source

    for value in (1.0, 2.0):
        assert run(torch.tensor([value]), torch.zeros(1)).item() == value + (value + 1) * 2 + 1 + 7

    array = numpy.float32([1, 2])
    torch.compile(lambda x: op.scale(x + 1, array, 2), backend="aot_eager")(torch.ones(2))
    assert array.tolist() == [4, 4]


def test_an_op_can_be_loaded_inside():
    @torch.compile(backend="aot_eager")
    def run(x):
        opsmith.load(exerciser.FOLDER).scale(x + 1, x, 2)
        return x + 1

    assert run(torch.ones(1)).item() == 5


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda op, x: op.scale(x, x), TypeError, "factor is missing"),
        (lambda op, x: op.scale(x, x, 2, x=x), TypeError, "x was given twice"),
        (lambda op, x: op.scale(x, None, 2), TypeError, "out must be a tensor"),
        (lambda op, x: op.scale(x.double(), x, 2), ValueError, "x must be float32"),
        (lambda op, x: op.scael(x, x, 2), AttributeError, "no function scael"),
        (lambda op, x: op.fail(3, "on purpose"), RuntimeError, "on purpose"),
    ],
)
def test_a_wrong_call_raises_what_it_does_outside(op, call, error, message):
    with pytest.raises(error, match=message):
        torch.compile(call, backend="aot_eager")(op, torch.ones(2))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_new_op_with_only_a_cuda_back_end(tmp_path, mode):
    subprocess.run([sys.executable, "-m", "opsmith", "new", tmp_path], check=True)
    manifest = json.loads((tmp_path / "op.json").read_text())
    del manifest["cpu"]
    (tmp_path / "op.json").write_text(json.dumps(manifest))
    op = opsmith.load(tmp_path)

    def run(x):
        out = torch.empty_like(x)
        op.scale(x + 1, out, 2)
        return out + 1

    run = compiled(run, "inductor", mode=mode)
    # A CUDA graph is recorded at the second call and replayed from the third.
    for start in range(4):
        x = torch.arange(start, start + 1000.0, device="cuda")
        assert torch.equal(run(x), (x + 1) * 2 + 1)
