"""The families that the other files do not sweep: each beside stock transformers, and what sets it apart."""

import copy

import pytest
import torch
import transformers

import opsmith
from opsmith.quant import quantize

from .families import OTHERS, TRANSFORMERS, VOCABULARY, WINDOW, for_existing, tiny_config
from .helpers import (
    Pair,
    accelerate,
    as_reference,
    assert_close,
    decode,
    falls_back_once,
    generate,
    in_our_loop,
    left_padded,
    positions_of,
    randomize,
    recorded_fallbacks,
    reference_copy,
    relative_error,
    step,
    tiny_model,
    tokens,
)
from .quantized import CODES, assert_same_state, stored_formats

ROUTERS = ("gate.weight", "shared_expert_gate.weight")


def assert_generates_like_stock(pair, device, **options):
    ids, mask = left_padded([0, 3], WINDOW + 2, device)
    options = {"attention_mask": mask, "max_new_tokens": 6, "pad_token_id": 0, "do_sample": False, **options}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    expected = generate(pair.stock, ids, **options)
    with in_our_loop(pair.engine):
        actual = generate(pair.engine, ids, **options)
    assert_close((actual.sequences, actual.logits), (expected.sequences, expected.logits))


def stored_pair(model, format):
    """The stock model has the values that the matrices decode to."""
    stock = reference_copy(model)
    for name, weight in stock.model.layers.named_parameters():
        if weight.dim() > 1 and not name.endswith(ROUTERS):
            weight.copy_(quantize(weight, CODES.get(format, format)).dequantize())
    stock.lm_head.weight.copy_(quantize(stock.lm_head.weight, "int8").dequantize())
    return Pair(stock, model, opsmith.init_inference(model, weights=format, calibration=False))


@for_existing(*OTHERS)
def test_padded_calls_and_generation_equal_stock(pair, device):
    places = [each.data_ptr() for each in pair.fast.parameters()]
    ids, mask = left_padded([0, 4], 2 * WINDOW + 3, device)
    pair.assert_agree(lambda model: decode(model, ids, 2 * WINDOW, mask)[mask.bool()])
    embeddings = pair.stock.get_input_embeddings()(ids[:1])
    pair.assert_agree(lambda model: model(inputs_embeds=embeddings, output_hidden_states=True).hidden_states)
    assert_generates_like_stock(pair, device)
    pair.assert_agree(lambda model: generate(model, inputs_embeds=embeddings, max_new_tokens=3, pad_token_id=0))
    assert places == [each.data_ptr() for each in pair.fast.parameters()]
    assert "stock" not in pair.engine.stats()["blocks"]


@for_existing(*OTHERS)
def test_outputs_and_caches_have_the_stock_forms(pair, device):
    ids, forms = tokens(2, WINDOW + 3, device), []
    for first, second in ((pair.fast, pair.stock), (pair.stock, pair.fast)):
        _, cache = step(first, ids[:, :-1])
        assert_close(step(second, ids[:, -1:], cache)[0], pair.stock(ids).logits[:, -1:])
        outputs = (first.model(ids), first.model(ids, None, None, transformers.DynamicCache(), use_cache=False))
        forms.append([(type(each), list(each), isinstance(each[-1], tuple)) for each in outputs])
    assert forms[0] == forms[1]


@for_existing(*OTHERS)
def test_quantized_weights_are_run_saved_and_restored(family, device, tmp_path, float_products):
    pair = stored_pair(tiny_model(device, family=family, num_hidden_layers=2, **sizes_for_saving(family)), "int4")
    assert_same_state(pair.fast, pair.stock)
    expected = pair.assert_decodes_like_stock()
    assert_generates_like_stock(pair, device)
    opsmith.save_quantized(pair.engine, tmp_path)
    loaded = opsmith.from_pretrained(tmp_path, device=device)
    assert stored_formats(loaded).keys() == {name for name in stored_formats(pair.fast) if ".layers." in name}
    assert_close(decode(loaded, tokens(2, 9, device)), expected)
    restored = as_reference(opsmith.restore(pair.engine))
    assert {type(each) for each in restored.parameters()} == {torch.nn.Parameter}
    assert_close(decode(restored, tokens(2, 9, device)), expected)


def sizes_for_saving(family):
    """The standard's groups must divide a row."""
    return {"intermediate_size": 32} | ({"mlp_only_layers": []} if family == "Qwen2Moe" else {})


@for_existing("Mixtral", "Qwen3Moe", "Gemma3")
def test_from_pretrained_gives_what_transformers_saved(family, device, tmp_path):
    saved = tiny_model(device, family=family, num_hidden_layers=2)
    saved.save_pretrained(tmp_path)
    model, ids = opsmith.from_pretrained(tmp_path, device=device), tokens(1, WINDOW + 2, device)
    assert_same_state(model, saved)
    assert_close(model(ids).logits, as_reference(saved)(ids).logits)


@for_existing("Qwen2Moe", "Gemma3", "Granite")
def test_calibration_brings_the_matrices_closer(family, device, float_products):
    """On its own samples, GPTQ must beat the nearest codes, unless a matrix got the inputs of another."""
    model, ids = tiny_model(device, family=family, num_hidden_layers=2), tokens(2, 48, device) % 8
    exact, errors = reference_copy(model).model(ids)[0], []
    for calibration in (False, [ids]):
        engine = opsmith.init_inference(copy.deepcopy(model), weights="int4", calibration=calibration)
        errors.append((engine.model(ids)[0] - exact).norm(dim=-1).median())
    assert errors[1] < 0.7 * errors[0]


@for_existing("Granite")
def test_multipliers_are_read_where_stock_reads_them(pair, device):
    def change(model):
        model.model.embedding_multiplier, model.config.logits_scaling = 1.5, 4.0
        for block in model.model.layers:
            block.residual_multiplier = 0.9

    assert_generates_like_stock(pair, device)
    pair.change_both(change)
    assert_generates_like_stock(pair, device)
    pair.change_both(lambda model: setattr(model.model.layers[1], "residual_multiplier", 0.1))
    with falls_back_once("multipliers"):
        pair.assert_decodes_like_stock()


@for_existing("Phi3")
def test_longrope_beyond_the_original_length(family, device):
    pairs = tiny_config(family).hidden_size // 8 // (2 if OTHERS[family] else 1)
    scaling = {"type": "longrope", "short_factor": [1.5] * pairs, "long_factor": [4.0] * pairs}
    pair = accelerate(tiny_model(device, family=family, rope_scaling=scaling, original_max_position_embeddings=16))
    if TRANSFORMERS.release < (4, 48):
        with falls_back_once("LongRoPE"):
            pair.assert_decodes_like_stock()
        return
    assert_generates_like_stock(pair, device)
    with recorded_fallbacks() as messages:
        pair.assert_agree(lambda model: generate(model, tokens(1, 14, device), max_new_tokens=6))
    # transformers 4 drops the cache there, and yet goes on from its cache_position.
    assert len(messages) == (TRANSFORMERS.release < (5, 0))


@for_existing("Phi3")
def test_dropout_in_a_block_that_trains(family, device):
    pair = accelerate(tiny_model(device, family=family, resid_pdrop=1.0))
    pair.assert_decodes_like_stock()
    pair.change_both(lambda model: model.model.layers[1].train())
    with falls_back_once("training"):
        pair.assert_decodes_like_stock()


@for_existing("Gemma3")
def test_both_ropes_and_the_logits_cap(family, device):
    pair = accelerate(tiny_model(device, family=family, final_logit_softcapping=2.0))
    assert_generates_like_stock(pair, device)
    for name, _ in pair.stock.named_buffers():
        if name.endswith(("inv_freq", "embed_scale")):
            pair.change_both(lambda model, name=name: model.get_buffer(name).data.mul_(0.5))
    pair.assert_decodes_like_stock()
    assert_generates_like_stock(pair, device)


@for_existing("Gemma3")
@pytest.mark.parametrize(
    ("option", "value", "reason"),
    [("attn_logit_softcapping", 1.0, "soft-capped"), ("use_bidirectional_attention", True, "both ways")],
)
def test_attention_that_the_kernels_lack(family, device, option, value, reason):
    pair = accelerate(tiny_model(device, family=family, **{option: value}))
    with falls_back_once(reason):
        pair.assert_agree(lambda model: model(tokens(1, 9, device)).logits)


@for_existing("Gemma3")
def test_float16_is_right_where_stock_overflows(family, device):
    """As in the published models, the residual stream passes 65,504."""
    model = tiny_model(device, family=family)
    for block in model.model.layers:
        block.post_feedforward_layernorm.weight.mul_(3e4)
    model, ids = model.half(), tokens(2, 9, device)
    exact = reference_copy(model).float()
    expected = exact(ids, output_hidden_states=True)
    assert not reference_copy(model)(ids).logits.isfinite().all()
    engine = opsmith.init_inference(model)
    assert relative_error(decode(model, ids), expected.logits) < 0.01
    assert relative_error(model(ids, output_hidden_states=True).hidden_states[2], expected.hidden_states[2]) < 0.01
    with in_our_loop(engine):
        first = engine.generate(ids, max_new_tokens=1, return_dict_in_generate=True, output_logits=True).logits[0]
    assert relative_error(first, expected.logits[:, -1]) < 0.01


def gemma_that_sees_images(device, **options):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=tiny_config("Gemma3", intermediate_size=32),
        vision_config=transformers.SiglipVisionConfig(**sizes, image_size=8, patch_size=2),
        mm_tokens_per_image=4,
        image_token_index=VOCABULARY - 1,
        **options,
    )
    return randomize(transformers.Gemma3ForConditionalGeneration(config)).to(device)


@for_existing("Gemma3")
def test_the_published_hybrid_cache_leaves_generate_on_the_kernels(family, device):
    ids, mask = left_padded([0, 2], 2 * WINDOW, device)
    options = {"input_ids": ids.clamp(max=VOCABULARY - 2), "attention_mask": mask, "max_new_tokens": 4}
    for model in (tiny_model(device, family=family), gemma_that_sees_images(device)):
        model.generation_config.update(cache_implementation="hybrid", pad_token_id=0, disable_compile=True)
        pair = accelerate(model)
        pair.assert_agree(lambda model: generate(model, **options))
        assert pair.engine.stats()["blocks"].keys() <= {device, "cuda_persistent"}
        assert "stock" not in pair.engine.stats()["generate"]
        assert model.generation_config.cache_implementation == "hybrid"


@for_existing("Gemma3")
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_calibration_leaves_out_padding_under_the_masks_for_images(family, device, attention):
    ids, mask = left_padded([0, 5], 2 * WINDOW, device)
    ids, models = ids.clamp(max=VOCABULARY - 2), []
    for batches in ([{"input_ids": ids, "attention_mask": mask}], [ids[:1], ids[1:, 5:]]):
        models.append(gemma_that_sees_images(device, attn_implementation=attention))
        opsmith.init_inference(models[-1], weights="int4", calibration=batches)
    assert_same_state(*models)


@for_existing("Gemma3")
def test_the_text_stack_of_a_model_that_sees_images(family, device, tmp_path, float_products):
    pair, image = accelerate(gemma_that_sees_images(device)), VOCABULARY - 1
    ids, mask = left_padded([0, 2], 2 * WINDOW, device)
    ids = ids.clamp(max=image - 1)
    pair.assert_agree(lambda model: generate(model, ids, attention_mask=mask, max_new_tokens=4, pad_token_id=0))
    ids[:, 4:8], pixels = image, torch.linspace(-1, 1, 384, device=device).view(2, 3, 8, 8)
    inputs = {"pixel_values": pixels, "token_type_ids": (ids == image).long(), "attention_mask": mask}
    pair.assert_agree(lambda model: model(ids, position_ids=positions_of(mask), **inputs).logits[mask.bool()])
    pair.assert_agree(lambda model: generate(model, ids, max_new_tokens=4, pad_token_id=0, **inputs))
    stats = pair.engine.stats()
    assert "stock" not in stats["blocks"]
    assert stats["head"][device] > 0
    opsmith.save_quantized(opsmith.init_inference(pair.fast, weights="int8"), tmp_path)
    text, ids = opsmith.from_pretrained(tmp_path, device=device), ids[:, :4]
    assert type(text) is transformers.Gemma3ForCausalLM
    assert_close(text(ids).logits, pair.fast(ids).logits)
