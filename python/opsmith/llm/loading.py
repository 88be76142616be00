"""Loads a model into an engine, on the best device that can run it, and its tokenizer meanwhile."""

from __future__ import annotations

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opsmith import _bridge
from opsmith.errors import BuildError
from opsmith.llm.progress import Progress
from opsmith.llm.tokenizer import Tokenizer
from opsmith.loader import show_progress


@dataclass(frozen=True)
class EngineOptions:
    """The bridge reads and checks these."""

    dtype: str
    weights: str
    max_model_len: int | None
    kv_cache_memory_bytes: int | None
    max_num_seqs: int | None
    max_num_batched_tokens: int | None
    enable_prefix_caching: bool


@dataclass(frozen=True)
class Loaded:
    engine: _bridge.EngineCapsule
    device: str
    tokenizer: Tokenizer | None


def type_name(dtype: Any) -> str:
    """Of a string, or of torch's or numpy's type."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    return {"half": "float16", "float": "float32"}.get(name, name)


def load(folder: Path, tokenizer_folder: Path | None, device: Any, options: EngineOptions, use_tqdm: bool) -> Loaded:
    progress = Progress(use_tqdm, desc="Loading weights", unit="B", unit_scale=True)

    def open_on(name: str) -> tuple[_bridge.EngineCapsule, str]:
        return _bridge.open_engine(os.fsencode(folder), name, options, show_progress, progress.show), name

    def open_on_best() -> tuple[_bridge.EngineCapsule, str]:
        if capabilities := _bridge.gpu_capabilities():
            try:
                return open_on(f"cuda:{capabilities.index(max(capabilities))}")
            except BuildError as error:
                warnings.warn(f"the model runs on the CPU, as the GPU cannot be used: {error}", stacklevel=4)
        return open_on("cpu")

    with ThreadPoolExecutor(1) as beside:
        tokenizer = beside.submit(Tokenizer, tokenizer_folder) if tokenizer_folder else None
        try:
            opened = open_on_best() if device in (None, "auto") else open_on(str(device))
        finally:
            progress.close()
        loaded = Loaded(*opened, tokenizer.result() if tokenizer else None)
    # Half of what a tokenizer takes while it is parsed is free again.
    _bridge.release_free_memory()
    return loaded
