"""`LLM(weights="int4")`, `opsmith quantize` and `save_quantized`. compressed-tensors itself reads what they save."""

import copy
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from inference.helpers import assert_close, tiny_model
from inference.quantized import matrices_of
from safetensors.torch import load_file

import opsmith
from opsmith.llm import quantize_command

from .folders import PROSE, greedy, save, token_lists

# A row of the MLP has a whole group of 128 and a short one.
SIZES = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2}
IDS = torch.tensor(token_lists(20))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save(tmp_path_factory.mktemp("source"), "Qwen2", **SIZES)


def quantize(*words):
    return quantize_command.main(list(map(str, words)))


def logprobs_of(llm):
    output = llm.generate({"prompt_token_ids": IDS[0].tolist()}, greedy(6, logprobs=0))[0].outputs[0]
    return output.token_ids, output.cumulative_logprob


def in_transformers(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def contents_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize(("weights", "tied"), [("int4", True), ("int4", False), ("int8", False), ("fp8_e4m3", True)])
def test_a_saved_model_has_the_same_weights_in_transformers_and_here(tmp_path, device, weights, tied):
    engine = opsmith.init_inference(
        tiny_model(device, family="Qwen2", tie_word_embeddings=tied, vocab_size=320, **SIZES), weights=weights
    )
    opsmith.save_quantized(engine, tmp_path / "new" / "Zoë's")
    folder, expected = tmp_path / "new" / "Zoë's", opsmith.restore(copy.deepcopy(engine.module)).cpu()
    assert sorted(contents_of(folder)) == ["config.json", "generation_config.json", "model.safetensors"]
    assert_close(in_transformers(folder)(IDS).logits, expected(IDS).logits)
    decoded = in_transformers(folder, quantization_config=transformers.CompressedTensorsConfig(dequantize=True))
    # Some releases of transformers keep the scales beside the decoded weights.
    theirs = {name: decoded.state_dict()[name] for name in expected.state_dict()}
    for state in (theirs, opsmith.from_pretrained(folder, device=device).state_dict()):
        torch.testing.assert_close(dict(state), dict(expected.state_dict()), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_int4s_scales_survive_a_16_bit_model(tmp_path, source, dtype):
    fast = opsmith.init_inference(copy.deepcopy(source.stock), dtype, "int4").module
    opsmith.save_quantized(fast, tmp_path)
    assert {each.dtype for name, each in load_file(tmp_path / "model.safetensors").items() if "scale" in name} == {
        dtype
    }
    theirs = in_transformers(tmp_path)
    theirs(IDS)
    for loaded, ours in zip(matrices_of(theirs), matrices_of(fast), strict=True):
        assert torch.equal(loaded.weight, ours.weight)


@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_llm_calibrates_itself_repeatably_and_takes_texts(tmp_path, device, family):
    saved = save(tmp_path, family)
    ids = saved.tokenizer(PROSE * 3).input_ids
    options = [{}, {"max_model_len": 30}, {"calibration": False}, {"calibration": PROSE * 3}, {"calibration": [ids]}]
    own, again, plain, by_text, by_ids = (logprobs_of(saved.open(device, weights="int4", **each)) for each in options)
    assert own == again != plain != by_text == by_ids


@pytest.mark.usefixtures("float_products")
@pytest.mark.parametrize("family", ["GPT2", "Mistral"])
def test_llm_calibrates_as_init_inference_does(tmp_path, device, family):
    saved, samples = save(tmp_path, family), token_lists(40, 1, 7, 100)
    tokens, found = logprobs_of(saved.open(device, weights="int4", calibration=samples))

    def logprob_with(calibration):
        model = opsmith.init_inference(copy.deepcopy(saved.stock).to(device), weights="int4", calibration=calibration)
        return replace(saved, stock=model).log_softmax(IDS[0].tolist(), tokens)[range(6), tokens].sum().item()

    assert abs(found - logprob_with([torch.tensor([each]) for each in samples])) < 0.1 * abs(
        found - logprob_with(False)
    )


def test_the_command_saves_what_init_inference_makes_of_the_same_text(tmp_path, source, device):
    (tmp_path / "text").write_bytes(("\ufeff" + PROSE + "\r\n" + PROSE).encode())
    before, out = contents_of(source.folder), tmp_path / "out"
    assert (
        quantize(source.folder, "--weights=int4", "--out", out, "--device", device, "--calibration", tmp_path / "text")
        == 0
    )
    assert contents_of(source.folder) == before
    assert {name for name, content in contents_of(out).items() if before[name] != content} == {
        "config.json",
        "model.safetensors",
    }
    assert set(contents_of(out)) == set(before)

    ids = source.tokenizer(PROSE + "\n" + PROSE, return_tensors="pt").input_ids
    expected = opsmith.init_inference(copy.deepcopy(source.stock).to(device), weights="int4", calibration=ids).module
    theirs = in_transformers(out)
    assert_close(theirs(IDS).logits, opsmith.restore(opsmith.from_pretrained(out, device="cpu"))(IDS).logits)
    for loaded, ours in zip(matrices_of(theirs), matrices_of(expected), strict=True):
        assert (loaded.weight == ours.weight.cpu()).all(1).float().mean() > 0.8
    assert torch.equal(theirs.lm_head.weight, source.stock.lm_head.weight)
    assert opsmith.LLM(out, device=device).generate(PROSE, greedy(3))[0].outputs[0].token_ids


def test_the_command_keeps_every_chat_template(tmp_path):
    saved, templates = save(tmp_path / "source", "Qwen2", **SIZES), {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    saved.tokenizer.chat_template = templates
    saved.tokenizer.save_pretrained(saved.folder)
    assert quantize(saved.folder, "--weights=int8", "--device=cpu", "--out", tmp_path / "out") == 0
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == templates


def test_the_command_needs_no_torch_and_a_killed_one_leaves_no_model(tmp_path, source):
    out, words = tmp_path / "out", ["quantize", str(source.folder), "--weights=int4", "--device=cpu", "--out"]
    start = "import os, runpy, sys; sys.modules['torch'] = sys.modules['numpy'] = None;"
    run = "runpy.run_module('opsmith', run_name='__main__')"
    killed = subprocess.run([sys.executable, "-c", f"{start} os.fsync = lambda _: os._exit(9); {run}", *words, out])
    assert killed.returncode == 9
    assert all(each.name.startswith(".opsmith-draft") for each in out.iterdir())
    subprocess.run([sys.executable, "-c", start + run, *words, out], check=True)
    assert set(contents_of(out)) == set(contents_of(source.folder))


def test_the_command_names_what_it_refuses_and_changes_nothing(tmp_path, source, capsys):
    assert quantize(source.folder, "--weights=int8", "--out", tmp_path / "done", "--device=cpu") == 0
    (tmp_path / "utf16").write_text(PROSE, encoding="utf-16")
    (tmp_path / "text").write_text(PROSE, encoding="utf-8")
    (tmp_path / "blank").write_text("\n")
    gpt2, ragged = save(tmp_path / "gpt2", "GPT2"), save(tmp_path / "ragged", "Llama", intermediate_size=72)
    before, out = contents_of(source.folder), tmp_path / "out"
    for words, message in [
        ([source.folder, "--out", source.folder / ".." / source.folder.name], "already has a config.json"),
        ([source.folder, "--out", ""], "is empty"),
        ([source.folder, "--out", tmp_path / "text"], "exists"),
        ([tmp_path / "done"], "quantized already"),
        ([gpt2.folder], "cannot hold GPT-2's Conv1D"),
        ([ragged.folder], 'down_proj" has 72'),
        ([source.folder, "--calibration", tmp_path / "utf16"], "is not UTF-8"),
        ([source.folder, "--calibration", tmp_path / "blank"], "holds no text"),
        ([source.folder, "--calibration", tmp_path / "text", "--weights=int8"], "calibration is for"),
    ]:
        assert quantize("--weights=int4", "--device=cpu", "--out", out, *words) == 1
        assert message in capsys.readouterr().err
        assert not out.exists()
    assert contents_of(source.folder) == before


@pytest.mark.parametrize(
    ("calibration", "message"),
    [([], "from 1 to"), ([[5, 320]], "the token 320"), ([{"prompt_embeds": [[0.0] * 64]}], "texts and token ids")],
)
def test_llm_refuses_bad_samples(source, calibration, message):
    with pytest.raises(ValueError, match=message):
        source.open(weights="int4", calibration=calibration)


def test_save_quantized_names_what_it_refuses(tmp_path, source):
    for weights, message in [(None, "no quantized matrices"), ("fp6_e3m2", "cannot hold fp6_e3m2")]:
        with pytest.raises(ValueError, match=message):
            opsmith.save_quantized(
                opsmith.init_inference(copy.deepcopy(source.stock), weights=weights), tmp_path / "out"
            )
    with pytest.raises(FileExistsError, match=r"config\.json"):
        opsmith.save_quantized(opsmith.init_inference(copy.deepcopy(source.stock), weights="int8"), source.folder)
    assert not any(tmp_path.iterdir())


def test_the_first_checkpoint_that_was_saved_opens_with_its_values():
    """Users have such files, so never make it anew."""
    folder = Path(__file__).parents[2] / "data" / "version1" / "saved_int4"
    assert json.loads((folder / "config.json").read_bytes())["quantization_config"]["version"] == "0.21.0"
    state = opsmith.from_pretrained(folder, device="cpu").state_dict()
    expected = load_file(folder.with_suffix(".safetensors"))
    torch.testing.assert_close({name: state[name] for name in expected}, expected, rtol=0, atol=0)
