"""The models that are measured, with random weights."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

SHAPES = {
    "xtts": {"n_layer": 30, "n_embd": 1024, "n_head": 16, "vocab_size": 1026, "n_positions": 1100},
    "gpt2": {"n_layer": 12, "n_embd": 768, "n_head": 12, "vocab_size": 50257, "n_positions": 1024},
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


def make_prompt(model: GPT2LMHeadModel, sequences: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(model.config.vocab_size - 1, (sequences, length), device=model.device)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def exactly(tokens: int) -> dict[str, int]:
    return {"max_new_tokens": tokens, "min_new_tokens": tokens}
