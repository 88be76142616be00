"""One of two CPU ranks. Its arguments are a folder that they share, and its rank."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import opsmith

LIMIT = 0.05


def make_model():
    """Seven rows split unevenly, and one row leaves the second rank an empty shard."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))


def make_sharded(mesh):
    model = fully_shard(make_model(), mesh=mesh)
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters()}]
    return model, opsmith.optim.AdamW(groups, lr=0.05, max_grad_norm=LIMIT)


def mean_of_ones():
    """torch 2.8's Gloo gives the sum where FSDP asks for the mean."""
    mean = torch.empty(1)
    dist.reduce_scatter_tensor(mean, torch.ones(2), op=dist.ReduceOp.AVG)
    return mean.item()


def backward(model, seed, rows=slice(None), divisor=1):
    model.zero_grad()
    inputs = torch.randn(8, 6, generator=torch.Generator().manual_seed(seed))[rows]
    ((model(inputs) - 1).square().mean() / divisor).backward()


def check_training(mesh, folder):
    plain = make_model()
    reference = torch.optim.AdamW(plain.parameters(), lr=0.05)
    model, ours = make_sharded(mesh)
    for seed in range(6):
        if seed == 3:
            dcp.save(dict(enumerate(get_state_dict(model, ours))), checkpoint_id=folder)
            model, ours = make_sharded(mesh)
            loaded = dict(zip("01", get_state_dict(model, ours), strict=True))
            dcp.load(loaded, checkpoint_id=folder)
            set_state_dict(model, ours, model_state_dict=loaded["0"], optim_state_dict=loaded["1"])
        backward(plain, seed)
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), LIMIT)
        reference.step()
        backward(model, seed, slice(dist.get_rank(), None, 2), mean_of_ones())
        version = model[0].weight._version
        ours.step()
        assert model[0].weight._version > version
        assert norm > LIMIT
        torch.testing.assert_close(ours.grad_norm, norm)
    for mine, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(mine.full_tensor(), theirs)
        torch.testing.assert_close(ours.state[mine]["exp_avg"].full_tensor(), reference.state[theirs]["exp_avg"])

    whole = ours.state_dict()
    whole["state"][0]["exp_avg"] = whole["state"][0]["exp_avg"].full_tensor()
    with pytest.raises(ValueError, match="set_optimizer_state_dict"):
        ours.load_state_dict(whole)


def check_copies_and_parts(mesh):
    """Copies count once in the norm and are rounded alike. Parts all count, and are rounded each in its own way."""

    def ones(placement):
        return DTensor.from_local(torch.ones(512, dtype=torch.bfloat16), mesh, [placement])

    copied, split = torch.nn.Parameter(ones(Replicate())), torch.nn.Parameter(ones(Shard(0)))
    copied.grad, split.grad = ones(Partial()), ones(Shard(0))
    ours = opsmith.optim.Lion([copied, split], lr=2**-9, stochastic_rounding=True, max_grad_norm=1.0)
    ours.step()
    assert ours.grad_norm.item() == pytest.approx((512 * 2**2 + 1024) ** 0.5)
    for param, alike in ((copied, True), (split, False)):
        held = DTensor.from_local(param.detach().to_local().float(), mesh, [Shard(0)]).full_tensor().view(2, 512)
        assert held.min() < 1
        assert torch.equal(held[0], held[1]) == alike


def check_flat_shards_refuse_a_limit():
    """Each rank has a part of the gradients in plain tensors, so its own norm is not the model's."""
    for kind in (opsmith.optim.AdamW, opsmith.optim.OffloadAdamW):
        for use_orig_params in (False, True):
            model = FullyShardedDataParallel(
                make_model(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
            )
            ours = kind(model.parameters())
            backward(model, 0)
            ours.step()
            ours.max_grad_norm = LIMIT
            with pytest.raises(ValueError, match="the model's clip_grad_norm_"):
                ours.step()

        model = make_model()
        backward(model, 0)
        with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
            ZeroRedundancyOptimizer(model.parameters(), kind, max_grad_norm=LIMIT).step()

        flat = torch.ones(4, requires_grad=True)
        flat.grad = torch.ones(4)
        whole = kind([flat], max_grad_norm=LIMIT)
        whole.step()
        assert whole.grad_norm == 2
        # As DeepSpeed's ZeRO does.
        ours = kind(model.parameters(), max_grad_norm=LIMIT)
        ours.param_groups[0]["params"] = [flat]
        with pytest.raises(ValueError, match="gradient_clipping"):
            ours.step()


def main():
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    os.chdir(folder)  # on Windows, torch cannot open a store whose path is not ASCII
    store = dist.FileStore("store", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=200))
    mesh = init_device_mesh("cpu", (2,))
    check_training(mesh, folder / "checkpoint")
    check_copies_and_parts(mesh)
    check_flat_shards_refuse_a_limit()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
