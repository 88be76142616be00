"""Training a bf16 transformer with its optimizer in host memory, beside ZeRO-Offload and torchao.

Each contender runs in a process of its own. The processes import their libraries together, and then take turns.
"""

import argparse
import gc
import importlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch
from torch import nn
from torch.nn import functional

SETTINGS = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
LIBRARIES = {"deepspeed": "deepspeed", "opsmith": "opsmith.optim", "torchao": "torchao.optim"}
BASELINE = "ZeRO-Offload"
# The first steps allocate the state.
WARM_UP = 2


class Transformer(nn.Module):
    def __init__(self, layers: int, width: int, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each next token."""
        hidden = self.embedding(tokens[:, :-1])
        future = torch.ones(hidden.shape[1], hidden.shape[1], dtype=torch.bool, device=tokens.device).triu(1)
        for block in self.blocks:
            hidden = block(hidden, future, is_causal=True)
        return functional.cross_entropy(self.head(self.norm(hidden)).flatten(0, 1).float(), tokens[:, 1:].flatten())


@dataclass
class Training:
    forward: Callable[[torch.Tensor], torch.Tensor]
    backward: Callable[[torch.Tensor], object]
    step: Callable[[], object]


def with_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer) -> Training:
    return Training(model, torch.Tensor.backward, lambda: (optimizer.step(), optimizer.zero_grad()))


def with_opsmith(model: nn.Module, **options: object) -> Training:
    from opsmith.optim import OffloadAdamW

    return with_optimizer(model, OffloadAdamW(model.parameters(), **SETTINGS, **options))


def with_torchao(model: nn.Module) -> Training:
    from torchao.optim import CPUOffloadOptimizer

    return with_optimizer(model, CPUOffloadOptimizer(model.parameters(), offload_gradients=True, **SETTINGS))


def with_deepspeed(model: nn.Module, arguments: argparse.Namespace) -> Training:
    import deepspeed

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    backend = "nccl" if arguments.device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{arguments.folder}/ranks", rank=0, world_size=1)
    config = {
        "train_micro_batch_size_per_gpu": arguments.batch,
        "bf16": {"enabled": True},
        "gradient_clipping": arguments.clip or 0.0,
        "optimizer": {"type": "AdamW", "params": SETTINGS},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}},
    }
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    return Training(engine, engine.backward, engine.step)


def contenders(library: str, arguments: argparse.Namespace) -> Iterator[tuple[str, Callable[[nn.Module], Training]]]:
    if library == "deepspeed":
        yield BASELINE, lambda model: with_deepspeed(model, arguments)
    elif library == "torchao":
        yield "torchao (bf16 state, no masters, no clipping)", with_torchao
    else:
        variants = {"opsmith, release_gradients": {"release_gradients": True}, "opsmith": {}}
        variants |= {f"opsmith, chunks of {size} MiB": {"chunk_bytes": size << 20} for size in arguments.chunk_mib}
        for name, options in variants.items():
            yield name, lambda model, options=options: with_opsmith(model, max_grad_norm=arguments.clip, **options)


def measure(prepare: Callable[[nn.Module], Training], arguments: argparse.Namespace) -> dict[str, object]:
    on_gpu = arguments.device == "cuda"

    def now_ms() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() * 1e3

    torch.manual_seed(0)
    with torch.device(arguments.device):
        model = Transformer(arguments.layers, arguments.width, arguments.vocabulary).bfloat16()
        tokens = torch.randint(arguments.vocabulary, (arguments.batch, arguments.length + 1))
    size = sum(param.numel() for param in model.parameters())
    training = prepare(model)
    losses, both_ms, step_ms = [], [], []
    for index in range(WARM_UP + arguments.repeats):
        if on_gpu and index == WARM_UP:
            torch.cuda.reset_peak_memory_stats()
        loss = training.forward(tokens)
        start = now_ms()
        training.backward(loss)
        middle = now_ms()
        training.step()
        end = now_ms()
        losses.append(loss.item())
        both_ms.append(end - start)
        step_ms.append(end - middle)
    return {
        "parameters": size,
        "both_ms": statistics.median(both_ms[WARM_UP:]),
        "step_ms": statistics.median(step_ms[WARM_UP:]),
        "peak_gb": torch.cuda.max_memory_allocated() / 1e9 if on_gpu else 0.0,
        "losses": losses,
    }


def serve(library: str, arguments: argparse.Namespace, parent: Connection) -> None:
    """Says that it is ready, waits for its turn, and sends a row for each of the library's contenders."""
    # The libraries' own chatter stays out of the table.
    os.dup2(2, 1)
    importlib.import_module(LIBRARIES[library])
    parent.send(None)
    parent.recv()
    for name, prepare in contenders(library, arguments):
        parent.send((name, measure(prepare, arguments)))
        gc.collect()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def gather(arguments: argparse.Namespace) -> Iterator[tuple[str, dict | None]]:
    """Each contender's figures, and None for a process that failed or ran out of time."""
    context, children = multiprocessing.get_context("spawn"), []
    for library in arguments.libraries:
        near, far = context.Pipe()
        process = context.Process(target=serve, args=(library, arguments, far), daemon=True)
        process.start()
        far.close()
        children.append((library, process, near))
    for _, _, pipe in children:
        pipe.poll(arguments.timeout)
    for library, process, pipe in children:
        try:
            pipe.send(None)
            while pipe.poll(arguments.timeout):
                if row := pipe.recv():
                    yield row
        except (EOFError, ConnectionError):
            process.join(arguments.timeout)
        process.kill()
        process.join()
        if process.exitcode != 0:
            yield library, None


def agrees(losses: list[float], baseline: list[float]) -> bool:
    """To a twentieth of how far the baseline's loss moved, so that a contender that learns nothing is found out."""
    allowed = (max(baseline) - min(baseline)) / 20
    return all(abs(got - want) < allowed for got, want in zip(losses, baseline, strict=True))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    sizes = {"layers": 18, "width": 2048, "vocabulary": 32000, "batch": 2, "length": 512, "repeats": 5}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--clip", type=float, help="the largest gradient norm")
    parser.add_argument("--chunk-mib", type=int, nargs="+", default=[], help="more rows of opsmith, one for each size")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one row")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    print(
        f"torch {torch.__version__}, {torch.get_num_threads()} threads, {arguments.batch * arguments.length} tokens\n\n"
        f"| Contender | Parameters | Backward and step, ms | {BASELINE} over it | Step, ms | Peak GPU memory, GB "
        f"| Losses | As the first row's |\n{'|---' * 8}|",
        flush=True,
    )
    rows, failed = {}, False
    with tempfile.TemporaryDirectory() as arguments.folder:
        for name, row in gather(arguments):
            if row is None:
                print(f"| {name} | failed |", flush=True)
                failed = True
                continue
            rows[name] = row
            same = agrees(row["losses"], next(iter(rows.values()))["losses"])
            # torchao has no master weights, so it rounds small updates away.
            failed |= name.startswith("opsmith") and not same
            ratio = f"{rows[BASELINE]['both_ms'] / row['both_ms']:.2f}" if BASELINE in rows else ""
            print(
                f"| {name} | {row['parameters']:,} | {row['both_ms']:.0f} | {ratio} | {row['step_ms']:.0f} "
                f"| {row['peak_gb']:.2f} | {' '.join(f'{loss:.2f}' for loss in row['losses'])} "
                f"| {'yes' if same else 'NO'} |",
                flush=True,
            )
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()
