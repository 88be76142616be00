"""A decoding step of a mixture of experts on the GPU, beside the time that a copy takes to move the bytes it must read.

A step is the op's `forward`, from tokens to greedy picks, over random weights and a paged cache. It must read the dense
weights, the cache, and once each expert that a token chose. Those are counted for the very steps that are timed.
"""

import argparse
import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch
from timing import copy_bandwidth, queued_ms

import opsmith

POSITIONS, PAGE = 192, 32
HEAD_SIZE = 128
EPSILON = 1e-6
STEPS = 4  # each with tokens of its own
FORMATS = {"int8": ("int8", 8, 128), "int4": ("int4_zero_point", 4, 64)}  # the op's name, the bits and the group


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    key_heads: int
    head_norms: bool
    experts: int
    top_k: int
    inner: int
    vocabulary: int


SHAPES = {
    "Qwen3-30B-A3B": Shape(48, 2048, 32, 4, True, 128, 8, 768, 151_936),
    "Mixtral-8x7B": Shape(32, 4096, 32, 8, False, 8, 2, 14336, 32_000),
}


@dataclass
class Matrix:
    handle: Any
    size: int  # in bytes


@dataclass
class Layer:
    attention: Any
    experts: Any
    router: torch.Tensor
    dense_bytes: int
    expert_bytes: int


class Model:
    """If there are fewer `distinct` layers than the shape has, they repeat."""

    def __init__(self, shape: Shape, weights: str, distinct: int) -> None:
        self.op, self.shape, self.weights = opsmith.load("transformer_inference"), shape, weights
        self.dtype = torch.float16 if weights == "float16" else torch.bfloat16
        self.norm = self.rms_norm(shape.width)
        layers = [self.layer() for _ in range(min(distinct, shape.layers))]
        self.layers = list(itertools.islice(itertools.cycle(layers), shape.layers))
        self.table = self.op.matrix(self.random(1.0, shape.vocabulary, shape.width), None)
        self.head = self.matrix(shape.vocabulary, shape.width)
        self.handle = self.joined([each.attention for each in self.layers], [each.experts for each in self.layers])

    def joined(self, attentions: list[Any], mlps: list[Any]) -> Any:
        return self.op.language_model(self.op.stack(attentions, mlps, self.norm), [self.table], [], self.head.handle)

    def random(self, spread: float, *size: int) -> torch.Tensor:
        return torch.empty(size, dtype=self.dtype, device="cuda").normal_(std=spread)

    def rms_norm(self, width: int) -> Any:
        return self.op.rms_norm(torch.ones(width, dtype=self.dtype, device="cuda"), EPSILON)

    def matrix(self, *size: int) -> Matrix:
        """With three sizes, one for each expert."""
        op, (*rows, columns) = self.op, size
        if self.weights not in FORMATS:
            weight = self.random(columns**-0.5, *size)
            return Matrix((op.matrix if len(size) == 2 else op.expert_matrices)(weight, None), weight.nbytes)
        name, bits, group = FORMATS[self.weights]
        limit = 2 ** (bits - 1)
        # Codes with a mean would push all tokens the same way, and so to the same experts.
        values = torch.randint(1 - limit, limit, size, dtype=torch.int8, device="cuda").view(torch.uint8)
        codes = values if bits == 8 else values[..., ::2] & 15 | values[..., 1::2] << 4
        scales = ((torch.rand((*rows, columns // group), device="cuda") + 1) * columns**-0.5 / limit).bfloat16().float()
        describe = op.quantized_matrix if len(size) == 2 else op.quantized_expert_matrices
        return Matrix(describe(name, codes, scales, columns, None), codes.nbytes + scales.nbytes)

    def layer(self) -> Layer:
        op, shape = self.op, self.shape
        qkv = self.matrix((shape.heads + 2 * shape.key_heads) * HEAD_SIZE, shape.width)
        output = self.matrix(shape.width, shape.heads * HEAD_SIZE)
        head_norms = [self.rms_norm(HEAD_SIZE) for _ in range(2 * shape.head_norms)]
        router = self.random(shape.width**-0.5, shape.experts, shape.width)
        gate, up = (self.matrix(shape.experts, shape.inner, shape.width) for _ in range(2))
        down = self.matrix(shape.experts, shape.width, shape.inner)
        norms = [self.rms_norm(shape.width) for _ in range(2)]
        scoring = (head_norms, shape.heads, shape.key_heads, HEAD_SIZE**-0.5, 0)
        routed = ([gate.handle, up.handle], down.handle, "silu", shape.top_k, True)
        return Layer(
            op.attention_of(norms[0], [qkv.handle], output.handle, *scoring),
            op.experts_of(norms[1], op.matrix(router, None), *routed),
            router,
            qkv.size + output.size + router.nbytes,
            (gate.size + up.size + down.size) // shape.experts,
        )


class Decoder:
    """Steps that each give every sequence its last token anew."""

    def __init__(self, model: Model, sequences: int) -> None:
        op, shape, pages = model.op, model.shape, POSITIONS // PAGE
        self.model, self.sequences = model, sequences
        self.cache = model.random(1.0, shape.layers, 2, sequences * pages, shape.key_heads, PAGE, HEAD_SIZE)
        with torch.device("cuda"):
            starts = torch.arange(sequences + 1, dtype=torch.int32)
            table = torch.randperm(sequences * pages, dtype=torch.int32).view(sequences, pages)
            self.rows = starts[:-1]
            self.batch = op.batch(starts, torch.full_like(self.rows, POSITIONS), table, sequences, 1, POSITIONS)
            self.rope = (torch.full((sequences,), POSITIONS - 1), 1e6 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE))
            tokens = torch.randint(shape.vocabulary, (STEPS, sequences), dtype=torch.int32)
            self.inputs = [op.inputs(each, None, None, *self.rope, 1.0) for each in tokens]
            self.logits = torch.empty((sequences, shape.vocabulary), dtype=model.dtype)
            self.workspace = torch.empty(op.forward_workspace_size(model.handle, sequences, sequences))
            greedy = torch.tensor([[0, 0, 1, 0, 1]] * sequences, dtype=torch.float64)
            streams = torch.zeros((sequences, 2), dtype=torch.int64)
            scratch = torch.empty(op.sampling_scratch_size(sequences, shape.vocabulary))
            picks = torch.empty((3, sequences), dtype=torch.int32)
            self.sampling = op.sampling(greedy, streams, None, None, None, None, False, scratch, picks, None, None)

    def run(self) -> None:
        for inputs in self.inputs:
            self.model.op.forward(
                self.model.handle,
                inputs,
                self.batch,
                self.cache,
                self.rows,
                self.logits,
                [self.sampling],
                self.workspace,
            )

    def step_ms(self) -> float:
        ms = queued_ms(self.run, calls=1 if self.sequences > 8 else 3) / STEPS
        if not self.logits.isfinite().all():
            raise SystemExit("the logits are not finite")
        return ms

    def chosen_experts(self) -> float:
        """In a layer, on average. A layer's attention, with an MLP of zeros, gives what its router saw."""
        model, op, shape = self.model, self.model.op, self.model.shape
        zeros = torch.zeros((64, shape.width), dtype=model.dtype, device="cuda")
        idle = op.mlp_of(model.norm, [op.matrix(zeros, None)], op.matrix(zeros.view(-1, 64), None), "identity")
        alone = [model.joined([layer.attention], [idle]) for layer in model.layers]
        workspace = self.workspace.new_empty(op.forward_workspace_size(alone[0], self.sequences, 0))
        states = self.workspace.new_empty((shape.layers + 1, self.sequences, shape.width))
        given, no_logits, count = torch.full_like(self.rows, -(2**31)), (self.rows[:0], self.logits[:0]), 0
        for inputs in self.inputs:
            op.forward_with_states(
                model.handle, inputs, self.batch, self.cache, *no_logits, [], self.workspace, None, states[:-1]
            )
            for index, layer in enumerate(model.layers):
                own, cache = op.inputs(given, None, states[index], *self.rope, 1.0), self.cache[index : index + 1]
                op.forward_with_states(
                    alone[index], own, self.batch, cache, *no_logits, [], workspace, states[-1], None
                )
                count += len((states[-1] @ layer.router.float().T).topk(shape.top_k).indices.unique())
        return count / STEPS / shape.layers

    def bytes_read(self, chosen: float) -> float:
        layers = sum(layer.dense_bytes + chosen * layer.expert_bytes for layer in self.model.layers)
        return layers + self.model.head.size + self.cache.nbytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=list(SHAPES), default="Qwen3-30B-A3B")
    parser.add_argument("--weights", nargs="+", choices=["bfloat16", "float16", *FORMATS], default=["bfloat16", "int4"])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--layers", type=int, help="in place of the shape's")
    parser.add_argument("--distinct", type=int, help="for a smaller GPU: make only so many layers, and repeat them")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU")
    shape = SHAPES[arguments.shape]
    shape = replace(shape, layers=arguments.layers or shape.layers)
    distinct = min(arguments.distinct or shape.layers, shape.layers)

    bandwidth = copy_bandwidth()
    print(f"{torch.cuda.get_device_name()}. A copy moves {bandwidth:,.0f} GB/s.")
    print(f"{arguments.shape}: {shape.layers} layers, {distinct} of them distinct, and {POSITIONS} positions.\n")
    print(
        "| Weights | Batch | Experts chosen in a layer | GB read | ms | Share of copy bandwidth |\n" + "|---" * 6 + "|"
    )
    torch.manual_seed(0)
    for weights in arguments.weights:
        model = Model(shape, weights, distinct)
        for sequences in arguments.batches:
            decoder = Decoder(model, sequences)
            ms, chosen = decoder.step_ms(), decoder.chosen_experts()
            gigabytes = decoder.bytes_read(chosen) / 1e9
            share = gigabytes / ms * 1e3 / bandwidth
            print(f"| {weights} | {sequences} | {chosen:.1f} | {gigabytes:.2f} | {ms:.3f} | {share:.1%} |", flush=True)
        del model, decoder


if __name__ == "__main__":
    main()
