"""Hands one call of `generate` to the C++ engine, with torch's memory, stream and random draws."""

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import Tensor

from opsmith import _bridge
from opsmith.inference import native, versions
from opsmith.inference.description import Norm, Projection, UnsupportedError
from opsmith.inference.families.call import too_long
from opsmith.inference.generation_options import Options
from opsmith.inference.matrix import Matrix
from opsmith.inference.stack import Stack, bind_norm
from opsmith.inference.stats import Stats

_NO_LIMIT = 2**30


@dataclass(frozen=True)
class Ends:
    """What makes a stack of blocks a language model."""

    tables: list[Projection]  # of tokens, and of positions if any
    head_norm: Norm | None
    head: Projection


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int] = ()
    embeddings: bytes = b""  # float32, in their place
    first_position: int = 0
    also_penalized: Sequence[int] = ()


@functools.cache
def _cpu_sort_is_stable() -> bool:
    """Where top-p cuts a tie, transformers keeps what `torch.sort` put last, and that differs between versions."""
    return bool(torch.zeros(64, device="cpu").sort().indices.diff().eq(1).all())


class _Noise:
    """The draws that torch.multinomial makes, so that a seed gives the tokens that it gives in transformers."""

    def __init__(self, sequences: int, vocabulary: int, device: torch.device) -> None:
        self._values = torch.empty((sequences, vocabulary), dtype=torch.float32, device=device)
        self._generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else None
        self._draws = 0
        self._offsets = (0, 0)  # of the generator, around the last draw

    def __call__(self, draw: int) -> int:
        if draw == self._draws:
            self._draws += 1
            before = self._offset()
            self._values.exponential_()
            self._offsets = (before, self._offset())
        return self._values.data_ptr()

    def _offset(self) -> int:
        return 0 if self._generator is None else self._generator.get_offset()

    def keep(self, draws: int) -> None:
        """A GPU starts a step before the host knows whether it is needed. That step's draw is taken back."""
        if self._generator is not None and self._draws > draws and self._offset() == self._offsets[1]:
            self._generator.set_offset(self._offsets[0])


class Loop:
    """Making one raises UnsupportedError if the stock loop has to run. The bridge reads its public attributes."""

    def __init__(self, stack: Stack, ends: Ends, options: Options, prompts: list[Prompt]) -> None:
        op, self._device, self._options = stack.op, stack.device, options
        *tables, head = matrices = [Matrix(op, each) for each in (*ends.tables, ends.head)]
        norms = [] if ends.head_norm is None else [ends.head_norm]
        if {each.device for each in matrices} | {norm.weight.device for norm in norms} != {stack.device}:
            raise UnsupportedError("its head or an embedding is on another device than its blocks")
        if head.rows > tables[0].rows or any(
            each.dtype != stack.dtype or each.columns != head.columns for each in matrices
        ):
            raise UnsupportedError("its head or an embedding differs in size or type from the rest")
        parts = ([table.handle for table in tables], [bind_norm(op, norm) for norm in norms], head.handle)
        self.handle = op.language_model(stack.handle, *parts)
        self.layers, self.key_heads, self.head_size = len(stack.windows), stack.heads.keys, stack.heads.size
        self.width, self.vocabulary, self.embeddings = head.columns, head.rows, tables[0].rows
        self.window = 0 if 0 in stack.windows else max(stack.windows)
        logits_dtype = versions.autocast_dtype(stack.device.type) or stack.dtype
        self.dtype, self.logits_dtype = (str(each).removeprefix("torch.") for each in (stack.dtype, logits_dtype))
        self.prompts, self.pad_token, self.stable_sort = prompts, options.pad_token, _cpu_sort_is_stable()

        self._longest = max(len(each.tokens) for each in prompts)
        # As in a stock call, a module that scales with the length goes back to its first frequencies.
        rotation = stack.rotation(torch.empty((1, 1, 0), dtype=stack.dtype, device=stack.device), 0)
        self.frequencies, self.amplitude = ([], 1.0) if rotation is None else (rotation[1].tolist(), rotation[2])
        # Only a table of positions has an end. The last token is never fed back, so it needs no position.
        self._limit = tables[1].rows if len(tables) > 1 else _NO_LIMIT
        self.max_length = self._limit + 1
        most_tokens = max(1, min(options.most_tokens, self.max_length - self._longest))
        self.params = SimpleNamespace(
            temperature=options.temperature if options.do_sample else 0,
            top_k=options.top_k,
            top_p=max(options.top_p, sys.float_info.min),
            min_p=0,
            repetition_penalty=options.repetition_penalty,
            max_tokens=most_tokens,
            min_tokens=max(0, min(options.fewest_tokens, most_tokens)),
            stop_token_ids=[token for token in options.stop_tokens if 0 <= token < head.rows],
            ignore_eos=False,
            n=1,
            seed=0,
            logprobs=None,
        )
        try:
            _bridge.check_sampling_params(self.params)
        except (TypeError, ValueError) as refusal:
            raise UnsupportedError(f"the engine does not take its options: {refusal}") from None
        self.noise = _Noise(len(prompts), head.rows, stack.device) if options.do_sample else None
        self._rows: list[list[int]] = []

    def allocate(self, size: int, on_host: bool) -> tuple[Tensor, int]:
        device, pinned = (torch.device("cpu"), self._device.type == "cuda") if on_host else (self._device, False)
        memory = torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned)
        return memory, memory.data_ptr()

    def on_tokens(self, row: list[int]) -> None:
        self._rows.append(row)
        if self._options.streamer is not None:
            self._options.streamer.put(torch.tensor(row, dtype=torch.int64, device="cpu"))

    def run(self, stats: Stats) -> Tensor:
        options, prompt = self._options, self._options.prompt
        if self._longest > self._limit:
            raise too_long(self._longest, self._limit)
        if options.streamer is not None:
            options.streamer.put(prompt.cpu())
        finished, steps = _bridge.generate(self)
        if self.noise is not None:
            self.noise.keep(len(self._rows))
        if options.streamer is not None:
            options.streamer.end()
        for path, count in zip(native.PATHS, steps, strict=False):
            stats.add("blocks", path, count)
        if not finished and self.params.max_tokens < options.most_tokens:
            raise too_long(self._longest + options.most_tokens - 1, self._limit)
        return torch.cat([prompt, prompt.new_tensor(self._rows).t()], dim=1)
