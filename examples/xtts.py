"""Times Coqui's XTTS, with random weights, as it is and with `use_deepspeed=True` on opsmith."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from tokenizers import Tokenizer, models
from TTS.tts.configs.xtts_config import XttsConfig
from TTS.tts.models.xtts import Xtts, XttsArgs

import opsmith.deepspeed

TEXT = "The best thing about a fast computer is that nobody has to wait for it."
SPEAKER_LATENTS = 32
# XTTS v2's sizes. Its 30 blocks of width 1024 are the config's default.
VERSION_2 = {
    "gpt_num_audio_tokens": 1026,
    "gpt_start_audio_token": 1024,
    "gpt_stop_audio_token": 1025,
    "gpt_use_perceiver_resampler": True,
}
SMALL = {"gpt_layers": 2, "gpt_n_model_channels": 128, "gpt_n_heads": 2, "decoder_input_dim": 128}
MOST_CODES = 600


def letter_tokenizer() -> Tokenizer:
    """One token a letter, in place of the vocabulary that comes with a checkpoint."""
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate("abcdefghijklmnopqrstuvwxyz.")}, []))
    tokenizer.add_special_tokens(["[START]", "[STOP]", "[SPACE]", "[en]"])
    return tokenizer


def random_xtts(small: bool) -> Any:
    model = Xtts(XttsConfig(model_args=XttsArgs(**VERSION_2, **(SMALL if small else {}))))
    model.tokenizer.tokenizer = letter_tokenizer()
    model.init_models()
    return model


def prepare(model: Any, device: str, use_deepspeed: bool) -> Any:
    """What `load_checkpoint` does once it has the weights."""
    model.hifigan_decoder.eval()
    model.gpt.init_gpt_for_inference(use_deepspeed=use_deepspeed)
    model.gpt.eval()
    return model.to(device)


def measure(model: Any, codes: int, runs: int) -> dict[str, float]:
    """Median seconds, after a warm-up."""
    voice = torch.randn(1, SPEAKER_LATENTS, model.args.gpt_n_model_channels), torch.randn(1, model.args.d_vector_dim, 1)
    # Random weights would stop anywhere.
    model.gpt.max_gen_mel_tokens = codes
    marks = {}

    def now() -> float:
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def once(call: Callable[[], object]) -> tuple[float, float]:
        start = now()
        call()
        return marks["vocoder"] - start, now() - start

    def medians(call: Callable[[], object]) -> list[float]:
        once(call)
        return [statistics.median(column) for column in zip(*(once(call) for _ in range(runs)), strict=True)]

    # All that comes before the vocoder is the GPT's part: the prompt, the codes and their latents.
    with model.hifigan_decoder.register_forward_pre_hook(lambda *_: marks.update(vocoder=now())):
        gpt, whole = medians(lambda: model.inference(TEXT, "en", *voice, min_new_tokens=codes))
        _, first = medians(lambda: next(model.inference_stream(TEXT, "en", *voice, min_new_tokens=codes)).cpu())
    return {"GPT part": gpt, "whole utterance": whole, "first audio, streaming": first}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="2 blocks of width 128, not 30 of width 1024")
    parser.add_argument("--codes", type=int, default=120, help="audio codes, 21.5 a second (default: %(default)s)")
    parser.add_argument("--runs", type=int, default=3, help="timed runs of each kind (default: %(default)s)")
    arguments = parser.parse_args()
    if not 1 <= arguments.codes <= MOST_CODES or arguments.runs < 1:
        parser.error(f"--codes must be 1 to {MOST_CODES}, and --runs at least 1")

    opsmith.deepspeed.enable()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"the CPU, threads: {torch.get_num_threads()}"
    size = "small XTTS" if arguments.small else "XTTS v2"
    print(f"{size} with random weights, {arguments.codes} codes, default sampling, on {hardware}", flush=True)

    # Drawing 400 million weights is much quicker on a GPU.
    with torch.device(device):
        model = random_xtts(arguments.small)
    # torch cannot copy the vocoder's weight norms, and it needs no copy.
    twin = copy.deepcopy(model, {id(model.hifigan_decoder): model.hifigan_decoder})
    stock = measure(prepare(model, device, use_deepspeed=False), arguments.codes, arguments.runs)
    ours = measure(prepare(twin, device, use_deepspeed=True), arguments.codes, arguments.runs)

    print(f"{'':24}{'stock':>11}{'opsmith':>11}{'ratio':>8}")
    for name, seconds in stock.items():
        print(f"{name:24}{seconds * 1e3:8.0f} ms{ours[name] * 1e3:8.0f} ms{seconds / ours[name]:7.1f}x")


if __name__ == "__main__":
    main()
