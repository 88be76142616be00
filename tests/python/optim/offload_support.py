"""What the tests of OffloadAdamW share: parameters, a small model, and the reference."""

import pytest
import torch
from torch import nn

# Small enough that the shapes below are cut, packed, and go round the ring many times.
CHUNK = 256
SHAPES = [(7,), (33, 41), (), (0, 3), (128,), (129,), (5, 3), (2, 64), (1,)]


def make_params(device, dtype=torch.bfloat16, shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(shape, generator=generator).to(device, dtype)) for shape in shapes]


def give_gradients(params, seed):
    """Through backward, so that hooks run."""
    generator = torch.Generator().manual_seed(seed)
    torch.autograd.backward(params, [torch.randn(param.shape, generator=generator).to(param) for param in params])


def train(params, optimizer, seeds):
    for seed in seeds:
        give_gradients(params, seed)
        optimizer.step()
        optimizer.zero_grad()


def tied_model(device, dtype=torch.bfloat16):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 16), nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 50))
    model[4].weight = model[0].weight
    return model.to(device, dtype)


def loss_of(model, seed):
    tokens = torch.randperm(50, generator=torch.Generator().manual_seed(seed))[:17].to(model[0].weight.device)
    return nn.functional.cross_entropy(model(tokens[:-1]).float(), tokens[1:])


class Reference:
    """torch.optim.AdamW over float32 masters of its own, and twins of the parameters to receive gradients."""

    def __init__(self, params, max_grad_norm=None, group=lambda masters: masters, **settings):
        self.twins = [nn.Parameter(param.detach().cpu().clone()) for param in params]
        self.masters = [nn.Parameter(twin.detach().float().clone()) for twin in self.twins]
        self.optimizer = torch.optim.AdamW(group(self.masters), **settings)
        self.max_grad_norm = max_grad_norm

    def step(self):
        for master, twin in zip(self.masters, self.twins, strict=True):
            master.grad = None if twin.grad is None else twin.grad.float().clone()
        if self.max_grad_norm:
            self.grad_norm = nn.utils.clip_grad_norm_(self.masters, self.max_grad_norm)
        self.optimizer.step()

    def zero_grad(self):
        for twin in self.twins:
            twin.grad = None

    def train(self, seeds):
        train(self.twins, self, seeds)

    def check(self, params, optimizer):
        for param, master in zip(params, self.masters, strict=True):
            ours, theirs = optimizer.state.get(param, {}), self.optimizer.state.get(master, {})
            assert ours.keys() - {"master_weight"} == theirs.keys()
            for key, value in theirs.items():
                torch.testing.assert_close(
                    ours[key], value, rtol=1e-5, atol=1e-6, equal_nan=True, check_dtype=key != "step"
                )
            weight = ours.get("master_weight", param.detach().cpu().float())
            torch.testing.assert_close(weight, master.detach(), rtol=1e-5, atol=1e-6, equal_nan=True)
            torch.testing.assert_close(param.detach().cpu(), weight.to(param.dtype), rtol=0, atol=0, equal_nan=True)


def snapshot(params, optimizer):
    tensors = [*params, *(value for param in params for _, value in sorted(optimizer.state.get(param, {}).items()))]
    return [tensor.detach().cpu().clone() for tensor in tensors]


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def grad_scaler(device, **options):
    if hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler(device, **options)
    if device == "cpu":
        pytest.skip("this torch has a GradScaler for CUDA only")
    return torch.cuda.amp.GradScaler(**options)
