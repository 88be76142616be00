"""Mixtral, Qwen2-MoE, Qwen3-MoE, Gemma 3, Phi-3 and Granite, against transformers. tests/cpp/model has bad configs."""

import copy
import json

import pytest
import torch
import transformers
from inference.families import OTHERS, WITH_EXPERTS
from inference.helpers import randomize
from safetensors.torch import load_file, save_file

import opsmith
from opsmith.llm import quantize_command

from .folders import VOCABULARY, Saved, byte_level_tokenizer, greedy, save, save_tokenizer, token_lists, tokens_of
from .makers import Awq, Compressed, Fp8, Gptq

PROMPTS = token_lists(1, 17, 70)
# Groups of 32 divide every row.
WHOLE_GROUPS = {"intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}


def errors_of(llm, saved, prompts=PROMPTS):
    """Of the best tokens' log-probabilities in 8 steps of a batch, over the logits' spread."""
    results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], greedy(8, logprobs=20))
    errors = []
    for prompt, result in zip(prompts, results, strict=True):
        output = result.outputs[0]
        for step, row in zip(output.logprobs, saved.log_softmax(prompt, output.token_ids), strict=True):
            errors.append((torch.tensor([each.logprob for each in step.values()]) - row[list(step)]) / row.std())
    return torch.cat(errors)


def error_of(llm, saved):
    return errors_of(llm, saved).square().mean().sqrt().item()


def tensors_in(folder):
    return {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}


def rewrite(saved, folder, tensors, **keys):
    saved = saved.copy(folder, config=keys)
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    return saved


def with_stock_of(saved, folder, tensors):
    """transformers' model of these tensors."""
    rewrite(saved, folder, tensors)
    return Saved(folder, transformers.AutoModelForCausalLM.from_pretrained(folder), saved.tokenizer)


def is_quantized(name):
    return name.endswith(("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight"))


@pytest.mark.parametrize("family", OTHERS)
def test_unequal_prompts_in_chunks_beyond_the_window(tmp_path, device, family):
    saved = save(tmp_path, family)
    assert error_of(saved.open(device), saved) < 1e-4
    assert error_of(saved.open(device, max_num_batched_tokens=16), saved) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("family", OTHERS)
def test_on_tensor_cores(tmp_path, family):
    """Against transformers' own error in the type. By the median, as rounding changes a few tokens' experts."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128}
    saved = save(tmp_path, family, **sizes, head_dim=256 if family == "Gemma3" else 64)
    ids = torch.tensor(token_lists(*[24] * 8))
    exact = saved.stock(ids).logits
    for dtype in (torch.float16, torch.bfloat16):
        stock_errors = (copy.deepcopy(saved.stock).to(dtype)(ids).logits - exact) / exact.std()
        llm = saved.open("cuda:0", dtype=dtype)
        for prompts in (PROMPTS[1:2], PROMPTS, token_lists(*range(1, 40, 4))):
            assert errors_of(llm, saved, prompts).abs().median() < 2 * stock_errors.abs().median()


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_experts_as_transformers_5_holds_them(tmp_path, device, family):
    saved = save(tmp_path / "published", family)
    stacked = rewrite(saved, tmp_path / "stacked", saved.stock.state_dict())
    assert not any(name.endswith("gate_up_proj") for name in tensors_in(saved.folder))
    assert any(name.endswith("gate_up_proj") for name in tensors_in(stacked.folder))
    assert error_of(stacked.open(device), saved) < 1e-4


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Qwen2Moe", {"norm_topk_prob": True, "qkv_bias": False, "num_experts_per_tok": 6}),
        (
            "Qwen3Moe",
            {"norm_topk_prob": False, "decoder_sparse_step": 1, "mlp_only_layers": [1], "attention_bias": True},
        ),
        ("Gemma3", {"final_logit_softcapping": 3.0, "attention_bias": True}),
        ("Granite", {"attention_bias": True, "mlp_bias": True}),
    ],
)
def test_options_of_the_config(tmp_path, device, family, options):
    saved = save(tmp_path, family, **options)
    assert error_of(saved.open(device), saved) < 1e-4


@pytest.mark.parametrize("family", ["Gemma3", "Granite"])
def test_given_embeddings_are_scaled_as_in_transformers(tmp_path, device, family):
    saved = save(tmp_path, family)
    rows = saved.stock.get_input_embeddings()(torch.tensor(PROMPTS[1]))
    (result,) = saved.open(device).generate({"prompt_embeds": rows}, greedy(8))
    assert result.outputs[0].token_ids == saved.greedy(PROMPTS[1], 8)


def test_phi3_makes_its_keys_again_when_it_outgrows_the_short_factors(tmp_path, device):
    """So every token is what a whole pass over the tokens before it gives."""
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 5.0, 9.0]}
    scaling = {"rope_scaling": {"type": "longrope", **factors}, "original_max_position_embeddings": 20}
    saved = save(tmp_path, "Phi3", **scaling, rope_theta=100.0, sliding_window=None)
    prompts = token_lists(3, 17, 19, 20, 21)
    prompts.append(prompts[1])
    expected = [saved.greedy(ids, 8, use_cache=False) for ids in prompts]
    for options in ({}, {"max_num_batched_tokens": 16}):
        assert tokens_of(saved.open(device, **options), prompts, greedy(8)) == expected


def test_phi3_reuses_the_last_turn_beyond_its_original_length(tmp_path, device):
    """But never the pages of a turn that ended with the short factors."""
    scaling = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 5.0, 9.0]}
    options = {"rope_scaling": scaling, "original_max_position_embeddings": 40, "rope_theta": 100.0}
    saved = save(tmp_path, "Phi3", **options, sliding_window=None)
    llm, (ids,) = saved.open(device), token_lists(90)
    # Only whole pages are shared: 16 tokens on the CPU, and 32 on a GPU.
    for length, cached in ((34, 0), (50, 0), (70, 48 if device == "cpu" else 32), (90, 64)):
        (result,) = llm.generate({"prompt_token_ids": ids[:length]}, greedy(3))
        assert result.num_cached_tokens == cached
        assert result.outputs[0].token_ids == saved.greedy(ids[:length], 3, use_cache=False)


@pytest.fixture(scope="module")
def multimodal(tmp_path_factory):
    """A Gemma 3 with the config and the names of those from 4B up."""
    folder = tmp_path_factory.mktemp("gemma3")
    text = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 6}
    text |= {"head_dim": 16, "sliding_window": 6, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": {"model_type": "gemma3_text", **text},
        "vision_config": {"model_type": "siglip_vision_model", "image_size": 8, "patch_size": 2, **vision},
        "mm_tokens_per_image": 4,
        "eos_token_id": [],
    }
    (folder / "config.json").write_text(json.dumps(config))
    model = randomize(transformers.Gemma3ForConditionalGeneration(transformers.AutoConfig.from_pretrained(folder)))
    model.save_pretrained(folder / "saved")
    tensors = {
        name.removeprefix("model.").replace("language_model.", "language_model.model."): each
        for name, each in model.state_dict().items()
        if name != "lm_head.weight"
    }
    save_file(tensors, folder / "model.safetensors")
    return Saved(folder, model, save_tokenizer(folder, byte_level_tokenizer()))


def test_the_text_stack_of_a_multimodal_gemma(tmp_path, device, multimodal):
    state = {name: each.clone() for name, each in multimodal.stock.state_dict().items()}
    for folder in (
        multimodal.folder,
        multimodal.folder / "saved",
        rewrite(multimodal, tmp_path / "held", state).folder,
    ):
        llm = opsmith.LLM(folder, device=device)
        assert llm.max_model_len == 131072
        assert error_of(llm, multimodal) < 1e-4


def test_gemma_in_float16_with_values_beyond_its_range(tmp_path, device):
    """The stream, the MLP's inner values and its outputs all overflow, as the real models' do."""
    saved = save(tmp_path, "Gemma3")
    for block in saved.stock.model.layers:
        for part in (block.post_attention_layernorm, block.post_feedforward_layernorm):
            part.weight.mul_(2e4)
        for part in (block.mlp.gate_proj, block.mlp.up_proj):
            part.weight.mul_(200)
    saved.stock.half().save_pretrained(tmp_path)
    assert not saved.stock(torch.tensor(PROMPTS[-1:])).logits.isfinite().all()
    saved.stock.float()
    assert error_of(saved.open(device, dtype="float16"), saved) < 0.02


@pytest.mark.usefixtures("float_products")
@pytest.mark.parametrize(
    ("family", "weights"),
    [
        *(("Qwen2Moe", weights) for weights in ("bfloat16", "int8", "fp8_e4m3", "fp6_e3m2")),
        *((family, "int4") for family in OTHERS),
    ],
)
def test_weights_are_the_quantizers_and_routers_stay_floats(tmp_path, device, family, weights):
    def decoded(name, values):
        if name == "lm_head.weight" and weights != "bfloat16":
            return opsmith.quant.quantize(values, "int8", group_size=128).dequantize()
        if not is_quantized(name) and name != "lm_head.weight":
            return values
        if weights == "bfloat16":
            return values.bfloat16().float()
        layout = ("int4_zero_point", 64) if weights == "int4" else (weights, 128)
        return opsmith.quant.quantize(values.to(device), layout[0], group_size=layout[1]).dequantize().cpu()

    saved = save(tmp_path / "source", family, tie_word_embeddings=False)
    tensors = {name: decoded(name, each) for name, each in tensors_in(saved.folder).items()}
    llm = saved.open(device, weights=weights, calibration=False)
    assert error_of(llm, with_stock_of(saved, tmp_path / "decoded", tensors)) < 1e-3 < error_of(llm, saved)


@pytest.mark.usefixtures("float_products", "makers_packages")
@pytest.mark.parametrize(
    ("family", "packer"),
    [
        ("Mixtral", Awq(32)),
        ("Qwen2Moe", Gptq(group=32)),
        ("Qwen3Moe", Fp8(None)),
        ("Qwen3Moe", Compressed("pack-quantized", num_bits=4, group_size=32)),
        ("Gemma3", Awq(32)),
        ("Phi3", Gptq(group=32, desc_act=True)),
        ("Granite", Compressed("float-quantized", type="float", strategy="channel")),
    ],
)
def test_quantized_checkpoints(tmp_path, device, family, packer):
    saved = save(tmp_path / "source", family, **WHOLE_GROUPS)
    packed, decoded = packed_by(lambda _: packer, saved)
    llm = rewrite(saved, tmp_path / "packed", packed, quantization_config=packer.config).open(device)
    assert error_of(llm, with_stock_of(saved, tmp_path / "decoded", decoded)) < 1e-3


def packed_by(packer_of, saved):
    packed, decoded = tensors_in(saved.folder), tensors_in(saved.folder)
    for name in filter(is_quantized, decoded):
        if packer := packer_of(name):
            tensors, decoded[name] = packer(packed.pop(name), seed=0)
            packed |= {name.removesuffix("weight") + suffix: each for suffix, each in tensors.items()}
    return packed, decoded


@pytest.mark.usefixtures("makers_packages")
def test_experts_that_cannot_be_stacked_are_refused(tmp_path):
    saved = save(tmp_path / "source", "Mixtral", **WHOLE_GROUPS)
    for folder, packer, plain, words in [
        ("reordered", Gptq(group=32, desc_act=True), "none", r'experts\.0\.w1\.g_idx" scatters an expert\'s groups'),
        ("mixed", Gptq(group=32), "1.block_sparse_moe.experts.2.w2", r'experts\.2\.w2\.weight" is F32 and .* is int4'),
    ]:
        packed, _ = packed_by(lambda name: None if plain in name else packer, saved)  # noqa: B023
        with pytest.raises(ValueError, match=words):
            rewrite(saved, tmp_path / folder, packed, quantization_config=packer.config).open()


def quantized(saved, folder, *words):
    """The command's checkpoint, and the tensors that compressed-tensors decodes from it."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    assert quantize_command.main([str(saved.folder), "--out", str(folder), *map(str, words)]) == 0
    config = QuantizationConfig(**json.loads((folder / "config.json").read_bytes())["quantization_config"])
    decode = BaseCompressor.get_value_from_registry(config.format).decompress
    tensors = tensors_in(folder)
    for module in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        own = {name[len(module) + 1 :]: tensors.pop(name) for name in [*tensors] if name.startswith(f"{module}.weight")}
        tensors[f"{module}.weight"] = decode(own, config.config_groups["group_0"])["weight"]
    return tensors


@pytest.mark.usefixtures("float_products")
@pytest.mark.parametrize("family", OTHERS)
def test_each_matrix_is_calibrated_on_its_own_inputs(tmp_path, device, family):
    """A short text's inputs span few directions, and GPTQ moves the errors out of those."""
    saved = save(tmp_path / "source", family, **WHOLE_GROUPS)
    (tmp_path / "text").write_text("the smith heats the iron " * 16)
    options = ("--weights=int4", "--device", device)
    fitted = quantized(saved, tmp_path / "fitted", *options, "--calibration", tmp_path / "text")
    nearest = quantized(saved, tmp_path / "nearest", *options, "--no-calibration")
    assert (
        error_of(opsmith.LLM(tmp_path / "fitted", device=device), with_stock_of(saved, tmp_path / "a", fitted)) < 1e-3
    )

    source = tensors_in(saved.folder)
    inputs = inputs_of_matrices(saved, source, saved.tokenizer((tmp_path / "text").read_text()).input_ids)
    assert inputs.keys() == set(filter(is_quantized, source))
    for name, x in inputs.items():
        errors = [(x @ (each[name] - source[name]).T).norm() for each in (fitted, nearest)]
        if len(x) == 0:
            assert torch.equal(fitted[name], nearest[name])
        elif len(x) >= 16:
            assert errors[0] < 0.85 * errors[1], name


def inputs_of_matrices(saved, source, ids):
    """By the names in the checkpoint, from transformers' model."""
    model, inputs = copy.deepcopy(saved.stock), {}

    def note_experts(name, x, picks):
        is_old = f"{name}.0.gate_proj.weight" not in source
        name = name.replace(".mlp.", ".block_sparse_moe.") if is_old else name
        for expert in range(model.config.num_experts):
            leaves = ("w1", "w3", "w2") if is_old else ("gate_proj", "up_proj", "down_proj")
            gate, up, down = (f"{name}.{expert}.{leaf}.weight" for leaf in leaves)
            own = inputs[gate] = inputs[up] = x[(picks == expert).any(1)]
            inputs[down] = torch.nn.functional.silu(own @ source[gate].T) * (own @ source[up].T)

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, given, name=name: note_experts(name, *given[:2]))
        elif is_quantized(key := f"{name}.weight"):
            module.register_forward_pre_hook(lambda _, given, key=key: inputs.update({key: given[0].flatten(0, -2)}))
    model(torch.tensor([ids]))
    return inputs


def test_an_expert_that_no_sample_reaches_keeps_its_nearest_codes(tmp_path, device):
    saved = save(tmp_path / "source", "Qwen3Moe", **WHOLE_GROUPS)
    (tmp_path / "text").write_text("t")  # two tokens have four picks, among six experts
    options = ("--weights=int4", "--device", device)
    fitted = quantized(saved, tmp_path / "fitted", *options, "--calibration", tmp_path / "text")
    nearest = quantized(saved, tmp_path / "nearest", *options, "--no-calibration")
    source = tensors_in(saved.folder)
    for name, x in inputs_of_matrices(saved, source, saved.tokenizer("t").input_ids).items():
        assert torch.equal(fitted[name], nearest[name]) == (len(x) == 0)
        assert (fitted[name] - source[name]).norm() < 0.15 * source[name].norm()


@pytest.mark.usefixtures("float_products")
@pytest.mark.parametrize(("family", "weights"), [("Mixtral", "int8"), ("Qwen2Moe", "int8"), ("multimodal", "int4")])
def test_transformers_reads_what_the_command_saves(tmp_path, device, multimodal, family, weights):
    """It reads no experts with zero points."""
    saved = multimodal if family == "multimodal" else save(tmp_path / "source", family, **WHOLE_GROUPS)
    quantized(saved, tmp_path / "out", "--weights", weights, "--device", device)
    theirs, report = type(saved.stock).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert error_of(opsmith.LLM(tmp_path / "out", device=device), Saved(tmp_path / "out", theirs, None)) < 1e-3
