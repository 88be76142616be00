"""Picks tokens on the model's device, and reports them to the host without making the device wait."""

import functools
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from opsmith.inference import versions
from opsmith.inference.generation_options import Options

# The op's status for each sequence.
_RUNNING, _INVALID_SCORES = 0, 2


@functools.cache
def _cpu_sort_is_stable() -> bool:
    """Where top-p cuts a tie, transformers keeps what `torch.sort` put last, and that differs between versions."""
    return bool(torch.zeros(64, device="cpu").sort().indices.diff().eq(1).all())


class Sampler:
    def __init__(self, op: Any, options: Options, prompt: Tensor, vocabulary: int) -> None:
        sequences, device = prompt.shape[0], prompt.device
        # The extra column takes the tokens that earn no penalty.
        penalised = prompt.clamp(max=vocabulary)
        if options.mask is not None and versions.PENALTY_SKIPS_PADDING:
            penalised.masked_fill_(options.mask.to(device).cumsum(-1) == 0, vocabulary)
        seen = torch.zeros((sequences, vocabulary + 1), dtype=torch.bool, device=device).scatter_(1, penalised, True)

        self._op = op
        self.status = torch.full((sequences,), _RUNNING, dtype=torch.int64, device=device)
        self._noise = None
        if options.do_sample:
            self._noise = torch.empty((sequences, vocabulary), dtype=torch.float32, device=device)
        self._handle = (op.stable_sampler if _cpu_sort_is_stable() else op.sampler)(
            seen[:, :vocabulary].contiguous(),
            torch.empty((sequences, 2, vocabulary), dtype=torch.float32, device=device),
            self.status,
            torch.tensor(options.stop_tokens, dtype=torch.int64, device=device),
            options.pad_token,
            options.temperature,
            options.top_k,
            options.top_p,
            options.repetition_penalty,
        )

    def pick(self, logits: Tensor, tokens: Tensor, *, forbid_stop: bool) -> None:
        # These are the draws that torch.multinomial makes, so a seed gives the tokens that it gives in transformers.
        noise = None if self._noise is None else self._noise.exponential_()
        self._op.sample(self._handle, logits, noise, forbid_stop, tokens)


class Progress:
    """Follows the picks from the host. On a GPU it reads them on a stream of its own, beside the next step."""

    def __init__(self, streamer: Any, status: Tensor) -> None:
        self._streamer, self._status = streamer, status
        # Streams come from a pool for each priority, and others seldom use this one.
        self._reader = torch.cuda.Stream(status.device, priority=-1) if status.is_cuda else None
        self.length = 0
        self.finished = False

    def mark_pick(self) -> None:
        """`read` waits for the work queued so far, and for no more."""
        if self._reader is not None:
            self._reader.wait_stream(torch.cuda.current_stream(self._status.device))

    def read(self, tokens: Tensor) -> None:
        """Call it before the next pick, which overwrites the status."""
        with nullcontext() if self._reader is None else torch.cuda.stream(self._reader):
            statuses = self._status.tolist()
            tokens = tokens if self._streamer is None else tokens.to("cpu", copy=True)
        if _INVALID_SCORES in statuses:
            raise RuntimeError("cannot sample: the model's scores hold NaN or infinity, or allow no token")
        if self._streamer is not None:
            self._streamer.put(tokens)
        self.length += 1
        self.finished = _RUNNING not in statuses
