"""The unmodified XTTS with `use_deepspeed=True`, under the real DeepSpeed if it is installed, else the stand-in."""

import copy
import functools
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import opsmith.deepspeed
from opsmith import _bridge
from opsmith.inference.speech import xtts
from opsmith.inference.stack import Stack

example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "xtts.py"))
CODES = 12
SPEECH = ("Hello there, said the small model to the large one.", "en")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Stock on fp16-rounded weights, and ours, both loaded from one checkpoint as a user would load it."""
    opsmith.deepspeed.enable()
    folder = tmp_path_factory.mktemp("xtts")
    torch.manual_seed(0)
    source = example["random_xtts"](small=True)
    with torch.no_grad():
        # At their first size the blocks hardly change the codes.
        for weight in source.gpt.gpt.h.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    source.tokenizer.tokenizer.save(str(folder / "vocab.json"))
    torch.save({"model": source.state_dict()}, folder / "model.pth")

    def load(use_deepspeed):
        model = type(source)(source.config)
        model.load_checkpoint(source.config, checkpoint_dir=str(folder), use_deepspeed=use_deepspeed)
        model.gpt.max_gen_mel_tokens = CODES
        return model

    stock, ours = load(False), load(True)
    stock.gpt.gpt_inference.half().float()
    # XTTS gives a wrong size here, on which the beam search of transformers 5 fails. Only the reference needs the fix.
    stock.gpt.gpt_inference.config.vocab_size = stock.gpt.num_audio_tokens
    (folder / "model.pth").unlink()
    return stock, ours


@pytest.fixture
def stock(models, device):
    return models[0].to(device)


@pytest.fixture
def ours(models, device):
    """Its blocks must stay on the kernels, so agreement with `stock` is their doing."""
    engine = models[1].gpt.ds_engine
    before = engine.stats()["blocks"]
    yield models[1].to(device)
    assert engine.stats()["blocks"] != before
    assert "stock" not in engine.stats()["blocks"]


@pytest.fixture
def voice(device):
    torch.manual_seed(1)
    return torch.randn(1, 32, 128).to(device), torch.randn(1, 512, 1).to(device)


def count_calls(monkeypatch, kind, name):
    calls, method = [], getattr(kind, name)
    monkeypatch.setattr(kind, name, lambda *args, **kwargs: calls.append(name) or method(*args, **kwargs))
    return calls


def codes(model, voice, **options):
    torch.manual_seed(2)
    text = torch.tensor([model.tokenizer.encode(*SPEECH)], device=model.device)
    with torch.no_grad():
        return model.gpt.generate(voice[0], text, repetition_penalty=10.0, **options).tolist()


def assert_close(found, expected, share):
    found, expected = torch.as_tensor(found), torch.as_tensor(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=share * float(expected.abs().max()))


def test_greedy_codes_come_from_our_kernels_and_equal_stock(stock, ours, voice, monkeypatch):
    steps, picks = count_calls(monkeypatch, Stack, "step"), count_calls(monkeypatch, _bridge, "pick_tokens")
    found = codes(ours, voice, do_sample=False)
    assert (len(steps), len(picks)) == (0, CODES)
    assert found == codes(stock, voice, do_sample=False)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.75, "top_k": 50, "top_p": 0.85},
        {"do_sample": True, "num_return_sequences": 3},
        {"do_sample": False, "num_beams": 3},
    ],
    ids=["default sampling", "three sequences", "beams"],
)
def test_other_searches_equal_stock(stock, ours, voice, options):
    assert codes(ours, voice, **options) == codes(stock, voice, **options)


def test_it_ends_at_the_stop_code(stock, ours, voice, monkeypatch):
    [expected] = codes(stock, voice, do_sample=False)
    monkeypatch.setattr(ours.gpt, "stop_audio_token", expected[4])
    assert codes(ours, voice, do_sample=False) == [expected[:5]]


def test_the_gpts_matrices_take_half_the_memory(stock, ours, voice):
    codes(ours, voice, do_sample=False)
    for found, expected in zip(ours.gpt.gpt.h.parameters(), stock.gpt.gpt.h.parameters(), strict=True):
        if expected.dim() == 2:
            assert 2 * found.store.matrix.nbytes == expected.nbytes
            assert torch.equal(found, expected)


def test_a_patch_of_the_wrapper_takes_effect(stock, ours, voice, monkeypatch):
    before, kind = codes(ours, voice, do_sample=False), type(stock.gpt.gpt_inference)
    prepare = kind.prepare_inputs_for_generation

    @functools.wraps(prepare)
    def shifted(wrapper, input_ids, *args, **kwargs):
        return prepare(wrapper, (input_ids - 1).abs(), *args, **kwargs)

    monkeypatch.setattr(kind, "prepare_inputs_for_generation", shifted)
    assert codes(ours, voice, do_sample=False) == codes(stock, voice, do_sample=False) != before


def test_a_streamers_edit_takes_effect(stock, ours, voice, monkeypatch):
    def edited_midway(model):
        norm, seen = model.gpt.gpt.h[1].ln_2, []

        def put(tokens):
            seen.append(tokens)
            if len(seen) == 4:
                patch.setattr(norm, "eps", 1e3)

        with monkeypatch.context() as patch:
            return codes(model, voice, do_sample=False, streamer=SimpleNamespace(put=put, end=list))

    assert edited_midway(ours) == edited_midway(stock) != codes(ours, voice, do_sample=False)


def test_whole_utterance(stock, ours, voice):
    found, expected = (model.inference(*SPEECH, *voice, do_sample=False) for model in (ours, stock))
    assert_close(found["gpt_latents"], expected["gpt_latents"], 1e-4)
    torch.testing.assert_close(found["wav"], expected["wav"], rtol=0, atol=1e-4)
    assert_close(found["wav"], expected["wav"], 1e-2)


def stream(model, voice, **options):
    torch.manual_seed(2)
    latents = []
    with model.hifigan_decoder.register_forward_pre_hook(lambda _, inputs: latents.append(inputs[0])):
        chunks = list(model.inference_stream(*SPEECH, *voice, stream_chunk_size=7, **options))
    return chunks, latents[-1], torch.rand(1, device=model.device)


def assert_same_stream(found, expected):
    assert list(map(len, found[0])) == list(map(len, expected[0]))
    assert_close(found[1], expected[1], 1e-4)
    torch.testing.assert_close(torch.cat(found[0]), torch.cat(expected[0]), rtol=0, atol=1e-4)
    assert found[2] == expected[2]


@pytest.mark.parametrize("options", [{}, {"do_sample": False}], ids=["default", "it samples all the same"])
def test_streaming_takes_our_loop(stock, ours, voice, monkeypatch, options):
    steps = count_calls(monkeypatch, Stack, "step")
    found = stream(ours, voice, **options)
    assert (len(steps), len(found[0])) == (0, 2)
    assert_same_stream(found, stream(stock, voice, **options))


def test_a_stream_ends_at_the_stop_code(stock, ours, voice, monkeypatch):
    [expected] = codes(stock, voice, do_sample=False)
    for model in (stock, ours):
        monkeypatch.setattr(model.gpt, "stop_audio_token", expected[8])
    found = stream(ours, voice, top_k=1)
    assert found[1].shape[1] == 9
    assert_same_stream(found, stream(stock, voice, top_k=1))


def test_a_stream_outlasts_another_that_is_dropped(stock, ours, voice):
    kept, dropped = (ours.inference_stream(*SPEECH, *voice, stream_chunk_size=7, top_k=1) for _ in range(2))
    chunks = [next(kept)]
    next(dropped)
    dropped.close()
    expected = torch.cat(stream(stock, voice, top_k=1)[0])
    torch.testing.assert_close(torch.cat([*chunks, *kept]), expected, rtol=0, atol=1e-4)


def test_an_unknown_stream_keeps_its_loop_on_our_kernels(stock, ours, voice, monkeypatch):
    monkeypatch.setattr(xtts, "_DIGESTS", ())
    with pytest.warns(opsmith.FallbackWarning, match="differs from the one in coqui-tts 0.28.0"):
        assert_same_stream(stream(ours, voice), stream(stock, voice))


def test_a_copy_generates_from_its_own_prefix(stock, ours, voice, monkeypatch):
    codes(ours, (-voice[0],), do_sample=False)
    monkeypatch.setitem(ours._modules, "gpt", copy.deepcopy(ours.gpt))
    assert codes(ours, voice, do_sample=False) == codes(stock, voice, do_sample=False)


def test_eval_builds_a_new_wrapper_that_still_runs_on_the_kernels(stock, ours, voice, monkeypatch):
    monkeypatch.setitem(ours.gpt._modules, "gpt_inference", ours.gpt.gpt_inference)
    ours.eval()
    expected = codes(stock, voice, do_sample=False)
    assert codes(ours, voice, do_sample=False) == expected
    opsmith.init_inference(ours.gpt)
    picks = count_calls(monkeypatch, _bridge, "pick_tokens")
    assert (codes(ours, voice, do_sample=False), len(picks)) == (expected, CODES)


def test_example(device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["xtts.py", "--small", "--codes", "4", "--runs", "1"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    picks = count_calls(monkeypatch, _bridge, "pick_tokens")
    example["main"]()
    rows = capsys.readouterr().out.splitlines()[-3:]
    assert [row[:24].strip() for row in rows] == ["GPT part", "whole utterance", "first audio, streaming"]
    # A warm-up and a run, of the utterance and of the stream.
    assert len(picks) == 2 * 2 * 4
