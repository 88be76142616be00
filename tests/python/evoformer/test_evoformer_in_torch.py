"""Autograd, autocast, checkpointing, torch.compile, streams, CUDA graphs and memory."""

import pytest
import torch
from evoformer_support import assert_identical, make_inputs, our_results, results_of
from torch.utils.checkpoint import checkpoint

import opsmith
from opsmith import evoformer_attention

SHAPE = (1, 6, 40, 2, 16)


def test_inference_gives_the_same_output_and_records_nothing(device):
    q, k, v, mask, pair, _ = inputs = make_inputs(SHAPE, torch.bfloat16, device)
    expected = our_results(inputs)[0]
    with torch.no_grad():
        out = evoformer_attention(q.clone().requires_grad_(), k, v, [mask, pair])
    assert out.grad_fn is None
    assert torch.equal(out, expected)
    with torch.inference_mode():
        assert torch.equal(evoformer_attention(q, k, v, (mask, pair)), expected)


def test_biases_may_be_left_out(device):
    q, k, v, mask, _, _ = make_inputs(SHAPE, torch.float32, device)
    assert torch.equal(evoformer_attention(q, k, v), evoformer_attention(q, k, v, [None, None]))
    assert torch.equal(evoformer_attention(q, k, v, [mask]), evoformer_attention(q, k, v, [mask, None]))


@pytest.mark.parametrize("index", range(5))
def test_each_gradient_alone_and_twice(device, index):
    inputs = make_inputs(SHAPE, torch.float32, device)
    expected = our_results(inputs)[1 + index]
    inputs[index] = inputs[index].clone().requires_grad_()
    out = evoformer_attention(*inputs[:3], inputs[3:5])
    for _ in range(2):
        assert torch.equal(torch.autograd.grad(out, inputs[index], inputs[5], retain_graph=True)[0], expected)


def test_a_second_derivative_is_refused():
    q = torch.randn(SHAPE, requires_grad=True)
    (dq,) = torch.autograd.grad(evoformer_attention(q, q, q).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        (dq * q).sum().backward()


def test_autocast_chooses_the_type(device):
    inputs = make_inputs(SHAPE, torch.float32, device)
    rounded = [tensor.bfloat16() for tensor in inputs]
    with torch.autocast(device, torch.bfloat16):
        results = our_results([rounded[0], *inputs[1:5], rounded[5]])
    assert [result.dtype for result in results] == [torch.bfloat16] * 2 + [torch.float32] * 4
    assert_identical([result.bfloat16() for result in results], our_results(rounded))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    inputs = make_inputs(SHAPE, torch.bfloat16, device)
    leaves = [tensor.clone().requires_grad_() for tensor in inputs[:5]]
    out = checkpoint(lambda q, k, v, *biases: evoformer_attention(q, k, v, biases), *leaves, use_reentrant=reentrant)
    out.backward(inputs[5])
    assert_identical([out, *[leaf.grad for leaf in leaves]], our_results(inputs))


@pytest.mark.skipif(torch.__version__ < "2.8", reason="opsmith's ops are part of a graph from torch 2.8 on")
@pytest.mark.parametrize("biases", ["both", "pair"])
def test_torch_compile(device, biases):
    def attention(q, k, v, biases):
        return opsmith.evoformer_attention(q * 2, k, v, biases)

    torch.compiler.reset()
    # Inductor would spend most of a minute in a C++ compiler for the CPU.
    compiled = torch.compile(attention, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for shape in [SHAPE, (1, 7, 33, 2, 16)]:
        inputs = make_inputs(shape, torch.bfloat16, device, biases)
        expected = results_of(attention, inputs)
        assert_identical(results_of(compiled, inputs), expected)
    assert torch.equal(compiled(*inputs[:3], inputs[3:5]), expected[0])


@pytest.mark.gpu
def test_a_cuda_graph_replays_both_passes():
    """Capture fails if a kernel goes to another stream, or if the op synchronises."""
    inputs = make_inputs((1, 64, 67, 2, 32), torch.bfloat16, "cuda")
    our_results(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = our_results(inputs)
    for tensor, fresh in zip(inputs, make_inputs(inputs[0].shape, torch.bfloat16, "cuda"), strict=True):
        tensor.copy_(fresh)
    graph.replay()
    assert_identical(results, our_results(inputs))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(1, 2048, 2048, 4, 32), (1, 301, 301, 4, 16), (1, 1024, 256, 8, 8), (1, 1, 771, 16, 24)], ids=str
)
def test_gpu_memory_is_little_more_than_the_tensors(shape):
    if torch.cuda.mem_get_info()[0] < 32 * torch.Size(shape).numel():
        pytest.skip("needs a GPU with more memory")
    inputs = make_inputs(shape, torch.bfloat16, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = our_results(inputs)
    extra = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - sum(result.nbytes for result in results)
    assert extra <= 0.1 * sum(tensor.nbytes for tensor in inputs + results)

    # The last row lies farthest into each tensor.
    last = our_results([tensor if index == 4 else tensor[:, -1:] for index, tensor in enumerate(inputs)])
    assert all(torch.equal(whole[:, -1:], alone) for whole, alone in zip(results[:5], last, strict=False))


@pytest.mark.parametrize("length", [256, 2048])
def test_cpu_memory_grows_as_the_inputs_do(length):
    """Untouched, these tensors take no memory."""
    q = torch.empty(1, length, length, 4, 32, dtype=torch.bfloat16)
    biases = [None, torch.empty(1, 1, 4, length, length, dtype=torch.bfloat16)]
    op = opsmith.load("evoformer_attn")
    for_threads = torch.get_num_threads() * 1200 * length
    assert op.forward_workspace(q, q, q, biases) <= for_threads
    assert op.backward_workspace(q, q, q, biases, biases) <= for_threads + 0.7 * q.nbytes
