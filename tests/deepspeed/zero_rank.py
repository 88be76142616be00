"""One rank: trains with each setting in argv[2], and saves the weights in the folder argv[1]."""

import json
import os
import sys
from pathlib import Path

import torch

import opsmith

STEPS, BATCH = 6, 8
SETTINGS = {"lr": 1e-2, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(13, 31), torch.nn.Tanh(), torch.nn.Linear(31, 5))


def batches():
    generator = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        yield torch.randn(BATCH, 13, generator=generator), torch.randn(BATCH, 5, generator=generator)


def train(stage, offload, rank, ranks):
    import deepspeed
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

    model = make_model()
    optimizer = (DeepSpeedCPUAdam if offload else FusedAdam)(model.parameters(), **SETTINGS)
    # Without the threshold, stage 3 over gloo can use small parameters before they have arrived, with any optimizer.
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    zero |= {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    if offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    config = {"train_micro_batch_size_per_gpu": BATCH // ranks, "gradient_clipping": 0, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for batch in batches():
        x, y = (tensor.chunk(ranks)[rank].to(engine.device) for tensor in batch)
        engine.backward(torch.nn.functional.mse_loss(engine(x), y))
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return [param.detach().cpu().clone() for param in model.parameters()]


def main():
    opsmith.deepspeed.enable()
    import deepspeed

    folder, rank, ranks = Path(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend = "nccl" if os.environ["DS_ACCELERATOR"] == "cuda" else "gloo"
    deepspeed.init_distributed(
        backend, auto_mpi_discovery=False, init_method=(folder / "store").as_uri(), rank=rank, world_size=ranks
    )
    weights = [train(stage, offload, rank, ranks) for stage, offload in json.loads(sys.argv[2])]
    torch.save(weights, folder / f"{rank}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
