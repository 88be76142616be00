"""Records from transformers what the C++ tests compare with: rope.json, and tiny_llama with its greedy tokens."""

import copy
import json
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

HERE = Path(__file__).parent
ORIGINAL = {"original_max_position_embeddings": 256}
LISTS = {"short_factor": [1, 1.1, 1.2, 1.5, 2, 2.5], "long_factor": [1.5, 2, 4, 8, 16, 33.3]}
ROPES = [
    {},
    {"rope_theta": 500000, "rope_scaling": None},
    {"rope_parameters": {"rope_type": "default", "rope_theta": 123456.7}},
    {"rope_scaling": {"type": "linear", "factor": 3.0}},
    {"rope_scaling": {"type": "dynamic", "factor": 2.7}, "rope_theta": 1e6},
    {"rope_scaling": {"type": "yarn", "factor": 4.0, **ORIGINAL}},
    {"rope_scaling": {"type": "yarn", "factor": 2.0, "attention_factor": 0.8}},
    {"rope_scaling": {"type": "yarn", "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 1.2, **ORIGINAL}},
    {"rope_parameters": {"rope_type": "yarn", "factor": None, "beta_fast": 9, "truncate": False, **ORIGINAL}},
    {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 16, **ORIGINAL}},
    {"rope_scaling": {"type": "longrope", **LISTS}, **ORIGINAL},
    {"rope_parameters": {"rope_type": "longrope", "factor": 3.0, **LISTS, **ORIGINAL}},
]


def rope_case(keys):
    config = {"model_type": "llama", "head_dim": 12, "max_position_embeddings": 1024, **keys}
    module = LlamaRotaryEmbedding(LlamaConfig.from_dict(copy.deepcopy(config)))
    kind = module.rope_type
    frequencies = {}
    for length in {"dynamic": (1024, 1025, 2500), "longrope": (256, 257)}.get(kind, (2500,)):
        module(torch.zeros(1), torch.tensor([[length - 1]]))
        frequencies[length] = [float(f"{each:.9g}") for each in module.inv_freq.tolist()]
    return json.dumps({"config": config, "amplitude": module.attention_scaling, "frequencies": frequencies})


(HERE / "rope.json").write_text("[\n" + ",\n".join(map(rope_case, ROPES)) + "\n]\n")

torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
config = LlamaConfig(vocab_size=32, num_hidden_layers=2, initializer_range=1.0, eos_token_id=None, **sizes)
model = LlamaForCausalLM(config).eval()
model.save_pretrained(HERE / "tiny_llama")
(HERE / "tiny_llama" / "generation_config.json").unlink()
for prompt in ([3, 1, 4], [15, 9]):
    print(prompt, model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, len(prompt) :].tolist())
