"""The stand-in for a missing DeepSpeed, and `init_inference` with and without the real one."""

import copy
import importlib
import json
import sys
import types

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from opsmith.deepspeed import inference, standin
from opsmith.inference import versions


def is_deepspeed(name):
    return name.partition(".")[0] == "deepspeed"


@pytest.fixture
def deepspeed(monkeypatch):
    """The stand-in, whether or not DeepSpeed is installed."""
    hidden = {name: sys.modules.pop(name) for name in list(filter(is_deepspeed, sys.modules))}
    finder = types.SimpleNamespace(find_spec=lambda name, *_: standin.find_spec(name) if is_deepspeed(name) else None)
    monkeypatch.setattr(sys, "meta_path", [finder, *sys.meta_path])
    yield importlib.import_module("deepspeed")
    for name in list(filter(is_deepspeed, sys.modules)):
        del sys.modules[name]
    sys.modules.update(hidden)


@pytest.fixture
def taken_over():
    """A package whose own init_inference returns its arguments."""
    package = types.SimpleNamespace(init_inference=lambda model, config=None, **kwargs: (model, config, kwargs))
    inference.take_over(package)
    return package


@pytest.fixture
def model():
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2, n_positions=16)).eval()


@pytest.mark.parametrize("package", ["deepspeed", "taken_over"])
def test_kernel_injection_runs_our_kernels(package, request, model):
    ids = torch.tensor([[3, 1, 4, 1, 5]])
    expected = model(ids).logits
    engine = request.getfixturevalue(package).init_inference(
        model=model, mp_size=1, dtype=torch.float32, replace_method="auto", replace_with_kernel_inject=True
    )
    assert engine.module is model
    assert model.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    with torch.no_grad():
        torch.testing.assert_close(engine(ids.to(model.device)).logits.cpu(), expected, rtol=0, atol=1e-5)
    assert list(engine.stats()["blocks"]) == [model.device.type]


def formats_of(model):
    return {each.store.format for each in model.parameters() if hasattr(each, "store")}


@pytest.mark.parametrize(
    ("rounded_to", "dtype", "formats"),
    [
        (torch.float32, torch.float32, set()),
        (torch.float16, torch.float32, {"float16"}),
        (torch.bfloat16, torch.float32, {"bfloat16"}),
        (torch.float32, torch.bfloat16, {"bfloat16"}),
    ],
    ids=str,
)
def test_kernel_injection_stores_16_bits_where_that_loses_nothing(taken_over, model, rounded_to, dtype, formats):
    with torch.no_grad():
        # float16 would lose it.
        model.transformer.h[1].mlp.c_fc.weight[0, 0] = 1e-12
    expected = copy.deepcopy(model.to(rounded_to).float()).to(dtype).state_dict()
    taken_over.init_inference(model, dtype=dtype, kernel_inject=True)
    assert formats_of(model) == formats
    torch.testing.assert_close(dict(model.state_dict()), dict(expected), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("dtype", [torch.int8, "int8"], ids=repr)
def test_int8_gives_int8_weights_in_a_float16_model(taken_over, model, dtype):
    ids = torch.tensor([[3, 1, 4, 1, 5]])
    with torch.no_grad():
        expected = model(ids).logits
        found = taken_over.init_inference(model, dtype=dtype, kernel_inject=True)(ids.to(model.device)).logits
    assert (formats_of(model), found.dtype) == ({"int8"}, torch.float16)
    assert (found.float().cpu() - expected).norm() < 0.02 * expected.norm()


@pytest.mark.skipif(versions.TRANSFORMERS < (4, 46), reason="the kernels need a newer transformers for Llama")
def test_kernel_injection_into_a_llama(taken_over):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes)).eval()
    ids = torch.tensor([[3, 1, 4, 1, 5]])
    expected = model(ids).logits
    engine = taken_over.init_inference(model, dtype=torch.float32, kernel_inject=True)
    with torch.no_grad():
        torch.testing.assert_close(engine(ids.to(model.device)).logits.cpu(), expected, rtol=0, atol=1e-5)
    assert engine.stats()["blocks"] == {model.device.type: 1}


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        ({}, torch.float16),
        ({"dtype": "bf16", "tp": {"tp_size": 1}, "max_tokens": 4}, torch.bfloat16),
        ({"dtype": "torch.half", "checkpoint": None, "enable_cuda_graph": True}, torch.float16),
    ],
)
@pytest.mark.parametrize("as_file", [False, True])
def test_config_and_aliases(taken_over, model, config, dtype, as_file, tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    assert taken_over.init_inference(model, str(path) if as_file else config, kernel_inject=True).module is model
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}


@pytest.mark.parametrize(
    "settings",
    [
        {"replace_with_kernel_inject": False},
        {"mp_size": 2},
        {"tensor_parallel": {"tp_size": 2}},
        {"dtype": torch.float64},
        {"quant": {"enabled": True}},
        {"checkpoint": "checkpoints.json"},
        {"misspelt": 1},
    ],
    ids=str,
)
def test_other_calls_are_left_to_deepspeed(deepspeed, taken_over, model, settings):
    settings = {"replace_with_kernel_inject": True} | settings
    assert taken_over.init_inference(model, {"max_tokens": 4}, **settings) == (model, {"max_tokens": 4}, settings)
    with pytest.raises(NotImplementedError, match="needs the real DeepSpeed"):
        deepspeed.init_inference(model, **settings)
    assert (model.dtype, model.device.type) == (torch.float32, "cpu")


def test_other_models_are_left_to_deepspeed(taken_over):
    linear = torch.nn.Linear(2, 2)
    assert taken_over.init_inference(linear, kernel_inject=True) == (linear, None, {"kernel_inject": True})


@pytest.mark.parametrize(("config", "message"), [({"dtype": "fp32"}, "given twice"), (3, "pass a dict")])
def test_bad_config(deepspeed, model, config, message):
    with pytest.raises(ValueError, match=message):
        deepspeed.init_inference(model, config, dtype="fp16", kernel_inject=True)


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("deepspeed.initialize", AttributeError),
        ("deepspeed.ops.adam.ZenFlowCPUAdam", AttributeError),
        ("from deepspeed import initialize", ImportError),
        ("import deepspeed.runtime.zero", ImportError),
        ("from deepspeed.ops.op_builder import CPUAdamBuilder", ImportError),
        ("deepspeed.DeepSpeedEngine(model=None)", NotImplementedError),
        ("deepspeed.runtime.fp16.onebit.OnebitLamb([])", NotImplementedError),
    ],
)
def test_the_rest_needs_the_real_package(deepspeed, code, error):
    with pytest.raises(error, match="needs the real DeepSpeed"):
        exec(code, {"deepspeed": deepspeed})
    assert not hasattr(deepspeed, "initialize")


@pytest.mark.parametrize(("name", "switch"), [("DeepSpeedCPUAdam", "adamw_mode"), ("FusedAdam", "adam_w_mode")])
@pytest.mark.parametrize("reference", [torch.optim.AdamW, torch.optim.Adam])
def test_adam_equals_torch(deepspeed, name, switch, reference):
    torch.manual_seed(0)
    ours = torch.randn(37, requires_grad=True)
    theirs = copy.deepcopy(ours)
    mode = {} if reference is torch.optim.AdamW else {switch: False}
    kind = getattr(deepspeed.ops.adam, name)
    optimizers = kind(iter([ours]), lr=0.1, weight_decay=0.3, **mode), reference([theirs], lr=0.1, weight_decay=0.3)
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(37)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["DeepSpeedCPUAdam", "FusedAdam"])
def test_adam_without_bias_correction(deepspeed, name):
    weight = torch.zeros(3, requires_grad=True)
    weight.grad = torch.ones(3)
    getattr(deepspeed.ops.adam, name)([weight], 0.5, False).step()
    torch.testing.assert_close(weight.detach(), torch.full((3,), -0.5 * 0.1 / 0.001**0.5))


def test_lamb(deepspeed, device):
    weight = torch.tensor([3.0, -4.0], device=device, requires_grad=True)
    optimizer = deepspeed.ops.lamb.FusedLamb([weight], lr=0.1, eps=0, betas=(0.5, 0.75), bias_correction=False)
    weight.grad = torch.tensor([2.0, 7.0], device=device)
    optimizer.step()
    # The first direction is the gradient's sign, and LAMB stretches it to the length of the weight.
    assert optimizer.get_lamb_coeffs() == pytest.approx([5 / 2**0.5])
    torch.testing.assert_close(weight.detach().cpu(), torch.tensor([3.0, -4.0]) - 0.1 * 5 / 2**0.5)

    optimizer.param_groups[0]["max_grad_norm"] = 1
    with pytest.raises(ValueError, match="pass grad_norms"):
        optimizer.step()
    output = torch.zeros(2, dtype=torch.float16, device=device)
    optimizer.step(grads=[output + 16], output_params=[[output]], scale=2, grad_norms=[[8.0]])
    assert optimizer.state[weight]["step"] == 2 and torch.equal(output, weight.half())
    torch.testing.assert_close(optimizer.state[weight]["exp_avg"].cpu(), torch.tensor([1.5, 2.75]))


def test_async_io(deepspeed, tmp_path):
    from deepspeed.ops.op_builder import AsyncIOBuilder

    assert AsyncIOBuilder is deepspeed.ops.aio.AsyncIOBuilder and AsyncIOBuilder().is_compatible()
    assert AsyncIOBuilder().load().aio_handle().sync_pwrite(torch.arange(3, dtype=torch.uint8), tmp_path / "file") == 1
    assert (tmp_path / "file").read_bytes() == bytes([0, 1, 2])


@pytest.mark.parametrize(("bits", "error"), [(12, 2**-7), (8, 2**-4), (6, 2**-3), (4, 2**-2)])
def test_fp_quantize_round_trip(deepspeed, device, bits, error):
    torch.manual_seed(0)
    x = (torch.rand(3, 4, 32) + 1).to(device, torch.bfloat16)
    quantizer = deepspeed.ops.fp_quantizer.FP_Quantize(types.SimpleNamespace(group_size=64))
    packed = quantizer.quantize(x, q_bits=bits)
    assert packed.shape == (6, 8 * bits + 4)
    decoded = quantizer.dequantize(packed, q_bits=bits)
    torch.testing.assert_close(decoded, x, rtol=error + 2**-7, atol=0)
    indexes = torch.tensor([2, 0], dtype=torch.int32, device=device)
    assert torch.equal(quantizer.selective_dequantize(packed, indexes, q_bits=bits), decoded[[2, 0]])


def test_fp_quantize_with_separate_scales(deepspeed, device):
    x = torch.linspace(1, 2, 128).to(device, torch.bfloat16).view(2, 64)
    quantizer = deepspeed.ops.fp_quantizer.FP_Quantize(group_size=64)
    codes, scale = quantizer.quantize(x, return_meta_tensor=True)
    torch.testing.assert_close(quantizer.get_scales(), x.float().amax(1, keepdim=True) / 480)
    torch.testing.assert_close(quantizer.dequantize(codes, scale=scale), x, rtol=2**-4 + 2**-7, atol=0)
