"""The unmodified qwen-tts, loaded by its own `from_pretrained` from a small checkpoint with random weights."""

import copy
import functools
import json
import wave

import pytest
import torch
from qwen_tts import Qwen3TTSModel
from qwen_tts.core.models import Qwen3TTSForConditionalGeneration, Qwen3TTSProcessor
from transformers import EncodecFeatureExtractor, Qwen2TokenizerFast

import opsmith
from opsmith.inference.speech import qwen_tts

pytestmark = pytest.mark.filterwarnings("error::opsmith.FallbackWarning")
FRAMES = 8
SAMPLES_A_FRAME = 1920
TEXTS = ["Hello there.", "Yes.", "A longer one, this."]


@pytest.fixture(scope="module")
def folder(models, enlarge, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    torch.manual_seed(0)
    source = models.qwen_tts(small=True)
    enlarge(source.model).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    # The published config lists these defaults of an older transformers.
    defaults = {"diversity_penalty": 0.0, "num_beam_groups": 1, "max_length": 20, "top_k": 50, "tf_legacy_loss": False}
    config["talker_config"]["code_predictor_config"] |= defaults
    # The package cannot read this part of what it saves.
    (folder / "config.json").write_text(json.dumps(config | {"speaker_encoder_config": {}}))
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": FRAMES + 1}))
    source.model.speech_tokenizer.model.save_pretrained(folder / "speech_tokenizer")
    EncodecFeatureExtractor().save_pretrained(folder / "speech_tokenizer")
    letters = source.processor.backend_tokenizer
    special = dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|im_end|>")
    Qwen3TTSProcessor(Qwen2TokenizerFast(tokenizer_object=letters, **special)).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def stock(folder, device):
    return Qwen3TTSModel.from_pretrained(folder, device_map=device)


@pytest.fixture
def ours(folder, device):
    return opsmith.init_inference(Qwen3TTSModel.from_pretrained(folder, device_map=device))


def talker_inputs(talker, pads=(0, 2, 3)):
    torch.manual_seed(1)
    width, mask = talker.config.hidden_size, torch.arange(6) >= torch.tensor(pads)[:, None]
    inputs = {"inputs_embeds": (len(pads), 6), "trailing_text_hidden": (len(pads), 3), "tts_pad_embed": (1, 1)}
    inputs = {name: torch.randn(*shape, width).to(talker.device, talker.dtype) for name, shape in inputs.items()}
    return inputs | {"attention_mask": mask.long().to(talker.device)}


def codes(tts, texts=TEXTS, **options):
    ids = tts._tokenize_texts(map(tts._build_assistant_text, texts))
    speakers, languages = ["ryan"] * len(texts), ["english"] * len(texts)
    found, _ = tts.model.generate(ids, speakers=speakers, languages=languages, max_new_tokens=FRAMES + 1, **options)
    return [each.tolist() for each in found]


def assert_only_our_loop_ran(engine):
    stats = engine.stats()
    assert (list(stats["generate"]), stats["fallbacks"]) == (["opsmith"], {})


def test_audio_equals_stock(stock, ours, seeded):
    (found, _), after = seeded(ours.generate_custom_voice, TEXTS[0], "ryan")
    (expected, _), expected_after = seeded(stock.generate_custom_voice, TEXTS[0], "ryan")
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    assert after == expected_after
    [other], _ = stock.generate_custom_voice(TEXTS[0], "ryan")
    assert abs(other[:SAMPLES_A_FRAME] - expected[0][:SAMPLES_A_FRAME]).max() > 1e-3
    assert_only_our_loop_ran(ours)
    # The prompt, and then a call for each frame.
    assert sum(ours.stats()["blocks"].values()) == 1 + len(expected[0]) // SAMPLES_A_FRAME


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": False, "subtalker_dosample": False},
        {"do_sample": False, "subtalker_top_p": 0.7, "subtalker_top_k": 0, "non_streaming_mode": True},
        {"top_p": 0.8, "top_k": 9, "temperature": 1.4, "repetition_penalty": 3.0, "subtalker_dosample": False},
    ],
    ids=["default", "greedy", "greedy talker", "greedy predictor"],
)
def test_a_padded_batch_has_stocks_codes(stock, ours, seeded, options):
    assert seeded(codes, ours, **options) == seeded(codes, stock, **options)
    assert_only_our_loop_ran(ours)


@pytest.mark.parametrize(("texts", "frame"), [(TEXTS[:1], 4), (TEXTS[:1], 0), (TEXTS[:1], 1), (TEXTS, 3)])
def test_it_stops_where_stock_does_and_draws_no_more(stock, ours, seeded, texts, frame):
    """The package forbids a stop among the first two codes."""
    stop = seeded(codes, stock, texts)[0][0][frame][0]
    expected = seeded(codes, stock, texts, eos_token_id=stop)
    assert seeded(codes, ours, texts, eos_token_id=stop) == expected != seeded(codes, stock, texts)
    assert_only_our_loop_ran(ours)


@pytest.mark.parametrize("new_tokens", [1, 70])
def test_the_talkers_whole_result_with_a_narrower_predictor(models, enlarge, device, seeded, new_tokens):
    torch.manual_seed(0)
    stock = (
        enlarge(Qwen3TTSForConditionalGeneration(models.qwen_config(True, talker_width=96)).talker).eval().to(device)
    )
    engine = opsmith.init_inference(copy.deepcopy(stock))
    options = {"max_new_tokens": new_tokens, "output_hidden_states": True, "return_dict_in_generate": True}
    options |= talker_inputs(stock) | {"do_sample": True, "suppress_tokens": list(range(64, 1088))}
    found, expected = (seeded(each.generate, **options)[0] for each in (engine, stock))
    assert (type(found), found.keys()) == (type(expected), expected.keys())
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.hidden_states[1:], expected.hidden_states[1:], rtol=1e-3, atol=1e-3)
    keys = (each.past_key_values.layers[-1].keys[:, :, 3:] for each in (found, expected))
    torch.testing.assert_close(*keys, rtol=1e-3, atol=1e-3)
    assert_only_our_loop_ran(engine)


@pytest.mark.parametrize(("dtype", "weights"), [(torch.bfloat16, None), (torch.float32, "bfloat16")], ids=str)
def test_16_bits_stay_close_to_float32(stock, ours, dtype, weights):
    exact, talker = stock.model.talker.bfloat16().float(), ours.model.talker
    opsmith.init_inference(talker, dtype, weights)
    options = {"max_new_tokens": 2, "output_hidden_states": True, "return_dict_in_generate": True}
    (found, found_codes), (expected, expected_codes) = (
        each.generate(**talker_inputs(each), **options).hidden_states[1] for each in (talker, exact)
    )
    same = (found_codes == expected_codes).all(1)
    assert found[-1].dtype == dtype and same.any()
    assert (found[-1] - expected[-1])[same].norm() < 0.05 * expected[-1][same].norm()
    assert_only_our_loop_ran(ours)


def test_a_model_that_asks_for_flash_attention(stock, ours, seeded):
    """As the package's README does. No stock block runs, so it need not be installed."""
    for stack in (ours.model.talker.model, ours.model.talker.code_predictor.model):
        stack.config._attn_implementation = "flash_attention_2"
    assert seeded(codes, ours) == seeded(codes, stock)
    assert_only_our_loop_ran(ours)


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_quantized_weights_take_our_loop(ours, weights):
    engine = opsmith.init_inference(ours, weights=weights)
    assert all(len(frame) == 4 for frames in codes(engine) for frame in frames)
    assert_only_our_loop_ran(engine)


def test_positions_that_differ_between_axes_get_the_stock_blocks(stock, ours, device):
    x, positions = talker_inputs(stock.model.talker)["inputs_embeds"], torch.arange(54, device=device).view(3, 3, 6)
    with torch.no_grad(), pytest.warns(opsmith.FallbackWarning, match="differ between the axes"):
        found, expected = (
            each.model.talker.model(inputs_embeds=x, position_ids=positions)[0] for each in (ours, stock)
        )
    torch.testing.assert_close(found, expected)


def test_scores_that_are_not_finite_raise(ours):
    ours.model.talker.code_predictor.lm_head[1].weight.data[0, 0] = torch.nan
    with pytest.raises(RuntimeError, match="NaN"):
        codes(ours)


def assert_steps_aside(reason, stock, ours, seeded):
    with pytest.warns(opsmith.FallbackWarning, match=reason):
        assert seeded(codes, ours) == seeded(codes, stock)
    assert ours.stats()["generate"] == {"stock": 1}
    assert "stock" not in ours.stats()["blocks"]


def test_an_unknown_version_keeps_its_loop_on_our_kernels(stock, ours, seeded, monkeypatch):
    monkeypatch.setattr(qwen_tts, "_DIGESTS", ())
    assert_steps_aside("differs from the one in qwen-tts 0.1.1", stock, ours, seeded)


def test_a_patch_of_the_predictor_takes_effect(stock, ours, seeded, monkeypatch):
    kind = type(stock.model.talker.code_predictor)
    forward = kind.forward

    @functools.wraps(forward)
    def negated(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.logits.neg_()
        return output

    monkeypatch.setattr(kind, "forward", negated)
    assert_steps_aside("forward was replaced", stock, ours, seeded)


def test_a_hook_on_a_head_takes_effect(stock, ours, seeded):
    for each in (stock, ours):
        each.model.talker.codec_head.register_forward_hook(lambda module, inputs, logits: -logits)
    assert_steps_aside("Linear is hooked", stock, ours, seeded)


def test_another_option_gets_the_packages_loop(stock, ours, seeded):
    for each in (stock, ours):
        each.model.talker.code_predictor.generation_config.no_repeat_ngram_size = 1
    assert_steps_aside("given no_repeat_ngram_size", stock, ours, seeded)


def test_restore(stock, ours, seeded):
    tts = opsmith.restore(ours)
    assert type(tts) is Qwen3TTSModel and "generate" not in vars(tts.model.talker)
    assert seeded(codes, tts) == seeded(codes, stock)


def test_example(example, folder, tmp_path, capsys):
    example(["qwen", "Hello there.", "--model", folder, "--out", str(tmp_path / "a.wav")])
    with wave.open(str(tmp_path / "a.wav")) as file:
        assert file.getframerate() == 24000 and 2 <= file.getnframes() / SAMPLES_A_FRAME <= FRAMES
    assert "'generate': {'opsmith': 1}" in capsys.readouterr().out
