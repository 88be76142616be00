"""Takes samples through a stack's blocks, one block at a time, for the quantizer op's GPTQ."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from opsmith import _bridge
from opsmith.architectures import heads_beside
from opsmith.inference import families
from opsmith.inference.description import Mixture, Projection, UnsupportedError
from opsmith.inference.engine_model import LanguageModel, Memory
from opsmith.inference.families import parts
from opsmith.inference.stack import Stack
from opsmith.llm.calibration import MAX_SAMPLE_LENGTH, MAX_TOKENS, require_int4
from opsmith.llm.progress import Stages
from opsmith.quant.formats import load_op


class _ReachedError(Exception):
    """Ends a call of the model at its blocks."""


def _new_hessian(like: Tensor, width: int) -> object:
    op = load_op("quantizer")
    return op.hessian(like.new_empty(op.hessian_size(like.new_empty(1, width))), width)


def _hessian_of(x: Tensor) -> object:
    """None without rows, which leaves each weight its nearest code."""
    hessian = _new_hessian(x, x.shape[1]) if len(x) else None
    for piece in x.split(MAX_SAMPLE_LENGTH) if len(x) else ():
        load_op("quantizer").accumulate(hessian, piece)
    return hessian


def _expert_hessians(experts: Mixture, x: Tensor) -> Iterator[tuple[Projection, object]]:
    """Each expert's are of the rows of `x` that go to it. `down` comes first, as it needs `up`'s floats."""
    count, is_stacked = experts.router.shape[0], experts.down[0].weight.dim() == 3
    picks = functional.linear(x, experts.router.weight.detach().clone().float()).topk(experts.top_k).indices

    def rows(index: int) -> Tensor:
        return x[(picks == index).any(1)]

    def inner(index: int) -> Tensor:
        own = [experts.up[0].weight.data[index]] if is_stacked else [x.weight.data for x in experts.up[index::count]]
        gate, linear = functional.linear(rows(index), torch.cat(own).float()).chunk(2, -1)
        values: Tensor = parts.ACTIVATION_FUNCTIONS[experts.activation](gate) * linear
        return values.float()

    if is_stacked:
        yield experts.down[0], map(_hessian_of, map(inner, range(count)))
        yield experts.up[0], map(_hessian_of, map(rows, range(count)))
        return
    for index in range(count):
        yield experts.down[index], _hessian_of(inner(index))
        yield from zip(experts.up[index::count], repeat(_hessian_of(rows(index))))


class Calibration:
    """`given` is `init_inference`'s argument. Setting `interrupted` ends the work at the next sample."""

    def __init__(self, given: Any, weights: object) -> None:
        if isinstance(given, str | bytes) or not isinstance(given, Iterable | bool | None):
            raise TypeError(f"calibration must be batches of inputs, None or False, but is a {type(given).__name__}")
        self.is_off, self.interrupted, self._stages = given is False, threading.Event(), Stages(True)
        self.batches: Iterable[Any] | None = None
        if isinstance(given, Iterable):
            require_int4(weights)
            self.batches = [given] if isinstance(given, Tensor | Mapping) else given

    def _show(self, stage: str, done: int, total: int) -> None:
        if self.interrupted.is_set():
            raise KeyboardInterrupt
        self._stages.show(stage, done, total)

    @torch.no_grad()
    def hessians(self, model: nn.Module, stacks: Sequence[Any]) -> Iterator[tuple[Projection, object]]:
        """Each matrix, and the Hessian of its input. A block's may be replaced before the next is asked for."""
        # Batches that do not suit one stack are refused before another has changed.
        with self._unsupported_stack():
            given = {} if self.batches is None else {stack: self._given_samples(model, stack) for stack in stacks}
        for stack in stacks:
            with self._unsupported_stack(), contextlib.closing(self._stages):
                family = families.family_of(stack)
                samples = given.pop(stack, None) or self._own_samples(model, stack)
                layers = len(getattr(stack, family.row.blocks))
                for layer in range(layers):
                    yield from self._observe(family.bind(stack, only=layer), samples, layer, layers)

    @contextlib.contextmanager
    def _unsupported_stack(self) -> Iterator[None]:
        """It is left to be rounded with no data, unless the user brought some."""
        try:
            yield
        except UnsupportedError as reason:
            if self.batches is not None:
                raise ValueError(f"the kernels cannot run this model for calibration, because {reason}") from None

    def _observe(
        self, stack: Stack, samples: list[Tensor], layer: int, layers: int
    ) -> Iterator[tuple[Projection, object]]:
        (block,), op, new = stack.blocks, load_op("quantizer"), samples[0].new_empty
        width, groups, normed = samples[0].shape[-1], block.matrices, []
        widths = [group[0].shape[1] if group else width for group in groups]
        hessians = {index: _new_hessian(samples[0], widths[index]) for index, group in enumerate(groups) if group}
        for done, x in enumerate(samples, layer * len(samples)):
            self._show("Calibrating", done, layers * len(samples))
            length = x.shape[1]
            rotation = stack.rotation(x, 0) or (new(0, dtype=torch.int64), None, 1.0)
            cache = new(1, 2, 1, block.heads.keys, length, block.heads.size, dtype=stack.dtype)
            workspace = new(stack.op.workspace_size(stack.handle, length))
            inputs = [new(length, each) for each in widths]
            stack.op.trace_block(stack.handle, x, *rotation, cache, workspace, inputs)
            for index, hessian in hessians.items():
                op.accumulate(hessian, inputs[index])
            normed += inputs[2:3] if block.experts else []
        # No generator, which would keep the stack and so the floats of matrices that are already stored.
        found = [(each, hessian) for index, hessian in hessians.items() for each in groups[index]]
        return chain(found, _expert_hessians(block.experts, torch.cat(normed)) if block.experts else ())

    def _own_samples(self, model: nn.Module, stack: Any) -> list[Tensor]:
        """Raises UnsupportedError for a stack that takes no tokens, or has no head to write them with."""
        family, config, heads = families.family_of(stack), stack.config, heads_beside(model, stack)
        blocks, head = family.bind(stack), heads[0][1] if heads else None
        # Inside a model of another kind, the stack's own embedding may never have been trained.
        is_base = getattr(model, "base_model", None) is stack
        is_tied = head is None and is_base and getattr(config, "tie_word_embeddings", False)
        ends = family.ends(stack, None if is_tied else parts.projection(head), config)
        bos = getattr(config, "bos_token_id", None)
        writer = LanguageModel(blocks, ends, None)
        rotation = blocks.rotation(torch.empty(1, 1, 0, dtype=blocks.dtype, device=blocks.device), 0)
        frequencies, amplitude = (None, 1.0) if rotation is None else (rotation[1].tolist(), rotation[2])
        limits = (writer.positions or config.max_position_embeddings, bos if isinstance(bos, int) else None)
        ids = _bridge.write_samples(writer, frequencies, amplitude, *limits, Memory(blocks.device).allocate, self._show)
        return _first_inputs(stack, (torch.tensor(ids, device=blocks.device),), {})

    def _given_samples(self, model: nn.Module, stack: Any) -> list[Tensor]:
        families.family_of(stack).bind(stack)  # refuses a stack that the kernels cannot run
        samples: list[Tensor] = []
        device = next(stack.parameters()).device

        def placed(value: Any) -> Any:
            return value.to(device) if isinstance(value, Tensor) else value

        def capture(_: nn.Module, args: Any, kwargs: Any) -> None:
            samples.extend(_first_inputs(stack, args, kwargs))
            raise _ReachedError

        # Kept for the next stack, as an iterator gives them only once.
        batches, kept = self.batches or (), list[Any]()
        self.batches = kept
        with stack.register_forward_pre_hook(capture, with_kwargs=True):
            for batch in batches:
                kept.append(batch)
                args = () if isinstance(batch, Mapping) else batch if isinstance(batch, tuple | list) else (batch,)
                if not all(isinstance(each, Tensor) for each in args[:1]):
                    raise TypeError("a batch must be a tensor, or a tuple or dict of the model's arguments")
                keywords = {name: placed(each) for name, each in batch.items()} if isinstance(batch, Mapping) else {}
                with contextlib.suppress(_ReachedError):
                    model(*map(placed, args), **keywords)
                if sum(each.shape[1] for each in samples) > MAX_TOKENS:
                    raise ValueError(f"calibration must hold at most {MAX_TOKENS:,} tokens")
        if not samples or not all(each.isfinite().all() for each in samples):
            raise ValueError(f"calibration must bring inputs to the {type(stack).__name__}, and only finite ones")
        return samples


def _first_inputs(stack: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """What this call would give the first block, without its padding: float32 [1, length, width] each."""
    call = families.family_of(stack).call(stack, args, kwargs)
    x, _ = call.first_input(0)
    mask = call.masks(0, [0], x.device, sliding_cache=False)
    rows = list(x)
    if isinstance(mask, Tensor) and mask.dim() == 4:
        # As a model of text and images makes it. Only padding does not see itself.
        own = mask[:, 0].expand(-1, x.shape[1], -1).diagonal(dim1=1, dim2=2)
        mask = own > torch.finfo(own.dtype).min if own.is_floating_point() else own
    if isinstance(mask, Tensor):
        rows = [row[kept[: len(row)].bool()] for row, kept in zip(rows, mask, strict=True)]
    pieces = (piece for row in rows if len(row) for piece in row.split(MAX_SAMPLE_LENGTH))
    return [piece[None].to(torch.float32, memory_format=torch.contiguous_format, copy=True) for piece in pieces]
