"""Quantized checkpoints, in `LLM` and `from_pretrained`. tests/cpp/model has more damaged ones."""

import copy
import io
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import opsmith
from opsmith.quant.stored.weight import StoredWeight

from .folders import greedy, token_lists
from .makers import AutoGptq, Awq, Compressed, CompressedInOrder, Fp8, Gptq, save_packed

pytestmark = pytest.mark.usefixtures("float_products", "makers_packages")

TOLERANCE = 1e-3  # of the root mean square error, over the logits' spread
# One is long enough for a GEMM.
PROMPTS = token_lists(5, 70)
W4 = {"num_bits": 4, "group_size": 128}
W8_BY_ROW = Compressed("pack-quantized", strategy="channel")
FP8_BY_ROW = Compressed("float-quantized", type="float", strategy="channel", activations={"type": "float"})
# Sizes that fill neither the last group nor the last word.
RAGGED = {"hidden_size": 72, "intermediate_size": 163}

CASES = {
    "AWQ": (Awq(), {}),
    "AWQ, 32, tied": (
        Awq(32),
        {"family": "Llama", "hidden_size": 96, "intermediate_size": 160, "num_key_value_heads": 4},
    ),
    "GPTQ v1": (Gptq(), {}),
    "GPTQ v2, desc_act": (Gptq(group=32, format="gptq_v2", desc_act=True), {"family": "Qwen3"}),
    "GPTQ, 8 bits, desc_act, biases": (Gptq(8, 64, desc_act=True), {"family": "Llama", "mlp_bias": True}),
    "GPTQ, symmetric, by row": (Gptq(group=-1, sym=True), {"family": "Mistral"}),
    "GPTQ, ragged": (Gptq(group=32, desc_act=True), RAGGED),
    "GPTQ, GPT-2": (Gptq(group=256, desc_act=True), {"family": "GPT2"}),
    "GPTQ, dynamic, with the head": (
        Gptq(desc_act=True, keys={"dynamic": {"+:.*v_proj": {"bits": 8, "group_size": 32}, "-:.*1.mlp.up_proj": {}}}),
        {"others": {"v_proj": Gptq(8, 32, desc_act=True), "1.mlp.up_proj": None, "lm_head": Gptq(desc_act=True)}},
    ),
    "AutoGPTQ": (AutoGptq(desc_act=True), {}),
    "W4A16": (Compressed("pack-quantized", **W4), {}),
    "W4A16, zero points": (Compressed("pack-quantized", torch.float16, num_bits=4, group_size=64, symmetric=False), {}),
    "W4A16, ragged": (Compressed("pack-quantized", num_bits=4, strategy="channel", symmetric=False), RAGGED),
    "W4A16, actorder": (CompressedInOrder("pack-quantized", **W4), {}),
    "W8A16, zero points": (Compressed("pack-quantized", group_size=128, symmetric=False), {}),
    "W8A16, a tied table": (W8_BY_ROW, {"family": "Llama", "others": {"embed_tokens": W8_BY_ROW}}),
    "W8A8, by tensor": (Compressed("int-quantized", symmetric=False, activations={"num_bits": 8}), {}),
    "W4A8": (Compressed("int-quantized", activations={"num_bits": 8}, **W4), {}),
    "FP8 by tensor": (Compressed("float-quantized", torch.float32, type="float"), {}),
    "FP8 by row": (FP8_BY_ROW, {}),
    "FP8 by ragged block": (
        Compressed("float-quantized", type="float", strategy="block", block_structure=[128, 128]),
        RAGGED,
    ),
    "FP8, transformers'": (Fp8(), {}),
    "FP8, transformers' by tensor": (Fp8(None), {}),
    "FP8, fbgemm's": (FP8_BY_ROW, {"config": {"quant_method": "fbgemm_fp8"}}),
}


def assert_close(found, expected, tolerance):
    error = (found.float().cpu() - expected).square().mean().sqrt() / expected.std()
    assert error < tolerance


def assert_runs_like(model, stock, tolerance=TOLERANCE):
    engine = opsmith.init_inference(model)
    for prompt in map(torch.tensor, PROMPTS):
        assert_close(model(prompt[None].to(model.device)).logits, stock(prompt[None]).logits, tolerance)
    assert "stock" not in engine.stats()["blocks"]


def assert_generates_like(llm, stock, tolerance=TOLERANCE):
    for prompt in PROMPTS:
        output = llm.generate({"prompt_token_ids": prompt}, greedy(6, logprobs=20))[0].outputs[0]
        expected = stock(torch.tensor([prompt + output.token_ids[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(-1)
        found = expected.clone()
        for step, entries in enumerate(output.logprobs):
            found[step, list(entries)] = torch.tensor([entry.logprob for entry in entries.values()])
        assert (found - expected).square().sum().div(6 * 20).sqrt() / expected.std() < tolerance


def assert_same_weights(model, stock):
    found, expected = model.state_dict(), stock.state_dict()
    assert found.keys() == expected.keys()
    assert [name for name in found if not torch.equal(found[name].cpu(), expected[name])] == []


@pytest.mark.parametrize("case", CASES)
def test_weights_are_the_makers_and_logits_are_transformers(tmp_path, device, case):
    packer, options = CASES[case]
    stock = save_packed(tmp_path, packer, **options)
    model = opsmith.from_pretrained(tmp_path, device=device)
    assert type(model) is type(stock)
    assert_same_weights(model, stock)
    assert sum(isinstance(weight, StoredWeight) for weight in model.parameters()) >= 8
    assert_runs_like(model, stock)
    assert_generates_like(opsmith.LLM(tmp_path, device=device), stock)


@pytest.mark.parametrize("case", ["GPTQ v2, desc_act", "GPTQ, dynamic, with the head"])
def test_gathers_in_sixteen_bits(tmp_path, device, case):
    packer, options = CASES[case]
    stock = save_packed(tmp_path, packer, **options)
    assert_runs_like(opsmith.from_pretrained(tmp_path, torch.float16, device), stock, 0.02)
    assert_generates_like(opsmith.LLM(tmp_path, "float16", device=device), stock, 0.02)


def test_schemes_differ_between_modules(tmp_path, device):
    packers = [Compressed("pack-quantized", **W4), W8_BY_ROW, FP8_BY_ROW]
    groups = {f"group_{number}": each.config["config_groups"]["group_0"] for number, each in enumerate(packers)}
    config = packers[0].config | {"format": "mixed-precision", "config_groups": groups}
    others = {"k_proj": W8_BY_ROW, "up_proj": FP8_BY_ROW, "v_proj": None, "0.mlp.down_proj": None}
    stock = save_packed(tmp_path, packers[0], others=others, config=config)
    model = opsmith.from_pretrained(tmp_path, device=device)
    assert_same_weights(model, stock)
    assert_runs_like(model, stock)
    assert_generates_like(opsmith.LLM(tmp_path, device=device), stock)


def test_a_float32_scale_beside_a_zero_point_gives_up_its_lowest_bits(tmp_path):
    stock = save_packed(tmp_path, Compressed("pack-quantized", torch.float32, group_size=128, symmetric=False))
    found, expected = (
        each.model.layers[0].mlp.up_proj.weight for each in (opsmith.from_pretrained(tmp_path, device="cpu"), stock)
    )
    torch.testing.assert_close(found.clone(), expected.data, rtol=2**-15, atol=0)


@pytest.fixture(scope="module")
def reordered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("desc_act")
    return folder, save_packed(folder, Gptq(desc_act=True))


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_reordered_weights_survive_copies_and_moves(reordered, tmp_path, device):
    folder, stock = reordered
    model = opsmith.from_pretrained(folder, device="cpu")
    other = opsmith.init_inference(copy.deepcopy(stock).to(device), weights="int4").module
    other(torch.tensor(PROMPTS[:1], device=device))
    other.load_state_dict(through_a_file(dict(model.named_parameters())))
    for twin in (copy.deepcopy(model).to(device), through_a_file(model)):
        assert_same_weights(twin, stock)
        assert_runs_like(twin, stock)
    other.lm_head.weight = torch.nn.Parameter(stock.lm_head.weight.to(device))
    assert_runs_like(other, stock)
    model.save_pretrained(tmp_path)
    assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), stock)
    assert_same_weights(opsmith.restore(model), stock)


def test_an_edit_of_a_reordered_weight_takes_effect(reordered, device):
    folder, stock = reordered
    weight = opsmith.from_pretrained(folder, device=device).model.layers[0].mlp.down_proj.weight
    expected = stock.model.layers[0].mlp.down_proj.weight.clone()
    expected[3] = weight[3] = torch.arange(384) % 2 * 1.5
    torch.testing.assert_close(weight.clone().cpu(), expected, rtol=0, atol=0.06)
    with pytest.raises(AttributeError, match="desc_act"):
        _ = weight.quantized


def spoil_scale(tensors, name):
    tensors[f"{name}.scales"][1, 5] = torch.inf


def spoil_groups(tensors, name):
    tensors[f"{name}.g_idx"][7] = 2**31 - 1


@pytest.mark.parametrize("load", [opsmith.LLM, opsmith.from_pretrained])
@pytest.mark.parametrize(
    ("keys", "edit", "words"),
    [
        ({"bits": 3}, None, '"quantization_config.bits" is 3, but opsmith reads only'),
        ({"quant_method": "bitsandbytes"}, None, '"quantization_config.quant_method" is "bitsandbytes"'),
        ({"bits": 8}, None, r'q_proj.qweight" has the shape \[32,256\], but config.json calls for \[64,256\]'),
        ({"group_size": 64}, None, r'q_proj.scales" has the shape \[2,256\], but config.json calls for \[4,256\]'),
        ({}, lambda tensors, name: tensors.pop(f"{name}.g_idx"), 'calls for the tensor ".*up_proj.g_idx"'),
        ({}, spoil_groups, 'up_proj.g_idx" does not share the inputs out among 2 groups of 128'),
        ({}, spoil_scale, 'up_proj.scales" holds NaN or infinity'),
        ({}, lambda tensors, name: tensors.update({f"{name}.bias": torch.ones(384)}), 'up_proj.bias" has no place'),
    ],
)
def test_refusals_name_the_key_or_tensor(reordered, tmp_path, load, keys, edit, words):
    config = json.loads((reordered[0] / "config.json").read_bytes())
    config["quantization_config"] |= keys
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = {name: each.clone() for name, each in load_file(reordered[0] / "model.safetensors").items()}
    if edit:
        edit(tensors, "model.layers.1.mlp.up_proj")
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=words):
        load(tmp_path, device="cpu")


def test_options_for_a_quantized_checkpoint(reordered):
    folder, _ = reordered
    assert opsmith.LLM(folder, "half", device="cpu", quantization="gptq_marlin").dtype == "float16"
    with pytest.raises(ValueError, match="is quantized already"):
        opsmith.LLM(folder, weights="int8", device="cpu")
