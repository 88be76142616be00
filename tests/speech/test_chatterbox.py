"""The unmodified chatterbox-tts, English and Turbo, on small models with random weights."""

import copy
import wave

import pytest
import torch
from chatterbox.models.t3 import t3 as t3_module

import opsmith
from opsmith.inference.speech import chatterbox

pytestmark = pytest.mark.filterwarnings("error::opsmith.FallbackWarning")
TOKENS = 12
both = pytest.mark.parametrize("turbo", [False, True], ids=["english", "turbo"])


class Pair:
    def __init__(self, stock, voice):
        self.stock, self.ours, self.voice = stock, opsmith.init_inference(copy.deepcopy(stock)), voice

    def codes(self, t3, tokens=TOKENS, **options):
        text = torch.tensor([[255, 7, 30, 12, 99, 0]], device=t3.device)
        if t3.is_gpt:
            return t3.inference_turbo(copy.copy(self.voice), text, max_gen_len=tokens - 1, **options).tolist()
        given = {"t3_cond": copy.copy(self.voice), "text_tokens": text.repeat(2, 1), "max_new_tokens": tokens}
        return t3.inference(**given, **options).tolist()

    def assert_agree(self, seeded, **options):
        expected = seeded(self.codes, self.stock, **options)
        assert seeded(self.codes, self.ours, **options) == expected
        return expected[0][0]

    def assert_only_our_loop_ran(self):
        stats = self.ours.stats()
        assert (list(stats["generate"]), stats["fallbacks"]) == (["opsmith"], {})

    def assert_steps_aside(self, seeded, reason):
        with pytest.warns(opsmith.FallbackWarning, match=reason):
            codes = self.assert_agree(seeded)
        stats = self.ours.stats()
        assert stats["generate"] == {"stock": 1}
        # The English loop asks for attention weights, of which SDPA gives none.
        assert "stock" not in stats["blocks"] and sum(stats["blocks"].values()) >= len(codes) > 1


@pytest.fixture
def pair(models, enlarge, device, turbo):
    torch.manual_seed(0)
    t3 = enlarge(models.chatterbox_t3(True, turbo)).to(device)
    # Few codes are likely, so that they repeat.
    t3.speech_head.weight.data[:8] *= 6
    return Pair(t3, models.chatterbox_voice(t3).to(device=device))


@pytest.mark.parametrize(
    ("turbo", "options"),
    [
        (False, {}),
        (False, {"cfg_weight": 2.0, "min_p": 0.0, "top_p": 0.6, "temperature": 1.0, "repetition_penalty": 3}),
        (False, {"cfg_weight": 0.0, "min_p": 0.3, "top_p": 1.0, "temperature": 2}),
        (True, {}),
        (True, {"top_k": 3, "top_p": 0.8, "temperature": 1.5, "repetition_penalty": 5.0}),
        (True, {"top_k": 0, "top_p": 1.0, "temperature": 0.0, "repetition_penalty": 1.0}),
    ],
)
def test_codes_equal_stock(pair, seeded, options):
    assert len(set(pair.assert_agree(seeded, tokens=40, **options))) > 2
    pair.assert_only_our_loop_ran()


@both
@pytest.mark.parametrize("index", [0, 5])
def test_it_stops_where_stock_does_and_draws_no_more(pair, seeded, index):
    """Turbo goes on after a stop that is its first token, and leaves out the last."""
    codes = pair.assert_agree(seeded)
    pair.stock.hp.stop_speech_token = pair.ours.hp.stop_speech_token = codes[index]
    stopped = pair.assert_agree(seeded)
    assert len(stopped) < TOKENS or index == 0
    pair.assert_only_our_loop_ran()


@both
def test_16_bit_weights(pair, seeded):
    pair.ours = opsmith.init_inference(copy.deepcopy(pair.stock), weights="bfloat16")
    pair.stock.load_state_dict(pair.ours.state_dict())
    pair.assert_agree(seeded)
    pair.assert_only_our_loop_ran()


@both
def test_an_unknown_version_keeps_its_loop_on_our_kernels(pair, seeded, monkeypatch):
    monkeypatch.setattr(chatterbox, "_TURBO_DIGESTS" if pair.stock.is_gpt else "_DIGESTS", ())
    pair.assert_steps_aside(seeded, "differs from the one in chatterbox-tts 0.1.7")


@both
def test_a_hook_on_the_head_takes_effect(pair, seeded):
    for t3 in (pair.stock, pair.ours):
        t3.speech_head.register_forward_hook(lambda module, inputs, logits: -logits)
    pair.assert_steps_aside(seeded, "Linear is hooked")


@both
def test_a_replaced_rule_takes_effect(pair, seeded, monkeypatch):
    monkeypatch.setattr(t3_module, "TopPLogitsWarper", lambda top_p: lambda ids, scores: scores.flip(-1))
    pair.assert_steps_aside(seeded, "TopPLogitsWarper was replaced")


@both
def test_a_silenced_progress_bar_changes_nothing(pair, seeded, monkeypatch):
    monkeypatch.setattr(t3_module, "tqdm", lambda steps, **options: steps)
    pair.assert_agree(seeded)
    pair.assert_only_our_loop_ran()


@both
def test_audio_and_the_example(models, enlarge, example, device, turbo, seeded, tmp_path, monkeypatch, capsys):
    torch.manual_seed(0)
    with torch.device(device):
        model = models.chatterbox(True, turbo)
    head = enlarge(model.t3).speech_head
    # The caller cannot set a length, so the stop code becomes one of a few likely ones.
    head.weight.data[6561:] = 0
    head.weight.data[:16] *= 6
    head.weight.data[[3, 6562]] = head.weight.data[[6562, 3]]

    expected, after = seeded(model.generate, "Hello there.")
    engine = opsmith.init_inference(model)
    found, found_after = seeded(engine.generate, "Hello there.")
    assert found_after == after and expected.abs().max() > 1e-3
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    assert engine.stats()["generate"] == {"opsmith": 1}

    monkeypatch.setattr(type(model), "from_local", lambda folder, device: model)
    seeded(
        example, ["turbo" if turbo else "chatterbox", "Hello there.", "--model", ".", "--out", str(tmp_path / "a.wav")]
    )
    with wave.open(str(tmp_path / "a.wav")) as file:
        assert (file.getframerate(), file.getnframes()) == (24000, expected.shape[1])
