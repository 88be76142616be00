"""What the generation loop adds to the model's step: sampling, beams, guidance, set-up, and the user's own loop."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import transformers
from models import XTTS_SAMPLING, exactly, make_llama, make_model, make_prompt
from our_step import OurStep
from timing import Work, queued_ms, wall_ms

import opsmith
from opsmith.inference.description import Ends
from opsmith.inference.engine_loop import Loop
from opsmith.inference.families import parts
from opsmith.inference.generation_options import Decoding, Guidance, Prompts
from opsmith.inference.patching.override import override_of

# A generation from this prompt has the step's 192 cached positions on average.
PROMPT, NEW_TOKENS = 128, 128
SAMPLING = {"do_sample": True, "top_k": 0, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.2}
INDEX_TTS = {"do_sample": True, "top_k": 30, "top_p": 0.8, "temperature": 0.8, "repetition_penalty": 10.0}


def per_token(*works: Work, repeats: int = 3) -> list[float]:
    """Each includes its set-up and its prompt."""
    return [time / NEW_TOKENS for time in wall_ms(*works, repeats=repeats)]


def print_row(case: str, ms: float, base: str, base_ms: float) -> None:
    print(f"| {case} | {ms:.3f} | {base} | {base_ms:.3f} | {ms / base_ms:.2f} |", flush=True)


def generating(generator: Any, sequences: int = 1, *, embedded: bool = False, **options: Any) -> Work:
    inputs = make_prompt(generator, sequences, PROMPT)
    if embedded:
        inputs["inputs_embeds"] = generator.get_input_embeddings()(inputs.pop("input_ids"))
    return lambda: generator.generate(**inputs, **exactly(NEW_TOKENS) | options)


def compare_sampling(model: Any, name: str, *, embedded: bool = False, repeats: int = 3) -> None:
    engine = opsmith.init_inference(model)
    works = generating(engine), generating(model), generating(model, embedded=embedded, **SAMPLING)
    greedy, own, sampled = per_token(*works, repeats=repeats)
    print_row(f"{name}: `model.generate`, greedy", own, "`engine.generate`", greedy)
    source = " from embeddings" if embedded else ""
    print_row(f"{name}: `model.generate`{source}, top-p, min-p and a penalty", sampled, "greedy", greedy)


def compare_own_loop(model: Any, name: str) -> None:
    prompt = make_prompt(model, 1, PROMPT)["input_ids"]
    cache_name = "cache" if "cache" in model(prompt, use_cache=True) else "past_key_values"

    def own_loop(take: Callable[[torch.Tensor], object], tokens: int = NEW_TOKENS) -> None:
        output = model(prompt, use_cache=True)
        for _ in range(tokens):
            token = output.logits[:, -1:].argmax(-1)
            take(token)
            output = model(token, use_cache=True, **{cache_name: output[cache_name]})

    times = per_token(lambda: own_loop(id, 0), lambda: own_loop(id), lambda: own_loop(torch.Tensor.item))
    step = queued_ms(OurStep(model, 1))
    print_row(f"{name}: `forward` in the user's loop", times[1] - times[0], "the step", step)
    print_row(f"{name}: the same, reading each token back", times[2] - times[0], "the step", step)


def compare_xtts() -> None:
    model = opsmith.init_inference(make_model("xtts", "cuda").half(), weights="float16").module
    step = queued_ms(OurStep(model, 1))
    greedy, sampled = per_token(generating(model), generating(model, **XTTS_SAMPLING))
    print_row("XTTS: greedy", greedy, "the step", step)
    print_row("XTTS: top-k, top-p and a penalty", sampled, "greedy", greedy)
    prompt = make_prompt(model, 1, 1)
    (first,) = wall_ms(lambda: model.generate(**prompt, **exactly(1), **XTTS_SAMPLING), repeats=21)
    print_row("XTTS: a whole call for one token", first, "the step", step)
    compare_own_loop(model, "XTTS")


def compare_beams() -> None:
    model = opsmith.init_inference(make_model("index_tts", "cuda").half(), weights="float16").module
    beams = {"num_beams": 3, "length_penalty": 0.0}
    for case, options in (("beam search", {}), ("beam sampling", INDEX_TTS)):
        batch, three = per_token(generating(model, 3, **options), generating(model, **beams, **options))
        print_row(f"IndexTTS: {case}, 3 beams", three, "a batch of 3", batch)


def compare_guidance(weights: str | None) -> None:
    """Chatterbox's loop: float32, two prompts of embeddings, and learned positions for the codes."""
    model = opsmith.init_inference(make_llama("Chatterbox", "cuda", torch.float32), weights=weights).module
    positions = torch.nn.Embedding(4100, model.config.hidden_size, device="cuda")
    head = parts.projection(model.lm_head)
    ends = Ends([parts.table(model.get_input_embeddings()), parts.table(positions)], None, head)
    start, prefix = torch.zeros((1, 1), dtype=torch.int64, device="cuda"), torch.randn(2, PROMPT, 1024, device="cuda")
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(1.2),
        transformers.TemperatureLogitsWarper(0.8),
        transformers.MinPLogitsWarper(0.05),
        transformers.TopPLogitsWarper(1.0),
    ]
    guidance = Guidance(Prompts(start, prefix[1:], next_position=1), 1.5, normalizes=False)
    decoding = Decoding(NEW_TOKENS, processors, do_sample=True, guidance=guidance)
    forward: Any = override_of(model.base_model)
    guided, batch = per_token(
        lambda: Loop(forward, ends, Prompts(start, prefix[:1], next_position=1), decoding).run(),
        lambda: Loop(forward, ends, Prompts(start.expand(2, 1), prefix), Decoding(NEW_TOKENS)).run(),
    )
    print_row(f"Chatterbox, {weights or 'float32'}: guidance and sampling", guided, "a greedy batch of 2", batch)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default the CPU, and a GPU if there is one")
    device = parser.parse_args().device
    transformers.logging.set_verbosity_error()
    on_gpu = device != "cpu" and torch.cuda.is_available()
    machine = torch.cuda.get_device_name() if on_gpu else "CPU"
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}")
    print("\n| A token of | ms | Beside | ms | Ratio |\n|---|---|---|---|---|")
    if on_gpu:
        model = make_llama("Qwen2-0.5B", "cuda", torch.bfloat16)
        compare_sampling(model, "Qwen2-0.5B")
        compare_own_loop(model, "Qwen2-0.5B")
        compare_xtts()
        compare_beams()
        compare_guidance(None)
        compare_guidance("bfloat16")
    if device != "cuda":
        name = f"Llama 4 x 256, {torch.get_num_threads()} CPU threads"
        compare_sampling(make_llama("Llama-4x256", "cpu", torch.float32), name, embedded=True, repeats=7)


if __name__ == "__main__":
    main()
