"""`opsmith quantize`."""

import argparse
import contextlib
import os
import shutil
from pathlib import Path

from opsmith import _bridge
from opsmith.llm.calibration import MAX_CHARACTERS, read_samples
from opsmith.llm.command import run_reporting
from opsmith.llm.files import Hub, read_settings
from opsmith.llm.loading import EngineOptions, on_device
from opsmith.llm.progress import Stages
from opsmith.llm.saving import WEIGHTS, new_checkpoint
from opsmith.llm.tokenizer import Tokenizer
from opsmith.loader import show_progress

_COPIED = (
    *("generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.jinja", "tokenizer.model", "vocab.json", "merges.txt"),
    *("additional_chat_templates/*.jinja", "chat_template.json", "preprocessor_config.json", "processor_config.json"),
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="opsmith quantize",
        usage="%(prog)s MODEL --weights FORMAT --out DIR [OPTION ...]",
        description="Quantizes a language model, and saves it with its tokenizer as a compressed-tensors checkpoint.",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--weights", required=True, choices=("int4", "int8", "fp8_e4m3"), help="the matrices' format")
    parser.add_argument("--out", metavar="DIR", required=True, help="a folder that holds no model; it need not exist")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; by default a GPU if there is one")
    group = parser.add_argument_group("calibration of int4", "By default the model writes its own samples.")
    either = group.add_mutually_exclusive_group()
    either.add_argument("--calibration", metavar="FILE", action="append", help="a UTF-8 text; may be repeated")
    either.add_argument("--no-calibration", action="store_true", help="takes seconds, and loses twice as much")
    return parser


def _read_text(name: str) -> str:
    try:
        with Path(name).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8: {error}\n  fix: save it as UTF-8") from None
    if not text.strip():
        raise ValueError(f"{name} holds no text to calibrate on")
    return text


def _run(arguments: argparse.Namespace) -> None:
    texts = arguments.calibration and list(map(_read_text, arguments.calibration))
    source = Hub().find(arguments.model, weights=True, tokenizer=True)
    calibration = (
        False if arguments.no_calibration else read_samples(texts, arguments.weights, lambda: Tokenizer(source))
    )
    options = EngineOptions("auto", arguments.weights, calibration)
    config = read_settings(source / "config.json")
    copied = [str(file.relative_to(source)) for pattern in _COPIED for file in source.glob(pattern) if file.is_file()]
    with new_checkpoint(arguments.out, config, copied) as draft, contextlib.closing(Stages(True)) as stages:

        def quantize(device: str) -> str:
            file = os.fsencode(draft.folder / WEIGHTS)
            return _bridge.quantize_checkpoint(file, (os.fsencode(source), device, options, show_progress, stages.show))

        draft.quantization_config = on_device(arguments.device, quantize)
        for name in copied:
            (draft.folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, draft.folder / name)


def main(words: list[str]) -> int:
    arguments = _parser().parse_args(words)
    return run_reporting(lambda: _run(arguments))
