"""FastGen's engine and MII beside transformers. Arguments: when to enable, an empty folder, and the checks to run."""

import importlib.util
import logging
import os
import socket
import sys
from pathlib import Path

import pytest
import torch
import transformers
from running import ONE_RANK

import opsmith

if sys.argv[1] == "after":
    import deepspeed.inference.v2  # noqa: F401
opsmith.deepspeed.enable()

FOLDER = Path(sys.argv[2])
SIZES = {"vocab_size": 203, "hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6, "pad_token_id": 0}
SIZES |= {"max_position_embeddings": 256, "bos_token_id": 1, "eos_token_id": 1}
# DeepSpeed's Python refuses this vocabulary, this size of head, this group and this MLP.
GATED = SIZES | {"num_key_value_heads": 2, "intermediate_size": 168}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
EXPERTS |= {"shared_expert_intermediate_size": 72}
MODELS = {
    "llama": GATED | {"tie_word_embeddings": True, "rms_norm_eps": 0.01},
    "qwen2": GATED | {"num_attention_heads": 4, "tie_word_embeddings": True},
    "opt": SIZES | {"ffn_dim": 160, "word_embed_proj_dim": 96},
    "mixtral": GATED | {"num_local_experts": 5, "num_experts_per_tok": 3},
    "falcon": SIZES | {"rope_theta": 300.0},
    "phi": GATED | {"num_key_value_heads": 6, "partial_rotary_factor": 0.5},
    "phi3": GATED | {"partial_rotary_factor": 0.75, "num_key_value_heads": 6},
    "mistral": GATED | {"sliding_window": 200},
    "qwen2_moe": GATED | EXPERTS,
    "exaone4": GATED | {"sliding_window": None, "layer_types": ["full_attention"] * 2, "tie_word_embeddings": True},
}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def saved(family, dtype=torch.float16, **changes):
    config = transformers.AutoConfig.for_model(family, **MODELS[family] | changes)
    return randomized(transformers.AutoModelForCausalLM.from_config(config), dtype)


def saved_exaone4_5(**changes):
    text = GATED | {"sliding_window": 200, "layer_types": ["sliding_attention", "full_attention"]}
    text |= {"rope_parameters": dict(LLAMA3_ROPE)} | changes
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_key_value_heads": 2}
    config = transformers.Exaone4_5_Config(text_config=text, vision_config=vision | {"out_hidden_size": 96})
    return randomized(transformers.Exaone4_5_ForConditionalGeneration(config))


def randomized(model, dtype=torch.float16):
    """The folder of a model in several files, and the same weights in float32."""
    torch.manual_seed(0)
    model.eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.normal_(1.0 if weight.dim() == 1 and name.endswith("weight") else 0.0, 0.1).copy_(weight.to(dtype))
    folder = FOLDER / str(len(list(FOLDER.iterdir())))
    model.save_pretrained(folder, max_shard_size="300KB")
    model.config.torch_dtype = model.config.get_text_config().torch_dtype = dtype
    model.config.save_pretrained(folder)
    return str(folder), model


def settings(blocks=8, **others):
    return {"state_manager": {"memory_config": {"mode": "allocate", "size": blocks}}, **others}


def engine_of(folder, **options):
    from deepspeed.inference.v2 import RaggedInferenceEngineConfig, build_hf_engine

    return build_hf_engine(folder, RaggedInferenceEngineConfig(**settings(**options)), logging.ERROR)


def compare(engine, model, tolerance=0.02):
    """Prompts, decodes beside prompts in any order, and decodes across a block's end. Logits spread by about 1."""
    histories = {}
    for step in ({0: 127, 1: 3}, {0: 1, 2: 40, 1: 1}, {0: 1, 1: 1, 2: 1}):
        tokens = [torch.randint(SIZES["vocab_size"], (count,)) for count in step.values()]
        logits = engine.put(list(step), tokens).float().cpu()
        for uid, new, actual in zip(step, tokens, logits, strict=True):
            histories[uid] = torch.cat([histories.get(uid, new[:0]), new])
            torch.testing.assert_close(actual, model(histories[uid][None]).logits[0, -1], rtol=0, atol=tolerance)
    for uid in histories:
        engine.flush(uid)


def check_families():
    variants = [
        saved("qwen2_moe", norm_topk_prob=True),
        saved("falcon", new_decoder_architecture=True, num_kv_heads=2),
        saved_exaone4_5(),
    ]
    for folder, model in [*map(saved, MODELS), *variants]:
        compare(engine_of(folder), model)
    folder, model = saved("llama", torch.bfloat16)
    compare(engine_of(folder), model, 0.15)


def check_fp6():
    """Weights that six bits hold exactly, so that transformers gives the right logits."""
    assert not importlib.util.find_spec("qtorch")
    # Every expert is chosen, so that no near tie decides the logits.
    for family, changes in [("llama", {}), ("qwen2_moe", {"num_experts": 3})]:
        _, model = saved(family, **changes)
        for name, weight in model.named_parameters():
            if name.endswith("_proj.weight"):
                values = torch.tensor([0, 0.1875, 1.25, 7, 20])[torch.randint(5, weight.shape)]
                values[:, 0] = 28
                weight.copy_(values * torch.randn_like(weight).sign() * 2.0 ** torch.randint(-8, -6, (len(weight), 1)))
        model.half().save_pretrained(FOLDER / family)
        engine = engine_of(str(FOLDER / family), quantization={"quantization_mode": "wf6af16"})
        assert engine._model._transformer[0].attn_out_w.nbytes == 96 * 96 * 6 // 8
        compare(engine, model.float())
        (packed := FOLDER / f"packed {family}").mkdir()
        engine.serialize(str(packed))
        compare(engine_of(str(packed), quantization={"quantization_mode": "wf6af16"}), model)


def check_errors():
    from deepspeed.inference.v2.kernels.cutlass_ops import MixedGEMM
    from deepspeed.inference.v2.scheduling_utils import SchedulingError

    for family, changes, message in [
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "would drop this model's 'linear' scaling"),
        ("opt", {"activation_function": "gelu"}, "activation_function='relu', but it is 'gelu'"),
        ("opt", {"tie_word_embeddings": False}, "tie_word_embeddings=True"),
        ("falcon", {"alibi": True}, "alibi=False"),
        ("falcon", {"multi_query": False}, "only with multi_query or new_decoder_architecture"),
        ("qwen2_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step=1, but it is 2"),
        ("qwen2_moe", {"mlp_only_layers": [1]}, r"mlp_only_layers=\[\], but it is \[1\]"),
        ("exaone4", {"sliding_window": 200}, "sliding_window=None, but it is 200"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine_of(saved(family, **changes)[0])
    with pytest.raises(ValueError, match="only with a sliding_window"):
        engine_of(saved_exaone4_5(sliding_window=None, layer_types=["full_attention"] * 2)[0])
    with pytest.raises(NotImplementedError, match="mixed_gemm"):
        MixedGEMM(torch.float16, 0, 8)

    window = {"use_sliding_window": True, "sliding_window": 200, "max_window_layers": 1}
    for family, changes, most, message in [
        ("mistral", {}, 200, "no sliding window, and the model's is 200"),
        ("qwen2", window, 200, "no sliding window, and the model's is 200"),
        ("qwen2_moe", window, 200, "no sliding window, and the model's is 200"),
        ("opt", {}, 256, "the model's limit is 256"),
    ]:
        folder, model = saved(family, **changes)
        engine, tokens = engine_of(folder, blocks=3), torch.randint(SIZES["vocab_size"], (most + 1,))
        engine.put([0], [tokens[: most - 1]])
        with pytest.raises(ValueError, match=message):
            engine.put([1, 0], [tokens[:1], tokens[-2:]], do_checks=False)
        with pytest.raises(ValueError, match="name each sequence once"):
            engine.put([1, 1], [tokens[:1], tokens[:1]])
        with pytest.raises(SchedulingError):
            engine.put([1], [tokens[:129]], do_checks=False)
        # None of that changed anything.
        logits = engine.put([0], [tokens[-2:-1]]).float().cpu()
        torch.testing.assert_close(logits, model(tokens[None, :-1]).logits[:, -1], rtol=0, atol=0.02)
        assert list(engine.free_blocks) == [1]


def check_mii():
    import mii
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"<{id}>": id for id in range(SIZES["vocab_size"])}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<1>")
    tokenizer.save_pretrained(FOLDER / "tokenizer")
    for family in ("llama", "qwen2", "opt", "mixtral"):
        folder, model = saved(family)
        # Together they pass a step's 768 tokens, so some are cut, and run beside others' decodes.
        prompts = [torch.randint(2, SIZES["vocab_size"], (length,)) for length in (200, 1, 125, 230, 17, 220, 190)]
        ports = {"torch_dist_port": int(os.environ["MASTER_PORT"]), "zmq_port_number": free_port()}
        pipe = mii.pipeline(folder, tokenizer=str(FOLDER / "tokenizer"), inference_engine_config=settings(32), **ports)
        answers = pipe([tokenizer.decode(ids) for ids in prompts], max_new_tokens=8, do_sample=False, ignore_eos=True)
        pipe.destroy()
        ties = 0
        for prompt, answer in zip(prompts, answers, strict=True):
            new = torch.tensor(tokenizer.encode(answer.generated_text))
            logits = model(torch.cat([prompt, new])[None]).logits[0, len(prompt) - 1 : -1]
            # Each token is transformers' choice after the ones before, unless float16 cannot tell two apart.
            behind = logits.amax(1) - logits.gather(1, new[:, None])[:, 0]
            assert len(new) == 8 and behind.max() < 0.01, (family, behind)
            ties += int((behind > 0).sum())
        print(f"{family}: {ties} of {8 * len(prompts)} tokens were such ties")


if __name__ == "__main__":
    # MII would otherwise open two fixed ports.
    os.environ.update(ONE_RANK, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    transformers.logging.disable_progress_bar()
    for name in sys.argv[3:]:
        globals()[f"check_{name}"]()
        print(name, "agrees")
