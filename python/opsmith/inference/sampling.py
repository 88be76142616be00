"""Picks tokens on the model's device, and reports them to the host without making the device wait."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from opsmith.inference import versions
from opsmith.inference.generation_options import Options

# The op's status for each sequence.
_RUNNING, _INVALID_SCORES = 0, 2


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
        self._handle = op.sampler(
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
    """Follows the steps from the host. On a GPU it stays one behind, so that the next is always queued."""

    def __init__(self, streamer: Any) -> None:
        self._streamer = streamer
        self._pending: deque[tuple[Tensor, Tensor, Any]] = deque()
        self.length = 0
        self.finished = False

    def add(self, tokens: Tensor, status: Tensor) -> None:
        copied = None
        if tokens.is_cuda:
            stream = torch.cuda.current_stream(tokens.device)
            status = status.to("cpu", non_blocking=True)
            tokens = tokens if self._streamer is None else tokens.to("cpu", non_blocking=True)
            copied = stream.record_event()
        self._pending.append((tokens, status, copied))
        self.catch_up(lag=0 if copied is None else 1)

    def catch_up(self, lag: int = 0) -> None:
        while len(self._pending) > lag and not self.finished:
            tokens, status, copied = self._pending.popleft()
            if copied is not None:
                copied.synchronize()
            statuses = status.tolist()
            if _INVALID_SCORES in statuses:
                raise RuntimeError("cannot sample: the model's scores hold NaN or infinity, or allow no token")
            if self._streamer is not None:
                self._streamer.put(tokens.clone())
            self.length += 1
            self.finished = _RUNNING not in statuses
