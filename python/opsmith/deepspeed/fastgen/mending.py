"""Where FastGen's Python would be silently wrong, it gets the right value or an error. Some crashes go too."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from opsmith.deepspeed.fastgen.configs import check_config, length_limit, settings_for_kernels
from opsmith.deepspeed.fastgen.native import left_out
from opsmith.deepspeed.fastgen.patching import Except, Package, wrap

Call = Callable[..., Any]


def _with_tied_head(original: Call, checkpoint: Any) -> Iterator[tuple[str, Any]]:
    config, names, embedding = checkpoint.model_config, set(), None
    # FastGen's own tying, of Qwen2 alone, looks for the embedding in every file.
    for name, tensor in original(Except(checkpoint, model_config=Except(config, tie_word_embeddings=False))):
        names.add(name)
        if name.endswith((".embed_tokens.weight", ".word_embeddings.weight")):
            embedding = tensor
        yield name, tensor
    if embedding is not None and getattr(config, "tie_word_embeddings", False) and "lm_head.weight" not in names:
        yield "lm_head.weight", embedding


def _can_schedule(original: Call, engine: Any, uids: Any, lengths: Any) -> Any:
    """It takes `free_blocks` for a number, though there is one for each group of the cache."""
    state = engine._state_manager
    return original(
        Except(engine, _state_manager=Except(state, free_blocks=int(min(state.free_blocks)))), uids, lengths
    )


def _new_blocks(engine: Any, uids: list[int], counts: list[int]) -> int:
    """How many a batch takes. It raises for a sequence that would come out wrong."""
    model = engine._model
    (most, cause), block = length_limit(model._config, model.max_sequence_length), model.attn.kv_block_size
    if len(set(uids)) != len(uids) or len(counts) != len(uids) or 0 in counts:
        raise ValueError("a batch must name each sequence once, and give it one or more tokens")
    blocks = 0
    for uid, count in zip(uids, counts, strict=True):
        sequence = engine._state_manager.get_sequence(uid)
        seen = 0 if sequence is None else sequence.seen_tokens
        if seen + count > most:
            raise ValueError(
                f"sequence {uid} would have {seen + count} tokens, but {cause} {most}\n"
                f"  fix: keep sequences within that; MII takes max_length={most}"
            )
        blocks += (seen + count - 1) // block - (seen - 1) // block
    return blocks


def _narrow_gate(package: Package, gate: Any) -> Any:
    """Qwen2-MoE's shared expert has a gate of one row, never quantized. FastGen makes a layer of eight for it."""
    gate._config.out_channels = 1
    bundle = package["ConfigBundle"](name="blas_fp_linear", config=gate._config)
    return package["DSLinearRegistry"].instantiate_config(bundle)


def mend(package: Package) -> None:
    kernel_base, scheduling_error = package["DSKernelBase"], package["SchedulingError"]
    cache_is_full = package["SchedulingResult"].KVCacheLimitExceeded

    def build_model(original: Call, policy: Any, *arguments: Any, **options: Any) -> Any:
        check_config(policy._model_config)
        model = original(policy, *arguments, **options)
        if hasattr(model, "shared_expert_gate"):
            model.shared_expert_gate = _narrow_gate(package, model.shared_expert_gate)
        settings = settings_for_kernels(policy._model_config, model.head_size)
        for part in (part for module in model.modules() for part in vars(module).values()):
            if isinstance(part, kernel_base):
                vars(part).update({name: value for name, value in settings.items() if name in vars(part)})
        return model

    def put(
        original: Call, engine: Any, batch_uids: Iterable[int], batch_tokens: Any, *rest: Any, **options: Any
    ) -> Any:
        uids, tokens = list(batch_uids), list(batch_tokens)
        # Without its checks, FastGen would write what does not fit over another sequence's keys.
        if _new_blocks(engine, uids, [each.numel() for each in tokens]) > min(engine.free_blocks):
            raise scheduling_error(cache_is_full)
        return original(engine, uids, tokens, *rest, **options)

    wrap(package["InferenceV2Policy"], "build_model", build_model)
    wrap(package["InferenceEngineV2"], "put", put)
    wrap(package["InferenceEngineV2"], "can_schedule", _can_schedule)
    wrap(package["HuggingFaceCheckpointEngine"], "parameters", _with_tied_head)
    # Both would call moe_gemm, with another function's arguments.
    package["MixedGEMM"].__init__ = left_out("mixed_gemm")
    package["MixedMoEGEMM"].__init__ = left_out("mixed_moe_gemm")
