"""One AdamW step, beside torch's fused AdamW and DeepSpeed's CPUAdam or FusedAdam; and one of LAMB.

For AVX2 on a machine with AVX-512, set OPSMITH_CPU=avx2 and ATEN_CPU_CAPABILITY=avx2, and pass --no-deepspeed:
DeepSpeed builds for the machine's own instruction set.
"""

import argparse
import math
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
from timing import Work, wall_ms

import opsmith.optim
from opsmith.deepspeed.standin_lamb import FusedLamb

SETTINGS = {"lr": 1e-2, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
MAX_NORM = 1.0
SMALL = 2**14

Maker = Callable[[list[torch.Tensor]], torch.optim.Optimizer]


@dataclass(frozen=True)
class Case:
    title: str
    dtype: torch.dtype
    # What a single pass must read and write for an element. Clipping reads the gradient once more.
    element_bytes: int
    many: bool = False
    mixed: bool = False
    captured: bool = False


CASES = {
    "fp32": Case("One fp32 tensor", torch.float32, 28),
    "bf16": Case("One bf16 tensor, bf16 moments", torch.bfloat16, 14),
    "many": Case("Many fp32 tensors", torch.float32, 28, many=True),
    "captured": Case("Many fp32 tensors, in a CUDA graph", torch.float32, 28, many=True, captured=True),
    "mixed": Case("bf16 gradient, clip, fp32 master, bf16 weight", torch.bfloat16, 30, mixed=True),
}


def find_peers(device: str, deepspeed: bool) -> dict[str, Maker]:
    peers: dict[str, Maker] = {"torch": lambda params: torch.optim.AdamW(params, **SETTINGS, fused=True)}
    if deepspeed:
        from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

        if device == "cpu":
            peers["DeepSpeed"] = lambda params: DeepSpeedCPUAdam(params, **SETTINGS, fp32_optimizer_states=False)
        else:
            peers["DeepSpeed"] = lambda params: FusedAdam(params, **SETTINGS)
    return peers


def make_params(values: torch.Tensor, grads: torch.Tensor) -> list[torch.Tensor]:
    """One parameter a row, each in memory of its own."""
    params = [torch.nn.Parameter(row.clone()) for row in values]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.clone()
    return params


def separate_passes(param: torch.Tensor, make: Maker) -> Work:
    """A mixed-precision step from a peer's parts, with every buffer allocated ahead."""
    weight, master = param.detach(), torch.nn.Parameter(param.detach().float())
    master.grad = wide = torch.empty_like(master)
    optimizer = make([master])

    def step() -> None:
        wide.copy_(param.grad)
        # `dot` is threaded on the CPU, and `norm` over a whole tensor is not.
        wide.mul_((MAX_NORM / (torch.dot(wide, wide).sqrt() + 1e-6)).clamp(max=1))
        optimizer.step()
        weight.copy_(master.detach())

    return step


def agrees(ours: list[torch.Tensor], theirs: list[torch.Tensor], start: torch.Tensor) -> bool:
    """Compares how far the weights moved, at about a million places. A step that did nothing would be off by all."""
    stride = max(1, start.numel() // 2**20) | 1
    got, want = (torch.stack([param.detach()[::stride] for param in each]).float() for each in (ours, theirs))
    error = ((got - want).abs().max() / (want - start[:, ::stride]).abs().max()).item()
    return error < (1e-4 if start.dtype == torch.float32 else 0.1)


def captured(step: Work) -> Work:
    # The first step makes the state.
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    # A graph does not keep the optimizer's state alive.
    return lambda _owner=step: graph.replay()


def time_beside_ceiling(steps: list[Work], noise: torch.Tensor, repeats: int) -> tuple[list[float], float]:
    """Each step's ms, and the ceiling's GB/s. It takes its turn with the rest, and moves 8 bytes an element."""
    spare = noise.clone()
    ceiling = (lambda: spare.copy_(noise)) if noise.is_cuda else (lambda: spare.add_(1.0))
    # On a GPU steps are queued, as in training, so that the wait for the last does not count for much.
    calls = 4 if noise.is_cuda else 1
    works = [lambda work=work: [work() for _ in range(calls)] for work in (*steps, ceiling)]
    *step_ms, ceiling_ms = (ms / calls for ms in wall_ms(*works, repeats=repeats))
    return step_ms, 2 * noise.nbytes / ceiling_ms / 1e6


def time_lamb(noise: torch.Tensor, arguments: argparse.Namespace) -> None:
    """Its two passes move 40 bytes an element. torch has no LAMB."""
    count = 2**arguments.log2_size
    optimizer = FusedLamb(make_params(noise[None, -count:], noise[None, :count]), **SETTINGS)
    (ms,), limit = time_beside_ceiling([optimizer.step], noise, arguments.repeats)
    rate = count * 40 / ms / 1e6
    print(f"\nLAMB, one fp32 tensor of {count}: {ms:.4g} ms, {rate:.0f} GB/s, {rate / limit:.0%} of the ceiling")


def compare(case: Case, peers: dict[str, Maker], noise: torch.Tensor, arguments: argparse.Namespace) -> bool:
    """Prints a row, and says whether opsmith's weights came out as torch's."""
    shape = (arguments.tensors, SMALL) if case.many else (1, 2**arguments.log2_size)
    grads = noise[: math.prod(shape)].view(shape).to(case.dtype)
    start = noise[-math.prod(shape) :].view(shape).mul(0.02).to(case.dtype)
    params = {name: make_params(start, grads) for name in (*peers, "opsmith")}
    if case.mixed:
        steps = {name: separate_passes(params[name][0], make) for name, make in peers.items()}
        options = {"state_dtype": torch.float32, "master_weights": True, "max_grad_norm": MAX_NORM}
    else:
        steps = {name: make(params[name]).step for name, make in peers.items()}
        options = {"state_dtype": case.dtype}
    steps["opsmith"] = opsmith.optim.AdamW(params["opsmith"], **SETTINGS, **options).step
    if case.captured:
        # DeepSpeed counts its steps on the host, so a graph would repeat one step's bias correction.
        steps["torch"] = torch.optim.AdamW(params["torch"], **SETTINGS, fused=True, capturable=True).step
        steps |= {name: captured(steps[name]) for name in ("torch", "opsmith")}

    (*peer_ms, our_ms), limit = time_beside_ceiling(list(steps.values()), noise, arguments.repeats)
    rate = start.numel() * case.element_bytes / our_ms / 1e6
    step_ms = [*peer_ms, our_ms]
    cells = [f"{case.title}, {shape[0]} x {shape[1]}", *(f"{ms:.4g}" for ms in step_ms), f"{min(peer_ms) / our_ms:.2f}"]
    print("| " + " | ".join([*cells, f"{rate:.0f}", f"{limit:.0f}", f"{rate / limit:.0%}"]) + " |", flush=True)
    return agrees(params["opsmith"], params["torch"], start)


def describe(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}; the ceiling is a copy"
    return (
        f"{torch.get_num_threads()} threads, torch {torch.__version__} on {torch.backends.cpu.get_cpu_capability()}, "
        f"OPSMITH_CPU={os.environ.get('OPSMITH_CPU', '')}; the ceiling is an in-place add"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "lamb"], help="by default, all that the device has")
    parser.add_argument("--no-deepspeed", action="store_true")
    parser.add_argument("--log2-size", type=int, default=27, help="a large tensor has 2 to this power elements")
    parser.add_argument("--tensors", type=int, default=2000, help=f"how many small tensors, of {SMALL} elements")
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    cases = arguments.cases or [name for name in [*CASES, "lamb"] if name != "captured" or arguments.device == "cuda"]
    if "captured" in cases and arguments.device != "cuda":
        parser.error("the case captured needs --device cuda")
    peers = find_peers(arguments.device, not arguments.no_deepspeed)

    torch.manual_seed(0)
    # Drawing every number would take the CPU longer than the steps do.
    block = torch.randn(2**20 + 7, device=arguments.device)
    noise = block.repeat(max(2**arguments.log2_size, arguments.tensors * SMALL) // len(block) + 1)
    times = [f"{name}, ms" for name in (*peers, "opsmith")]
    columns = ["Case", *times, "Faster peer over opsmith", "opsmith, GB/s", "Ceiling, GB/s", "Share"]
    print(f"{describe(arguments.device)}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    wrong = [name for name in cases if name in CASES and not compare(CASES[name], peers, noise, arguments)]
    if "lamb" in cases:
        time_lamb(noise, arguments)
    if wrong:
        raise SystemExit(f"opsmith's weights differ from torch's in: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
