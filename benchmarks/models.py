"""The models that are measured, with random weights."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

SHAPES = {
    "xtts": {"n_layer": 30, "n_embd": 1024, "n_head": 16, "vocab_size": 1026, "n_positions": 1100},
    "gpt2": {"n_layer": 12, "n_embd": 768, "n_head": 12, "vocab_size": 50257, "n_positions": 1024},
    "index_tts": {"n_layer": 24, "n_embd": 1280, "n_head": 20, "vocab_size": 8194, "n_positions": 1024},
}
_LLAMA_3 = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 16384}
LLAMA_SHAPES = {
    "Llama-3.2-1B": _LLAMA_3
    | {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True},
    "Llama-3-8B": _LLAMA_3 | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336},
    "Qwen2-0.5B": {"num_attention_heads": 14, "num_key_value_heads": 2, "vocab_size": 151936}
    | {"num_hidden_layers": 24, "hidden_size": 896, "intermediate_size": 4864, "tie_word_embeddings": True},
    "Chatterbox": {"num_attention_heads": 16, "num_key_value_heads": 16, "vocab_size": 8194}
    | {"num_hidden_layers": 30, "hidden_size": 1024, "intermediate_size": 4096},
    "SmolLM2-135M": {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
    | {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536, "tie_word_embeddings": True},
    "Llama-4x256": {"num_attention_heads": 4, "vocab_size": 32000}
    | {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 1024},
}

XTTS_SAMPLING = {"do_sample": True, "temperature": 0.75, "top_k": 50, "top_p": 0.85, "repetition_penalty": 10.0}


def make_model(shape: str, device: str) -> GPT2LMHeadModel:
    """In float32. Its stop token exists, so that `generate` does the usual checks."""
    torch.manual_seed(0)
    last = SHAPES[shape]["vocab_size"] - 1
    with torch.device(device):
        model = GPT2LMHeadModel(GPT2Config(**SHAPES[shape], bos_token_id=last, eos_token_id=last))
    model.generation_config.pad_token_id = last
    return model.eval().requires_grad_(False)


def make_llama(shape: str, device: str, dtype: torch.dtype, **changes: int) -> LlamaForCausalLM:
    """Each weight is written once, where it stays: transformers' initialisation would outlast the measurement."""
    torch.manual_seed(0)
    sizes = LLAMA_SHAPES[shape] | changes
    last = sizes["vocab_size"] - 1
    config = LlamaConfig(**sizes, bos_token_id=last, eos_token_id=last)
    with torch.device("meta"):
        model = LlamaForCausalLM(config).to(dtype)
    model.to_empty(device=device).requires_grad_(False).tie_weights()
    for weight in model.parameters():
        weight.normal_(1.0 if weight.dim() == 1 else 0.0, config.initializer_range)
    model.model.rotary_emb = type(model.model.rotary_emb)(config=config).to(device)
    model.generation_config.pad_token_id = last
    return model.eval()


def save_checkpoint(model: Any, folder: Path) -> None:
    """As `save_pretrained` does, but many shards at once."""
    model.config.architectures, model.config.dtype = [type(model).__name__], model.dtype
    model.config.save_pretrained(folder)
    weights = dict(model.named_parameters())
    files = {name: f"model-{index:05}.safetensors" for index, name in enumerate(weights)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: save_file({name: weights[name].cpu()}, folder / files[name]), weights))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}), encoding="utf-8")


def make_prompt(model: Any, sequences: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(model.config.vocab_size - 1, (sequences, length), device=model.device)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def exactly(tokens: int) -> dict[str, int]:
    return {"max_new_tokens": tokens, "min_new_tokens": tokens}


def cache_shape(model: Any, sequences: int, positions: int) -> torch.Size:
    config = model.config
    key_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    head_size = config.hidden_size // config.num_attention_heads
    return torch.Size((config.num_hidden_layers, 2, sequences, key_heads, positions, head_size))


def bytes_read(model: Any, sequences: int, positions: int) -> int:
    """The blocks, the head and the cache. Of the embeddings a step reads only a row."""
    parts = [part for part in model.modules() if not isinstance(part, torch.nn.Embedding)]
    weights = sum(getattr(each, "quantized", each).nbytes for part in parts for each in part.parameters(recurse=False))
    return weights + cache_shape(model, sequences, positions).numel() * model.dtype.itemsize
