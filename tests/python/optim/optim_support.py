"""Twin optimizers, ours and torch's, that are given the same gradients."""

import copy
import sys

import torch

import opsmith

SHAPES = [(5, 7), (33,), (), (2, 3, 4, 5), (0, 3)]
NAMES = ["AdamW", "Adam", "Adagrad", "Lion"]
# For GLOO_SOCKET_IFNAME. Empty leaves the choice to gloo.
LOOPBACK = "lo" if sys.platform == "linux" else ""


class ReferenceLion(torch.optim.Optimizer):
    """torch has none. This is the paper's algorithm."""

    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0, maximize=False):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                grad = -param.grad if group["maximize"] else param.grad
                moment = self.state[param].setdefault("exp_avg", torch.zeros_like(param))
                beta1, beta2 = group["betas"]
                direction = (beta1 * moment + (1 - beta1) * grad).sign()
                param.mul_(1 - group["lr"] * group["weight_decay"]).sub_(group["lr"] * direction)
                moment.mul_(beta2).add_(grad, alpha=1 - beta2)


def reference_class(name):
    return ReferenceLion if name == "Lion" else getattr(torch.optim, name)


def make_params(device, dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape, generator=generator).to(device, dtype)) for shape in shapes]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def twins(name, device, arrange=list, extras=None, **options):
    """`arrange` turns a list of parameters into the constructor's first argument."""
    ours = getattr(opsmith.optim, name)(arrange(make_params(device)), **options, **(extras or {}))
    return ours, reference_class(name)(arrange(make_params(device)), **options)


def two_groups(params):
    return [{"params": params[:2]}, {"params": params[2:], "lr": 0.03, "weight_decay": 0.2}]


def set_grads(optimizer, seed, scale=1.0):
    """They are exact in every 16-bit type."""
    generator = torch.Generator().manual_seed(1000 + seed)
    for param in params_of(optimizer):
        grad = torch.randint(-100, 100, param.shape, generator=generator) / 64 + 1 / 128
        param.grad = (grad * scale).to(param.device, param.dtype)


def train(*optimizers, steps=range(3)):
    for seed in steps:
        for optimizer in optimizers:
            set_grads(optimizer, seed)
            optimizer.step()


def assert_alike(ours, reference, rtol=1e-5, atol=1e-6):
    """Every element of every parameter, and of all the state that the reference has."""
    for mine, theirs in zip(params_of(ours), params_of(reference), strict=True):
        torch.testing.assert_close(mine, theirs, rtol=rtol, atol=atol, equal_nan=True)
        for key, value in reference.state.get(theirs, {}).items():
            own = ours.state[mine][key].to("cpu", value.dtype if key == "step" else None)
            torch.testing.assert_close(own, value.cpu(), rtol=rtol, atol=atol, equal_nan=True)


def snapshot(optimizer):
    return copy.deepcopy([[param.data for param in params_of(optimizer)], optimizer.state_dict()["state"]])


def assert_unchanged(optimizer, before):
    torch.testing.assert_close(snapshot(optimizer), before, rtol=0, atol=0)
