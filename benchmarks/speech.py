"""Times one speech package, with random weights of the published sizes, as it is and on opsmith.

A step is a frame of 16 codes in qwen-tts and a token in the others. Its time is the slope of the language model's time
over the length. The real-time factor is the time of the whole call over the length of its audio. Only XTTS streams, so
in the others the first audio comes when the call returns.
"""

import argparse
import runpy
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import speech_models
import torch
from speech_models import SPEAKER, TEXT

import opsmith
import opsmith.deepspeed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FEW_STEPS = 2


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclass
class Package:
    steps_a_second: float
    speak: Callable[[int], float]  # takes so many steps, and gives the seconds of audio
    vocoder: torch.nn.Module  # whose first call ends the language model's part
    accelerate: Callable[[str | None], Any]
    first_chunk: Callable[[int], object] | None = None


def qwen(small: bool) -> Package:
    tts = speech_models.qwen_tts(small, torch.bfloat16)
    talker = tts.model.talker
    # The stop code never gets into the top 50.
    talker.codec_head.weight.data[talker.config.codec_eos_token_id] = 0

    def speak(steps: int) -> float:
        [audio], rate = tts.generate_custom_voice(TEXT, SPEAKER, max_new_tokens=steps + 1)
        return len(audio) / rate

    vocoder = tts.model.speech_tokenizer.model.decoder
    return Package(12.5, speak, vocoder, lambda weights: opsmith.init_inference(tts, weights=weights))


def chatterbox(small: bool, turbo: bool = False) -> Package:
    tts = speech_models.chatterbox(small, turbo)
    t3 = tts.t3

    def valid(codes: torch.Tensor, steps: int) -> torch.Tensor:
        if codes.numel() != steps:
            raise RuntimeError("the random model drew its stop code early")
        return codes % t3.hp.start_speech_token

    def speak(steps: int) -> float:
        # The package fixes its longest length, which random weights would run to.
        tts.t3 = SimpleNamespace(
            hp=t3.hp,
            inference=lambda **given: valid(t3.inference(**given | {"max_new_tokens": steps}), steps),
            inference_turbo=lambda **given: valid(t3.inference_turbo(**given, max_gen_len=steps - 1), steps),
        )
        return tts.generate(TEXT, **({"exaggeration": 0.0} if turbo else {})).shape[1] / tts.sr

    return Package(
        25, speak, tts.s3gen.flow.input_embedding, lambda weights: opsmith.init_inference(t3, weights=weights)
    )


def xtts(small: bool) -> Package:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "xtts.py"))
    model = example["prepare"](example["random_xtts"](small), DEVICE, use_deepspeed=False)
    voice = torch.randn(1, 32, model.args.gpt_n_model_channels), torch.randn(1, model.args.d_vector_dim, 1)

    def speak(steps: int) -> float:
        model.gpt.max_gen_mel_tokens = steps
        return len(model.inference(TEXT, "en", *voice, min_new_tokens=steps)["wav"]) / 24000

    def first_chunk(steps: int) -> object:
        model.gpt.max_gen_mel_tokens = steps
        return next(model.inference_stream(TEXT, "en", *voice, min_new_tokens=steps)).cpu()

    def accelerate(weights: str | None) -> Any:
        opsmith.deepspeed.enable()
        return example["prepare"](model, DEVICE, use_deepspeed=True).gpt.ds_engine

    return Package(22050 / 1024, speak, model.hifigan_decoder, accelerate, first_chunk)


PACKAGES = {"qwen": qwen, "chatterbox": chatterbox, "turbo": lambda small: chatterbox(small, turbo=True), "xtts": xtts}


def measure(package: Package, steps: int, runs: int) -> str:
    """A row of the table: medians, after a warm-up."""

    def once(count: int) -> tuple[float, float, float]:
        marks: list[float] = []
        torch.manual_seed(0)
        with package.vocoder.register_forward_pre_hook(lambda *_: marks.append(now())):
            start = now()
            audio = package.speak(count)
            return marks[0] - start, now() - start, audio

    def first_audio() -> float:
        start = now()
        package.first_chunk(steps)
        return now() - start

    def medians(count: int) -> list[float]:
        once(count)
        return [statistics.median(column) for column in zip(*(once(count) for _ in range(runs)), strict=True)]

    (short, *_), (language, whole, audio) = medians(FEW_STEPS), medians(steps)
    first = statistics.median([first_audio() for _ in range(runs + 1)][1:]) if package.first_chunk else whole
    step = (language - short) / (steps - FEW_STEPS)
    parts = "".join(f"{seconds * 1e3:13.0f}" for seconds in (language, whole - language, first))
    return f"{step * 1e3:9.2f}{parts}{whole / audio:9.4f}"


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", choices=PACKAGES)
    parser.add_argument("--seconds", type=float, default=4, help="of speech (default: %(default)s)")
    parser.add_argument("--runs", type=int, default=3, help="timed runs of each kind (default: %(default)s)")
    parser.add_argument("--weights", nargs="*", default=[], help="formats for further rows; XTTS's are always float16")
    parser.add_argument("--no-stock", action="store_true", help="leave out the stock row, which takes the longest")
    parser.add_argument("--small", action="store_true", help="2 narrow blocks, to try the script")
    arguments = parser.parse_args(words)
    if arguments.seconds < 0.25 or arguments.runs < 1:
        parser.error("--seconds must be at least 0.25, and --runs at least 1")

    torch.manual_seed(0)
    # Drawing the weights is much quicker on a GPU.
    with torch.device(DEVICE):
        package = PACKAGES[arguments.package](arguments.small)
    steps = round(arguments.seconds * package.steps_a_second)
    print(f"{arguments.package}, {steps} steps, on {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'the CPU'}")
    print(f"{'ms':18}{'a step':>9}{'the model':>13}{'the rest':>13}{'first audio':>13}{'RTF':>9}", flush=True)
    if not arguments.no_stock:
        print(f"{'stock':18}{measure(package, steps, arguments.runs)}", flush=True)
    for weights in (None, *arguments.weights):
        engine = package.accelerate(weights)
        print(f"{'opsmith ' + (weights or ''):18}{measure(package, steps, arguments.runs)}", flush=True)
    print(engine.stats())


if __name__ == "__main__":
    main()
