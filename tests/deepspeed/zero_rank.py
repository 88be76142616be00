"""One rank: trains with each setting in argv[2], and saves the weights in the folder argv[1]."""

import contextlib
import json
import os
import sys
from pathlib import Path

import torch

STEPS, BATCH = 6, 8
SETTINGS = {"lr": 1e-2, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(13, 31), torch.nn.Tanh(), torch.nn.Linear(31, 5))


def batches():
    generator = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        yield torch.randn(BATCH, 13, generator=generator), torch.randn(BATCH, 5, generator=generator)


def reference():
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), **SETTINGS)
    for x, y in batches():
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    return [param.detach() for param in model.parameters()]


def make_engine(stage, offload, zero_settings=(), **settings):
    import deepspeed
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

    model = make_model()
    optimizer = (DeepSpeedCPUAdam if offload else FusedAdam)(model.parameters(), **SETTINGS)
    # Without the threshold, stage 3 over gloo can use small parameters before they have arrived, with any optimizer.
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    zero |= {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    if offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    zero.update(zero_settings)
    rows = BATCH // torch.distributed.get_world_size()
    config = {"train_micro_batch_size_per_gpu": rows, "gradient_clipping": 0, "zero_optimization": zero}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config | settings)[0]


def train(engine, until=STEPS):
    """Goes on from the step that the engine has reached, and returns the weights."""
    import deepspeed

    for batch in list(batches())[engine.global_steps : until]:
        x, y = (tensor.chunk(engine.world_size)[engine.global_rank].to(engine.device) for tensor in batch)
        engine.backward(torch.nn.functional.mse_loss(engine(x), y))
        engine.step()
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        return [param.detach().cpu().clone() for param in engine.module.parameters()]


@contextlib.contextmanager
def process_group(address):
    import deepspeed

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend = "nccl" if os.environ["DS_ACCELERATOR"] == "cuda" else "gloo"
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, init_method=address, rank=rank, world_size=ranks)
    yield rank
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def main():
    import opsmith

    opsmith.deepspeed.enable()
    folder = Path(sys.argv[1])
    with process_group((folder / "store").as_uri()) as rank:
        weights = [train(make_engine(stage, offload)) for stage, offload in json.loads(sys.argv[2])]
        torch.save(weights, folder / f"{rank}.pt")


if __name__ == "__main__":
    main()
