"""Runs a declared class's own code and the kernels on the same small inputs.

Both get a stand-in for the model, with random float32 weights. So the comparison is as strict for a 16-bit or quantized
model as for any other, no part hides behind weights of zero or one, and the verdict outlasts edits of the weights.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from opsmith.inference.description import UnsupportedError
from opsmith.inference.families import parts
from opsmith.inference.families.family import Family

Arguments = dict[str, Any]

_PROMPT = 4  # tokens, after which one more is decoded
_TOLERANCE = 1e-3
_SHIFT = 64  # from one matrix to the next, in elements
_FAR_POSITION = 3000


class _StandIns:
    """Every matrix is a view of one run of random numbers, which is about as long as the largest."""

    def __init__(self, matrices: list[Tensor], width: int) -> None:
        self.device = matrices[0].device
        self._generator = torch.Generator(self.device).manual_seed(0)
        self._pool = self.random(max(map(Tensor.numel, matrices)) + _SHIFT * len(matrices)).mul_(width**-0.5)
        self._starts = dict(zip(map(id, matrices), range(0, len(self._pool), _SHIFT), strict=False))
        self._configs: dict[int, Any] = {}

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device=self.device)

    def _values(self, name: str, like: Tensor) -> Tensor:
        if id(like) in self._starts:
            return self._pool.narrow(0, self._starts[id(like)], like.numel()).view(like.shape)
        # The rows of a table overlap, since it may be far larger than a block.
        values = self.random(sum(like.shape) + 1).mul_(0.2).add_(like.dim() < 2 and name != "bias")
        return values.as_strided(like.shape, (1,) * like.dim())

    def of(self, module: Any) -> Any:
        twin = module._replicate_for_data_parallel()
        own = vars(twin)
        own.update({name: value.copy() for name, value in own.items() if isinstance(value, dict)})
        for name, parameter in module._parameters.items():
            twin._parameters[name] = None if parameter is None else nn.Parameter(self._values(name, parameter), False)
        for name, buffer in module._buffers.items():
            twin._buffers[name] = buffer.float() if buffer is not None and buffer.is_floating_point() else buffer
        for name, child in module._modules.items():
            twin._modules[name] = None if child is None else self.of(child)
        if "config" in own:
            own["config"] = config = copy.deepcopy(own["config"], self._configs)
            # The others take no float32, or compile first.
            if parts.implementation_of(config) not in ("eager", "sdpa"):
                config._attn_implementation = "sdpa"
        return twin

    def tolerance(self) -> float:
        """It is wider where the user lets torch's float32 products round, as with TF32."""
        x = self.random(64, 64)
        return max(_TOLERANCE, 30 * _error(x @ x, x.double() @ x.double()))


def _error(found: Tensor, expected: Tensor) -> float:
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def _cases(family: Family, model: Any, embeddings: Tensor) -> Iterator[Callable[[int, int], Arguments]]:
    """Each gives the further arguments for the tokens from `start` to `end`."""
    named, places = family.dialect.positional, torch.arange(_PROMPT + 1, device=embeddings.device)
    yield lambda start, end: {"use_cache": True}
    yield lambda start, end: {"use_cache": True, "output_hidden_states": True}
    if "attention_mask" in named:
        mask = torch.stack([places >= 0, places != 1]).long()
        yield lambda start, end: {"use_cache": True, "attention_mask": mask[:, :end]}
    if "position_ids" in named:
        last = min(getattr(model.config, "max_position_embeddings", 0), _FAR_POSITION) - 1
        positions = torch.stack([places * 2, places + max(last - _PROMPT, 0)])
        positions = positions.expand(3, -1, -1) if family.row.mrope else positions
        yield lambda start, end: {"use_cache": True, "position_ids": positions[..., start:end]}
    yield lambda start, end: {"use_cache": True, "cache_position": places[start:end]}
    if "input_ids" in named and isinstance(table := getattr(model, family.row.token_table, None), nn.Embedding):
        ids = torch.stack([places, places + 1]) % table.num_embeddings
        yield lambda start, end: {"use_cache": True, "inputs_embeds": None, "input_ids": ids[:, start:end]}


def _results(forward: Callable[[Arguments], Any], case: Any, embeddings: Tensor, cache_name: str) -> list[Any]:
    first = forward({"inputs_embeds": embeddings[:, :_PROMPT].clone(), **case(0, _PROMPT)})
    later = {"inputs_embeds": embeddings[:, _PROMPT:].clone(), cache_name: first[cache_name]}
    return [first, forward(later | case(_PROMPT, _PROMPT + 1))]


def _form(output: Any) -> object:
    return type(output), {name: len(value) if name == "hidden_states" else None for name, value in output.items()}


def _require_agreement(found: Any, expected: Any, tolerance: float) -> None:
    states = [(each.last_hidden_state, *(each.hidden_states or ())) for each in (found, expected)]
    for ours, theirs in zip(*states, strict=True):
        if ours.shape != theirs.shape or not _error(ours, theirs) <= tolerance:
            raise UnsupportedError("its own code and the kernels disagreed in a trial")


def run(family: Family, model: Any, ours: Callable[[Any, Arguments], Any]) -> set[str]:
    """Returns the arguments with which the two agree. Raises UnsupportedError if they compute something different."""
    blocks, cache_name = getattr(model, family.row.blocks), family.dialect.cache_name
    width = len(getattr(blocks[0], family.row.attention_norm).weight)
    stand_ins = _StandIns([each for each in blocks.parameters() if each.dim() > 1], width)
    tried: set[str] = set()
    with torch.no_grad(), torch.autocast(stand_ins.device.type, enabled=False):
        twin, embeddings, tolerance = (
            stand_ins.of(model),
            stand_ins.random(2, _PROMPT + 1, width),
            stand_ins.tolerance(),
        )

        def own(arguments: Arguments) -> Any:
            return type(twin).forward(twin, **arguments)

        for case in _cases(family, twin, embeddings):
            try:
                expected = _results(own, case, embeddings, cache_name)
                forms = list(map(_form, expected))
            except torch.cuda.OutOfMemoryError:
                raise
            except Exception as error:
                if tried:
                    continue
                raise UnsupportedError(f"its own code failed in a trial, with {error!r}") from None
            found = _results(lambda arguments: ours(twin, arguments), case, embeddings, cache_name)
            if list(map(_form, found)) != forms:
                if tried:
                    continue
                raise UnsupportedError(f"it does not return a {type(found[0]).__name__} with the family's fields")
            for pair in zip(found, expected, strict=True):
                _require_agreement(*pair, tolerance)
            tried |= {"inputs_embeds", cache_name, *case(0, 1)}
    return tried
