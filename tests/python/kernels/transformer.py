"""A random stack of blocks: given to the inference op, and written out in torch in float64."""

import functools
import itertools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from input_rounding import allowance
from matrices import TYPES, Matrix, random_matrix, shifted, with_rounding
from torch.nn import functional

ACTIVATIONS = {
    "identity": lambda x: x,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu": functional.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "silu": functional.silu,
}
MASKS = [torch.int64, torch.bool, torch.float32]
LLAMA = {"rms": True, "biases": False, "split": True, "gated": True, "rotary": True, "activation": "silu"}
GEMMA = LLAMA | {"head_norms": True, "offset_norms": True, "output_norms": True, "local_rope": True, "windows": (21, 0)}
EPSILON = 1e-5
AMPLITUDE, LOCAL_AMPLITUDE = 1.125, 0.875
CPU_PATH, GENERAL_PATH, PERSISTENT_PATH = range(3)


@dataclass
class Norm:
    handle: object
    weight: torch.Tensor
    bias: torch.Tensor | None

    def __call__(self, x):
        if self.bias is not None:
            return functional.layer_norm(x, self.weight.shape, self.weight.double(), self.bias.double(), EPSILON)
        return x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * self.weight


class Scales(NamedTuple):
    table: float = 1
    inputs: float = 1
    residual: float = 1
    logits: float = 1


@dataclass
class Block:
    attention_norm: Norm
    qkv: list[Matrix]
    output: Matrix
    head_norms: list[Norm]
    window: int
    mlp_norm: Norm
    up: list[Matrix]
    down: Matrix
    output_norms: list[Norm]

    def rounds_inputs(self):
        return any(matrix.group for matrix in (*self.qkv, self.output, *self.up, self.down))


def handles(parts):
    return [part.handle for part in parts]


def activated(activation, up, x):
    first, *gated = (matrix(x) for matrix in up)
    return ACTIVATIONS[activation](first) * (gated[0] if gated else 1)


def assert_near(found, expected, name, rtol=2e-4, slack=0):
    torch.testing.assert_close(
        found.double(), expected, rtol=rtol, atol=2e-4 + slack, msg=lambda text: f"{name}: {text}"
    )


@dataclass
class Model:
    """GPT-2's shape, unless told otherwise."""

    backend: object
    heads: int
    head_size: int
    storage: torch.dtype | str = torch.float32
    activation: str = "gelu_tanh"
    layers: int = 2
    inner: int = 72
    width: int = 0
    key_heads: int = 0
    rms: bool = False
    biases: bool = True
    split: bool = False  # queries, keys and values have a matrix each
    gated: bool = False
    rotary: bool = False
    head_norms: bool = False
    offset_norms: bool = False  # RMSNorms multiply by 1 + weight
    output_norms: bool = False
    fused_gate: bool = False  # a gate and its partner are two halves of one matrix
    rotated: int = 0  # of a head's elements, if not all
    local_rope: bool = False
    scales: Scales = field(default_factory=Scales)
    sharpness: float = 2  # of attention's scores, which magnifies every rounding before them
    centred: bool = False  # whether zero points lie near the middle, as they must if activations are rounded
    windows: tuple[int, ...] = (0,)  # the layers take them in turn
    dtype: torch.dtype | None = None  # of norms and biases
    column_major: tuple[bool, ...] = (False,)  # the matrices take them in turn
    offset: int = 0  # of every tensor from an aligned address, in elements
    persistent: bool = False  # whether a GPU must run a few decodes as one kernel, or must use the general ones
    most_decodes: int = 8  # that it must run so

    def __post_init__(self):
        self.width = self.width or self.heads * self.head_size
        self.key_heads = self.key_heads or self.heads
        self.dtype = self.dtype or (self.storage if self.storage in TYPES else torch.bfloat16)
        self.layouts = itertools.cycle(self.column_major)
        self.scale = self.sharpness / self.head_size**0.5
        self.frequencies = 1e4 ** -torch.linspace(
            0, 1, (self.rotated or self.head_size) // 2, device=self.backend.device
        )
        self.local_frequencies = self.frequencies.sqrt() / 2
        self.blocks = [self.block(self.windows[layer % len(self.windows)]) for layer in range(self.layers)]
        self.final = self.norm(self.width, self.rms)
        self.handle = self.stack_of(self.blocks)

    def stack_of(self, blocks):
        op, shape = self.backend.op, (self.heads, self.key_heads, self.scale)
        attentions = [
            op.attention_of(
                b.attention_norm.handle, handles(b.qkv), b.output.handle, handles(b.head_norms), *shape, b.window
            )
            for b in blocks
        ]
        mlps = [self.mlp_of(block) for block in blocks]
        if self.rotated:
            attentions = [op.partly_rotated(attention, self.rotated) for attention in attentions]
        for index, block in enumerate(blocks if self.output_norms else []):
            attentions[index] = op.normed_attention(attentions[index], block.output_norms[0].handle)
            mlps[index] = op.normed_mlp(mlps[index], block.output_norms[1].handle)
        stack = op.scaled(op.stack(attentions, mlps, self.final.handle), *self.scales)
        return op.with_local_rope(stack, self.local_frequencies, LOCAL_AMPLITUDE) if self.local_rope else stack

    def mlp_of(self, block):
        return self.backend.op.mlp_of(block.mlp_norm.handle, handles(block.up), block.down.handle, self.activation)

    def random(self, *shape, dtype=None):
        return torch.randn(shape, device=self.backend.device).to(dtype or self.dtype)

    def norm(self, width, rms, dtype=None):
        op, weight = self.backend.op, shifted(self.random(width, dtype=dtype) / 4 + 1, self.offset)
        if rms and self.offset_norms:
            return Norm(op.offset_rms_norm(weight.sub_(1), EPSILON), 1 + weight.double(), None)
        bias = None if rms else shifted(self.random(width, dtype=dtype) / 4, self.offset)
        return Norm(op.rms_norm(weight, EPSILON) if rms else op.layer_norm(weight, bias, EPSILON), weight, bias)

    def matrix(self, rows, columns):
        bias_type = self.dtype if self.biases else None
        layout = next(self.layouts)
        return random_matrix(self.backend, self.storage, rows, columns, bias_type, self.offset, layout, self.centred)

    def up(self):
        if not self.fused_gate:
            return [self.matrix(self.inner, self.width) for _ in range(1 + self.gated)]
        fused = self.matrix(2 * self.inner, self.width)
        return [
            replace(
                fused,
                handle=self.backend.op.rows_of(fused.handle, first, self.inner),
                weight=fused.weight[first : first + self.inner],
                bias=fused.bias[first : first + self.inner] if self.biases else None,
            )
            for first in (0, self.inner)
        ]

    def block(self, window):
        qkv = [count * self.head_size for count in (self.heads, self.key_heads, self.key_heads)]
        # The resident kernel takes one type for all norms. The general kernels are the same for any.
        is_general = self.backend.device == "cuda" and not self.is_persistent()
        odd_type = TYPES[TYPES.index(self.dtype) - 1] if is_general else None
        return Block(
            self.norm(self.width, self.rms),
            [self.matrix(rows, self.width) for rows in (qkv if self.split else [sum(qkv)])],
            self.matrix(self.width, qkv[0]),
            [self.norm(self.head_size, rms=True) for _ in range(2 * self.head_norms)],
            window,
            self.norm(self.width, self.rms, odd_type),
            self.up(),
            self.matrix(self.width, self.inner),
            [self.norm(self.width, rms=True) for _ in range(2 * self.output_norms)],
        )

    def tokens(self, sequences=1, queries=1):
        return self.random(sequences, queries, self.width, dtype=torch.float32)

    def positions(self, x, past):
        """They differ from the places in the cache, and between sequences, as they do after padding."""
        return past + torch.arange(x.shape[1], device=x.device) + torch.arange(len(x), device=x.device)[:, None] * 7 + 3

    def cache(self, sequences, past, room, dtype=torch.float32):
        """NaN in the unused part shows any read of it."""
        cache = self.random(self.layers, 2, sequences, self.key_heads, past + room, self.head_size, dtype=dtype)
        cache[..., past:, :] = torch.nan
        return cache

    def mask(self, kind, sequences, queries, past):
        """A second sequence's first two queries see no key at all."""
        keep = torch.rand(sequences, self.heads, queries, past + queries + 2, device=self.backend.device) < 0.6
        keep[1:2, ..., : past + 2] = False
        if kind == torch.float32:
            return torch.randn_like(keep, dtype=kind).where(keep, -torch.inf)
        return keep[:, 0, 0].to(kind).t().contiguous().t()

    def workspace(self, tokens):
        return torch.full((self.backend.op.workspace_size(self.handle, tokens),), torch.nan, device=self.backend.device)

    def is_persistent(self):
        return self.persistent and not self.backend.avoids_persistent

    def path_for(self, x):
        if self.backend.device == "cpu":
            return CPU_PATH
        suits = self.is_persistent() and x.shape[1] == 1 and len(x) <= self.most_decodes
        return PERSISTENT_PATH if suits else GENERAL_PATH

    def step(self, x, cache, past, mask=None, workspace=None, keep_inputs=True):
        out = torch.full_like(x, torch.nan)
        inputs = x.new_full((self.layers, *x.shape), torch.nan) if keep_inputs else None
        workspace = self.workspace(x.shape[0] * x.shape[1]) if workspace is None else workspace
        op, rest = self.backend.op, (cache, past, mask, workspace, out, inputs)
        if self.rotary:
            path = op.rotary_step(self.handle, x, self.positions(x, past), self.frequencies, AMPLITUDE, *rest)
        else:
            path = op.step(self.handle, x, *rest)
        assert path == self.path_for(x), f"{list(x.shape)} after {past} ran on path {path}"
        return out, inputs

    def turn(self, heads, positions, window):
        is_local = self.local_rope and window
        frequencies, amplitude = (
            (self.local_frequencies, LOCAL_AMPLITUDE) if is_local else (self.frequencies, AMPLITUDE)
        )
        angles = (positions[:, None, :, None].float() * frequencies).double()
        low, high, rest = heads.tensor_split([len(frequencies), 2 * len(frequencies)], -1)
        turned = torch.complex(low, high) * torch.polar(torch.full_like(angles, amplitude), angles)
        return torch.cat([turned.real, turned.imag, rest], -1)

    def added(self, block, layer, output):
        """What attention (0) or the MLP (1) adds to the stream."""
        return self.scales.residual * (block.output_norms[layer](output) if block.output_norms else output)

    def score_bias(self, x, past, mask, window):
        keys = torch.arange(past + x.shape[1], device=x.device)
        if mask is not None and mask.dim() == 4:
            return mask[..., : len(keys)]
        ages = keys[past:, None] - keys
        seen = (ages >= 0) & (ages < (window or len(keys)))
        return torch.where(seen if mask is None else seen & (mask[:, None, None, : len(keys)] != 0), 0, -torch.inf)

    def reference(self, block, x, cache, past, mask):
        """Attends over the cache that the step left, and also returns the keys and values that belong in it."""
        qkv = torch.cat([matrix(block.attention_norm(x)) for matrix in block.qkv], -1)
        qkv = qkv.unflatten(-1, (-1, self.head_size)).transpose(1, 2)
        queries, keys, values = qkv.split([self.heads, self.key_heads, self.key_heads], 1)
        if block.head_norms:
            queries, keys = block.head_norms[0](queries), block.head_norms[1](keys)
        if self.rotary:
            queries, keys = (self.turn(each, self.positions(x, past), block.window) for each in (queries, keys))
        cached = cache[..., : past + x.shape[1], :].double().repeat_interleave(self.heads // self.key_heads, 2)
        scores = queries @ cached[0].mT * self.scale + self.score_bias(x, past, mask, block.window)
        attended = (scores.softmax(-1).nan_to_num(0) @ cached[1]).transpose(1, 2).flatten(2)
        x = x + self.added(block, 0, block.output(attended))
        return x + self.added(block, 1, self.mlp(block, block.mlp_norm(x))), torch.stack([keys, values])

    def mlp(self, block, normed):
        return block.down(activated(self.activation, block.up, normed))

    def check(self, x, cache, past, mask=None, workspace=None):
        """Each block is checked from the input that it really had, so that a failure names the block at fault."""
        before = cache.clone()
        out, inputs = self.step(x, cache, past, mask, workspace)
        total = past + x.shape[1]
        expected = coarse = x.double() * self.scales.inputs
        rounding = max(torch.finfo(cache.dtype).eps, 2e-4)
        case = f"{list(x.shape)} after {past}"
        for layer, block in enumerate(self.blocks):
            assert_near(
                inputs[layer], expected, f"{case}, the input of block {layer}", slack=allowance(expected, coarse)
            )
            reference = functools.partial(self.reference, block, inputs[layer].double(), cache[layer], past, mask)
            expected, fresh = reference()
            coarse, coarse_fresh = with_rounding(reference) if block.rounds_inputs() else (expected, fresh)
            assert_near(
                cache[layer, ..., past:total, :],
                fresh,
                f"{case}, the cache of block {layer}",
                rounding,
                allowance(fresh, coarse_fresh),
            )
        expected = self.final(expected)
        assert_near(out, expected, f"{case}, the output", slack=allowance(expected, self.final(coarse)))
        assert torch.equal(cache[..., :past, :], before[..., :past, :])
        assert cache[..., total:, :].isnan().all()

    def check_random(self, sequences, queries, past, mask=None, cache_type=torch.float32):
        self.check(self.tokens(sequences, queries), self.cache(sequences, past, queries + 2, cache_type), past, mask)
