"""The model families under test: their tiny configs, and where they keep the parts that GPT-2 names."""

import importlib

import pytest
import transformers
from packaging.version import Version

TRANSFORMERS = Version(transformers.__version__)
VOCABULARY = 211
POSITIONS = 128
WINDOW = 6

SHAPED_LIKE_LLAMA = ("Llama", "Mistral", "Qwen2", "Qwen3")
_WINDOWS_SINCE = {"Mistral": (4, 46), "Qwen2": (4, 53), "Qwen3": (4, 53)}
_LLAMA_PARTS = {
    "h.": "layers.",
    "attn.c_attn": "attn.k_proj",
    "attn.c_proj": "attn.o_proj",
    "attn": "self_attn",
    "c_fc": "gate_proj",
    "c_proj": "down_proj",
    "act": "act_fn",
    "ln_1": "input_layernorm",
    "ln_2": "post_attention_layernorm",
    "ln_f": "norm",
    "wte": "embed_tokens",
}


def exists(family):
    """Whether this transformers has the family, in a version that the kernels stand in for."""
    return hasattr(transformers, f"{family}Model") and (family == "GPT2" or TRANSFORMERS.release >= (4, 46))


def _block_class(family):
    module = importlib.import_module(getattr(transformers, f"{family}Model").__module__)
    return getattr(module, "GPT2Block" if family == "GPT2" else f"{family}DecoderLayer")


BLOCK_CLASSES = tuple(map(_block_class, filter(exists, ("GPT2", *SHAPED_LIKE_LLAMA))))


def for_families(*families):
    """Runs a test, and its `pair`, on each. Without this mark it runs on GPT-2."""
    absent = {
        name: pytest.mark.skipif(not exists(name), reason=f"the kernels need a newer transformers for {name}")
        for name in families
    }
    return pytest.mark.parametrize("family", [pytest.param(name, marks=mark) for name, mark in absent.items()])


def also_for(*families):
    return for_families("GPT2", *families)


def applies_windows(family):
    """Whether this transformers applies the family's sliding windows in the same way in every call."""
    return family in _WINDOWS_SINCE and TRANSFORMERS.release >= _WINDOWS_SINCE[family]


def windows(size=WINDOW):
    """Every Mistral block slides, and a Qwen's from the second on."""
    return {"sliding_window": size, "use_sliding_window": True, "max_window_layers": 1}


def tiny_config(family, **options):
    """Each family has what sets it apart: shared keys, windows, biases, a tied head, wide heads."""
    common = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    if family == "GPT2":
        sizes = {"n_positions": POSITIONS, "n_embd": 64, "n_layer": 3, "n_head": 4}
    else:
        sizes = {
            "max_position_embeddings": POSITIONS,
            "hidden_size": 64,
            "intermediate_size": 88,
            "num_hidden_layers": 3,
            "num_attention_heads": 4,
            "num_key_value_heads": 1 if family == "Mistral" else 2,
            "tie_word_embeddings": family in ("Llama", "Qwen3"),
            **(windows() if applies_windows(family) else {}),
            **({"head_dim": 24} if family == "Qwen3" else {}),
        }
    return getattr(transformers, f"{family}Config")(**{**common, **sizes, **options})


def name_in(model, name):
    """The path, within the stack of blocks, of the part that GPT-2 calls `name`."""
    if model.config.model_type != "gpt2":
        for gpt2, llama in _LLAMA_PARTS.items():
            name = name.replace(gpt2, llama)
    return name


def part_of(model, name):
    return model.base_model.get_submodule(name_in(model, name))
