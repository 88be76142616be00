"""Encoding and decoding through `opsmith.quant`: on a GPU beside a copy and DeepSpeed, on the CPU beside torch ops."""

import argparse
import functools
import importlib
import sys
import traceback
from collections.abc import Callable, Iterator
from types import ModuleType

import torch
from timing import Work, print_heading, print_row, wall_ms

from opsmith.quant import QuantizedTensor, quantize

COLUMNS = 4096
GROUP_SIZES = (128, 512)
FP_FORMATS = ("fp8_e4m3", "fp8_e5m2", "fp6_e3m2", "fp6_e2m3", "fp4_e2m1", "fp12_e4m7")
BLOCK_FORMATS = ("mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e2m3", "mxfp4", "nvfp4")
# Its `q_bits` and `q_mantisa_bits`, as its Python passes them.
DEEPSPEED_FORMATS = {
    "fp8_e4m3": (8, 3),
    "fp8_e5m2": (8, 2),
    "fp6_e3m2": (6, 2),
    "fp4_e2m1": (4, 1),
    "fp12_e4m7": (12, 4),
}
PARTS = 8
REDUCTION_GROUP_SIZE = 2048
QUEUED_CALLS = 20

Case = Callable[[], None]


def require(holds: object, what: str) -> None:
    if not holds:
        raise RuntimeError(what)


def gpu_ms(*works: Work) -> list[float]:
    """Calls are queued, and each result is dropped at once, so that one block of memory serves them all."""

    def queue(work: Work) -> None:
        for _ in range(QUEUED_CALLS):
            work()

    return [ms / QUEUED_CALLS for ms in wall_ms(*(functools.partial(queue, work) for work in works))]


def beside_a_copy(x: torch.Tensor, title: str, format: str, group_size: int | None = None, **options: object) -> None:
    def encode() -> QuantizedTensor:
        return quantize(x, format, group_size, **options)

    q, out = encode(), torch.full_like(x, torch.nan)
    error = torch.dist(q.dequantize(out=out), x) / torch.linalg.vector_norm(x)
    # Four bits lose about 0.14 of normal data.
    require(error < 0.2, f"{title} decodes with a relative error of {error}")
    encode_ms, decode_ms, copy_ms = gpu_ms(encode, q.dequantize, lambda: out.copy_(x))
    ideal_ms = copy_ms * (x.nbytes + q.nbytes) / (2 * x.nbytes)
    cells = [f"{ms:.4g} | {ideal_ms / ms:.1%}" for ms in (encode_ms, decode_ms)]
    print(f"| {title} | {q.group_size} | {' | '.join(cells)} | {2 * x.nbytes / copy_ms / 1e6:.0f} |", flush=True)


def bandwidth_cases(x: torch.Tensor) -> Iterator[Case]:
    columns = ["Format", "Group", "Encode, ms", "Share of copy", "Decode, ms", "Share of copy", "Copy, GB/s"]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {x.numel():,} bf16 values\n")
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    case = functools.partial(functools.partial, beside_a_copy, x)
    for format in (*FP_FORMATS, "int8", "int4"):
        yield from (case(format, format, size) for size in GROUP_SIZES)
    for format in ("int8", "int4"):
        yield from (case(f"{format}, asymmetric", format, size, symmetric=False) for size in GROUP_SIZES)
    yield from (case(format, format) for format in BLOCK_FORMATS)
    yield case("nvfp4, given its tensor scale", "nvfp4", tensor_scale=x.abs().max().float() / (448 * 6))


def beside_deepspeed_encoder(theirs: ModuleType, x: torch.Tensor, format: str, group_size: int) -> None:
    bits, mantissa = DEEPSPEED_FORMATS[format]
    packed = torch.zeros(x.numel() // group_size, group_size * bits // 8 + 4, dtype=torch.uint8, device=x.device)
    times = gpu_ms(
        lambda: theirs.quantize(packed, x, group_size, 0, bits, mantissa), lambda: quantize(x, format, group_size)
    )
    require(packed[-1].any(), f"DeepSpeed wrote no {format}")
    print_row(f"Encode {format}, groups of {group_size}", "DeepSpeed", *times)


def beside_deepspeed_reduction(theirs: ModuleType, values: int, bits: int) -> None:
    ours = importlib.import_module("opsmith.quant.deepspeed_quantizer")
    groups = values // REDUCTION_GROUP_SIZE
    codes = torch.randint(-128, 128, (values * bits // 8,), dtype=torch.int8, device="cuda")
    steps = torch.empty(groups, 1, device="cuda").uniform_(0.01, 0.02)
    works = [
        functools.partial(op.quantized_reduction, codes, steps, groups, groups // PARTS, bits, op.Symmetric, PARTS)
        for op in (theirs, ours)
    ]
    print_row(f"INT{bits} `quantized_reduction`, {PARTS} parts", "DeepSpeed", *gpu_ms(*works))
    (their_codes, their_steps), (our_codes, our_steps) = (work() for work in works)
    # DeepSpeed sums in fp16, so a code may land on its neighbour.
    same = (our_codes == their_codes).float().mean()
    require(same > 0.8 and torch.allclose(our_steps, their_steps, rtol=0.01), f"INT{bits} differs: {same} are equal")


def deepspeed_cases(x: torch.Tensor, folder: str) -> Iterator[Case]:
    sys.path.insert(0, folder)
    fp_quantizer, quantizer = importlib.import_module("fp_quantizer"), importlib.import_module("quantizer")
    print_heading("\nBeside DeepSpeed's kernels")
    for format in DEEPSPEED_FORMATS:
        yield from (functools.partial(beside_deepspeed_encoder, fp_quantizer, x, format, size) for size in GROUP_SIZES)
    yield from (functools.partial(beside_deepspeed_reduction, quantizer, x.numel(), bits) for bits in (4, 8))


def encode_in_torch(groups: torch.Tensor, format: str) -> tuple[torch.Tensor, torch.Tensor]:
    """As few temporaries as torch allows, and no care for a group of zeros or NaN."""
    largest = torch.maximum(groups.amax(1, keepdim=True), groups.amin(1, keepdim=True).neg_()).float()
    scales = largest.div_(127 if format == "int8" else 448)
    scaled = groups / scales if groups.dtype == torch.float32 else groups.float().div_(scales)
    return scaled.round_().to(torch.int8) if format == "int8" else scaled.to(torch.float8_e4m3fn), scales


def decode_in_torch(codes: torch.Tensor, scales: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    if out.dtype == torch.float32:
        return out.copy_(codes).mul_(scales)
    return out.copy_(codes.float().mul_(scales))


def beside_torch(groups: torch.Tensor, format: str) -> None:
    q, (codes, scales) = quantize(groups, format), encode_in_torch(groups, format)
    require(torch.equal(q.codes, codes.view(torch.uint8)) and torch.equal(q.scales, scales), f"{format} codes differ")
    out = torch.empty_like(groups)
    require(torch.equal(q.dequantize(), decode_in_torch(codes, scales, out)), f"{format} decodes differently")
    pairs = {
        "encode": (lambda: encode_in_torch(groups, format), lambda: quantize(groups, format)),
        "decode": (lambda: decode_in_torch(codes, scales, torch.empty_like(groups)), q.dequantize),
        "decode into `out`": (lambda: decode_in_torch(codes, scales, out), lambda: q.dequantize(out=out)),
    }
    for title, works in pairs.items():
        print_row(f"{format}, {str(groups.dtype).removeprefix('torch.')}, {title}", "torch ops", *wall_ms(*works))


def cpu_cases(x: torch.Tensor) -> Iterator[Case]:
    capability = torch.backends.cpu.get_cpu_capability()
    print_heading(f"{torch.get_num_threads()} {capability} threads, torch {torch.__version__}, {x.numel():,} values")
    for dtype in (torch.float32, torch.bfloat16):
        groups = x.to(dtype).view(-1, 128)
        yield from (functools.partial(beside_torch, groups, format) for format in ("fp8_e4m3", "int8"))


def count_failures(cases: Iterator[Case]) -> int:
    """One case that fails does not cost the run its other figures."""
    failures = 0
    for case in cases:
        try:
            case()
        except Exception:
            traceback.print_exc()
            failures += 1
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--log2-size", type=int, help="2 to this power values; 28 on a GPU and 26 on the CPU")
    parser.add_argument("--deepspeed-ops", metavar="DIR", help="holds its compiled fp_quantizer and quantizer modules")
    arguments = parser.parse_args()
    on_gpu = arguments.device == "cuda"
    if arguments.deepspeed_ops and not on_gpu:
        parser.error("--deepspeed-ops needs --device cuda")
    log2_size = arguments.log2_size or (28 if on_gpu else 26)
    # DeepSpeed overruns its buffers unless the groups are a multiple of 8, and counts in 32 bits.
    if not 17 <= log2_size <= 30:
        parser.error("--log2-size must be from 17 to 30")

    torch.manual_seed(0)
    dtype = torch.bfloat16 if on_gpu else torch.float32
    x = torch.randn(2**log2_size // COLUMNS, COLUMNS, dtype=dtype, device=arguments.device)
    failures = count_failures(bandwidth_cases(x) if on_gpu else cpu_cases(x))
    if arguments.deepspeed_ops:
        failures += count_failures(deepspeed_cases(x, arguments.deepspeed_ops))
    if failures:
        raise SystemExit(f"{failures} cases failed")


if __name__ == "__main__":
    main()
