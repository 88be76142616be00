"""Checkpoints in the forms that transformers and safetensors write. tests/cpp/model has the damaged ones."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from inference.families import OTHERS, SHAPED_LIKE_LLAMA, tiny_config
from inference.helpers import randomize, tiny_model
from safetensors.torch import load_file, save_file

import opsmith

from .folders import greedy, token_lists

(PROMPT,) = token_lists(9)
SIZES = {"vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"}
SIZES |= {"model_type", "num_key_value_heads", "n_embd", "n_layer", "n_head"}
SIZES |= {"moe_intermediate_size", "shared_expert_intermediate_size", "pad_token_id"}


def saved(folder, family, dtype=torch.float32, **options):
    model = tiny_model("cpu", family=family, **{"vocab_size": 320, **options}).to(dtype)
    model.save_pretrained(folder)
    return model


def scores_of(llm):
    """The best first tokens, and their log-probabilities."""
    (result,) = llm.generate({"prompt_token_ids": PROMPT}, greedy(1, logprobs=20))
    return {token: entry.logprob for token, entry in result.outputs[0].logprobs[0].items()}


def assert_scores_like(llm, model):
    expected = model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1)
    scores = scores_of(llm)
    assert scores == pytest.approx({token: expected[token].item() for token in scores}, abs=2e-4)


@pytest.mark.parametrize("family", ["GPT2", *SHAPED_LIKE_LLAMA, *OTHERS])
def test_absent_keys_have_the_defaults_of_transformers(tmp_path, device, family):
    sizes = json.dumps(
        {key: value for key, value in tiny_config(family, vocab_size=320).to_dict().items() if key in SIZES}
    )
    (tmp_path / "config.json").write_text(sizes)
    model = randomize(
        transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path)), 0
    )
    # So that the first norm's epsilon counts.
    for table in model.modules():
        if isinstance(table, torch.nn.Embedding):
            table.weight.normal_(0, 0.003)
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(sizes)
    llm = opsmith.LLM(tmp_path, device=device)
    assert llm.max_model_len == model.config.max_position_embeddings
    assert_scores_like(llm, model.eval())


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("GPT2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 40, "activation_function": "relu"}),
        ("GPT2", {"scale_attn_weights": False, "tie_word_embeddings": False, "activation_function": "quick_gelu"}),
        ("Llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 10, "hidden_act": "gelu"}),
        ("Qwen3", {"attention_bias": True, "rms_norm_eps": 0.1}),
    ],
)
def test_options_of_the_config(tmp_path, device, family, options):
    model = saved(tmp_path, family, **options)
    assert_scores_like(opsmith.LLM(tmp_path, device=device), model)


@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_shards_of_the_base_alone(tmp_path, device, family):
    model = tiny_model("cpu", family=family, vocab_size=320)
    model.base_model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_scores_like(opsmith.LLM(tmp_path, device=device), model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["GPT2", "Qwen2"])
def test_tensors_at_odd_addresses(tmp_path, device, family, dtype):
    saved(tmp_path, family, dtype)
    expected = scores_of(opsmith.LLM(tmp_path, device=device))
    file = tmp_path / "model.safetensors"
    content = file.read_bytes()
    size = int.from_bytes(content[:8], "little")
    file.write_bytes((size + 1).to_bytes(8, "little") + content[8 : 8 + size] + b" " + content[8 + size :])
    assert scores_of(opsmith.LLM(tmp_path, device=device)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
def test_the_default_type_is_the_checkpoints_and_widening_is_exact(tmp_path, device, stored):
    model = saved(tmp_path, "GPT2", stored)
    assert opsmith.LLM(tmp_path, device=device).dtype == str(stored).removeprefix("torch.")
    assert_scores_like(opsmith.LLM(tmp_path, device=device, dtype="float32"), model.float())


@pytest.mark.usefixtures("float_products")
@pytest.mark.parametrize("weights", ["float16", "int8"])
def test_a_tied_table_of_several_pieces(tmp_path, device, weights):
    model = saved(tmp_path, "Llama", vocab_size=70_001, num_hidden_layers=1)
    llm = opsmith.LLM(tmp_path, device=device, weights=weights)
    assert_scores_like(llm, opsmith.restore(opsmith.init_inference(model, weights=weights)))


@pytest.mark.parametrize(("value", "option"), [(1e5, {"dtype": "float16"}), (float("nan"), {"weights": "int4"})])
def test_a_value_that_cannot_be_stored_is_refused(tmp_path, device, value, option):
    saved(tmp_path / "model", "Qwen2")
    file = tmp_path / "model" / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.layers.1.mlp.up_proj.weight"][-1, -1] = value
    save_file(tensors, tmp_path / "edited")
    (tmp_path / "edited").replace(file)
    with pytest.raises(
        ValueError, match=r'layers\.1\.mlp\.up_proj\.weight" holds NaN, infinity or a value that is too'
    ):
        opsmith.LLM(file.parent, device=device, **option)


def test_a_running_model_outlives_its_file(tmp_path, device):
    model = saved(tmp_path, "Llama")
    llm = opsmith.LLM(tmp_path, device=device)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    assert_scores_like(llm, model)


FORKS = """
import os, pathlib, sys
from opsmith import LLM, SamplingParams

llm = LLM(sys.argv[1], device="cpu")
def show():
    print(llm.generate([5, 6], SamplingParams(temperature=0, max_tokens=4))[0].outputs[0].token_ids, flush=True)
show()
if os.fork() == 0:
    pathlib.Path(sys.argv[1], "model.safetensors").write_bytes(b"")
    show()
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_so_does_a_forked_child(tmp_path):
    expected = saved(tmp_path, "Llama").generate(torch.tensor([[5, 6]]), max_new_tokens=4)[0, 2:].tolist()
    printed = subprocess.check_output([sys.executable, "-c", FORKS, tmp_path], text=True, timeout=120)
    assert printed.splitlines() == 2 * [str(expected)]
