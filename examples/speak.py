"""Speaks a text into a WAV file, with the language model on opsmith. Install qwen-tts or chatterbox-tts first."""

import argparse
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import soundfile
import torch

import opsmith

# It gives the samples of a text, and their rate.
Speak = Callable[[str], tuple[Any, int]]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load_qwen(name: str | None, voice: str | None) -> tuple[Any, Speak]:
    from qwen_tts import Qwen3TTSModel

    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
    tts = Qwen3TTSModel.from_pretrained(name or "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice", device_map=DEVICE, dtype=dtype)
    kind = tts.model.tts_model_type
    if kind != "custom_voice" and voice is None:
        raise SystemExit(f"error: this model needs --voice, with a {'recording' if kind == 'base' else 'description'}")

    def speak(text: str) -> tuple[Any, int]:
        if kind == "base":
            clips, rate = tts.generate_voice_clone(text, ref_audio=voice, x_vector_only_mode=True)
        elif kind == "voice_design":
            clips, rate = tts.generate_voice_design(text, instruct=voice)
        else:
            clips, rate = tts.generate_custom_voice(text, speaker=voice or tts.get_supported_speakers()[0])
        return clips[0], rate

    return tts, speak


def load_chatterbox(folder: str | None, voice: str | None, turbo: bool = False) -> tuple[Any, Speak]:
    from chatterbox.tts import ChatterboxTTS
    from chatterbox.tts_turbo import ChatterboxTurboTTS

    kind = ChatterboxTurboTTS if turbo else ChatterboxTTS
    tts = kind.from_local(folder, DEVICE) if folder else kind.from_pretrained(DEVICE)
    return tts, lambda text: (tts.generate(text, audio_prompt_path=voice)[0].numpy(), tts.sr)


LOADERS = {"qwen": load_qwen, "chatterbox": load_chatterbox, "turbo": functools.partial(load_chatterbox, turbo=True)}


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", choices=LOADERS, help="Qwen3-TTS, Chatterbox or Chatterbox Turbo")
    parser.add_argument("text")
    parser.add_argument(
        "--model", help="a folder, or for qwen a name on the Hugging Face Hub (default: the published one)"
    )
    parser.add_argument(
        "--voice", help="a recording to clone; for qwen a speaker or a description, if the model takes one"
    )
    parser.add_argument("--out", type=Path, default=Path("speech.wav"), help="(default: %(default)s)")
    arguments = parser.parse_args(words)
    if arguments.out.exists() or not arguments.out.parent.is_dir():
        parser.error(f"--out must name a new file in a folder that exists, but is {str(arguments.out)!r}")

    tts, speak = LOADERS[arguments.package](arguments.model, arguments.voice)
    engine = opsmith.init_inference(tts)

    start = time.perf_counter()
    samples, rate = speak(arguments.text)
    seconds = time.perf_counter() - start
    soundfile.write(arguments.out, samples, rate, format="WAV")
    print(
        f"{arguments.out}: {len(samples) / rate:.1f} s of speech, made in {seconds:.1f} s on {DEVICE}, warm-up included"
    )
    print(engine.stats())


if __name__ == "__main__":
    main()
