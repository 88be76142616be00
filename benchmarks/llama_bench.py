"""Times a transformers Llama in llama.cpp. It needs that project's `llama-bench`, and `gguf` from PyPI."""

import contextlib
import json
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch

# The nearest of llama.cpp's types to each of our storages.
TYPES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


def _write_shape(writer: gguf.GGUFWriter, config: Any) -> None:
    """Without a tokenizer, as `llama-bench` feeds random tokens."""
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _write_gguf(model: Any, storage: str, path: Path) -> None:
    """For timing only: rotary positions keep their defaults. Beside 4-bit blocks the head has 8 bits, as ours has."""
    writer = gguf.GGUFWriter(path, "llama")
    _write_shape(writer, model.config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, weight in model.named_parameters():
        wanted = "int8" if storage == "int4" and ".layers." not in name else storage
        kind = gguf.GGMLQuantizationType["F32" if weight.dim() == 1 else TYPES[wanted]]
        data = gguf.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def as_gguf(model: Any, storage: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        _write_gguf(model, storage, path)
        yield path


def _run(program: str, path: Path, repeats: int, cases: dict[str, object]) -> list[float]:
    """The median time of each case in ms, on as many threads as torch has."""
    options = {"-m": path, "-t": torch.get_num_threads(), "-r": repeats, "-ngl": 0, "-o": "json"} | cases
    command = [program, *(str(word) for option in options.items() for word in option)]
    results = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return [statistics.median(result["samples_ns"]) / 1e6 for result in results]


def token_ms(program: str, path: Path, prompt: int, tokens: int, repeats: int) -> float:
    return _run(program, path, repeats, {"-p": 0, "-d": prompt, "-n": tokens})[0] / tokens


def prefill_ms(program: str, path: Path, lengths: list[int], repeats: int) -> list[float]:
    return _run(program, path, repeats, {"-p": ",".join(map(str, lengths)), "-n": 0})
