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
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# What sets each of the others apart.
WITH_EXPERTS = {
    "Mixtral": {"num_local_experts": 4, "intermediate_size": 32},
    "Qwen2Moe": {**_EXPERTS, "shared_expert_intermediate_size": 96, "mlp_only_layers": [0], "max_window_layers": 2},
    "Qwen3Moe": {**_EXPERTS, "norm_topk_prob": True, "decoder_sparse_step": 2, "head_dim": 24},
}
OTHERS = {
    **WITH_EXPERTS,
    "Gemma3": {"head_dim": 24, "query_pre_attn_scalar": 40, "sliding_window_pattern": 2, "tie_word_embeddings": True},
    "Phi3": {"partial_rotary_factor": 0.5} if TRANSFORMERS.release >= (4, 49) else {},
    "Granite": {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.1,
        "logits_scaling": 0.5,
    },
}
_WINDOWS_SINCE = {
    **dict.fromkeys(("Mistral", "Mixtral", "Phi3", "Qwen3Moe"), (4, 46)),
    **dict.fromkeys(("Qwen2", "Qwen3", "Gemma3"), (4, 53)),
    "Qwen2Moe": (5, 0),
}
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


BLOCK_CLASSES = tuple(map(_block_class, filter(exists, ("GPT2", *SHAPED_LIKE_LLAMA, *OTHERS))))


def for_families(*families):
    """Runs a test, and its `pair`, on each. Without this mark it runs on GPT-2."""
    absent = {
        name: pytest.mark.skipif(not exists(name), reason=f"the kernels need a newer transformers for {name}")
        for name in families
    }
    return pytest.mark.parametrize("family", [pytest.param(name, marks=mark) for name, mark in absent.items()])


def for_existing(*families):
    """As `for_families`, but a family that this transformers lacks is not collected."""
    existing = list(filter(exists, families))
    return pytest.mark.parametrize("family", existing) if existing else lambda test: None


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
            **OTHERS.get(family, {}),
        }
    kind = getattr(transformers, f"{family}TextConfig", None) or getattr(transformers, f"{family}Config")
    return kind(**{**common, **sizes, **options})


def name_in(model, name):
    """The path, within the stack of blocks, of the part that GPT-2 calls `name`."""
    if model.config.model_type != "gpt2":
        for gpt2, llama in _LLAMA_PARTS.items():
            name = name.replace(gpt2, llama)
    return name


def part_of(model, name):
    return model.base_model.get_submodule(name_in(model, name))
