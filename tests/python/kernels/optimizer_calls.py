"""Calls of the optimizer op's `step`, as dicts of its arguments, and what must come of them in float64."""

import torch

TYPES = [torch.float32, torch.float16, torch.bfloat16]
STATE = {
    "adam": ("first", "second"),
    "adamw": ("first", "second"),
    "adam+peak": ("first", "second", "peak"),
    "adamw+peak": ("first", "second", "peak"),
    "lion": ("first",),
    "adagrad": ("second",),
}
RULES = list(STATE)
ROLES = ("params", "grads", "first", "second", "peak", "masters")

# Far from the usual values and from each other, so that each term moves the result by much more than a rounding.
OPTIONS = {
    "trust_masters": False,
    "steps": (),
    "step": 3,
    "lr": 0.21,
    "beta1": 0.7123,
    "beta2": 0.8765,
    "eps": 0.03,
    "weight_decay": 0.3,
    "lr_decay": 0.15,
    "bias_correction": True,
    "maximize": False,
    "lr_factor": None,
    "grad_factor": None,
    "skip": None,
    "seed": -1,
    "dry_run": False,
}


def scalar(value, device):
    return torch.tensor(float(value), device=device)


def make_call(rule, shapes, device, dtype=torch.float32, masters=False, **options):
    """Random tensors. `dtype` is one type, or a function of the role and the place in the list."""
    call = {"rule": rule.removesuffix("+peak"), **{role: [] for role in ROLES}, **OPTIONS, **options}
    for index, shape in enumerate(shapes):
        for role in ("params", "grads", *STATE[rule]):
            values = torch.rand(shape) + 0.25 if role in ("second", "peak") else torch.randn(shape)
            call[role].append(values.to(device, dtype(role, index) if callable(dtype) else dtype, copy=True))
            if masters and role == "params":
                call["masters"].append(values.to(device))
    return call


def copy_of(value):
    if isinstance(value, dict):
        return {name: copy_of(item) for name, item in value.items()}
    if isinstance(value, list):
        return [copy_of(item) for item in value]
    return value.clone(memory_format=torch.contiguous_format) if isinstance(value, torch.Tensor) else value


def roles_in(call):
    return [role for role in ROLES if call[role]]


def flat(tensors):
    """Every element in index order, in float64, which holds each of the op's types exactly."""
    return torch.cat([tensor.reshape(-1).double() for tensor in tensors if tensor is not None]).cpu()


def assert_same(call, other, roles=(*ROLES, "steps")):
    for role in roles:
        if call[role]:
            torch.testing.assert_close(
                flat(call[role]), flat(other[role]), rtol=0, atol=0, equal_nan=True, msg=f"{role} differ"
            )


def advance(call, state, g, t):
    """One step of the float64 tensors in `state`, by the textbook. Returns what Lion takes the sign of."""
    rule, b1, b2, eps, decay = (call[name] for name in ("rule", "beta1", "beta2", "eps", "weight_decay"))
    lr = call["lr"] * (1 if call["lr_factor"] is None else call["lr_factor"].item())
    g = g * (1 if call["grad_factor"] is None else call["grad_factor"].item()) * (-1 if call["maximize"] else 1)
    p, blend = state["params"], None
    if rule in ("adam", "adagrad"):
        g = g + decay * p
    else:
        p = p * (1 - lr * decay)

    if rule == "lion":
        blend = b1 * state["first"] + (1 - b1) * g
        state["first"] = b2 * state["first"] + (1 - b2) * g
        change = blend.sign()
    elif rule == "adagrad":
        state["second"] = state["second"] + g**2
        change = g / (state["second"].sqrt() + eps) / (1 + (t - 1) * call["lr_decay"])
    else:
        m = state["first"] = b1 * state["first"] + (1 - b1) * g
        v = state["second"] = b2 * state["second"] + (1 - b2) * g**2
        if "peak" in state:
            v = state["peak"] = torch.maximum(state["peak"], v)
        if call["bias_correction"]:
            m, v = m / (1 - b1**t), v / (1 - b2**t)
        change = m / (v.sqrt() + eps)
    state["params"] = p - lr * change
    return blend


def weights_of(call):
    for param, master in zip(call["params"], call["masters"] or [None] * len(call["params"]), strict=True):
        if master is None:
            yield param
        elif call["trust_masters"]:
            yield master
        else:
            yield torch.where(master.to(param.dtype) == param, master, param.float())


def for_each_element(values, tensors):
    counts = torch.tensor([tensor.numel() for tensor in tensors])
    return torch.as_tensor(values, dtype=torch.float64).repeat_interleave(counts)


def reference(call):
    """The flat results for each role, and the elements whose sign in Lion is too close to call in float32."""
    state = {role: flat(call[role]) for role in ("first", "second", "peak") if call[role]}
    state["params"] = flat(weights_of(call))
    t = for_each_element(flat(call["steps"]) + 1, call["params"]) if call["steps"] else call["step"]
    blend = advance(call, state, flat(call["grads"]), t)
    return state, None if blend is None else (blend != 0) & (blend.abs() < 1e-6)


def spacing(values, tensors):
    """The distance between the two numbers around each value, in the type of its tensor."""
    kinds = [torch.finfo(tensor.dtype) for tensor in tensors]
    magnitude = values.abs().maximum(for_each_element([kind.tiny for kind in kinds], tensors))
    return magnitude.log2().floor().exp2() * for_each_element([kind.eps for kind in kinds], tensors)


def step_and_check(op, call):
    """Each element may be off by float32's arithmetic and one rounding to its type."""
    expected, undecided = reference(call)
    grads = flat(call["grads"])
    steps = flat(call["steps"]) if call["steps"] else None
    op.step(**call)

    assert torch.equal(flat(call["grads"]), grads), "a gradient was written"
    if steps is not None:
        assert torch.equal(flat(call["steps"]), steps + 1)
    weights = list(call["params"])
    for index, master in enumerate(call["masters"]):
        if master is not None:
            assert torch.equal(weights[index], master.to(weights[index].dtype)), f"params[{index}] is not its master"
            weights[index] = master
    for role, wanted in expected.items():
        tensors = weights if role == "params" else call[role]
        reach = [1 if call["seed"] >= 0 and tensor.dtype == torch.bfloat16 else 0.5 for tensor in tensors]
        allowed = spacing(wanted, tensors) * for_each_element(reach, tensors) + 1e-6 * (1 + wanted.abs())
        actual = flat(tensors)
        wrong = ~((actual - wanted).abs() <= allowed)
        if role == "params" and undecided is not None:
            wrong &= ~undecided
        if wrong.any():
            at = wrong.nonzero()[0].item()
            owner = int(for_each_element(range(len(tensors)), tensors)[at])
            raise AssertionError(
                f"{wrong.sum()} wrong elements; the first, in {role}[{owner}] of shape {list(tensors[owner].shape)}, "
                f"is {actual[at]}, but should be {wanted[at]}"
            )


class Guarded:
    """Copies of tensors in chosen layouts, with guards before, after and between their elements."""

    GUARD = 7.0
    MARGIN = 64

    def __init__(self):
        self.placed = []

    def place(self, tensor, offset=0, order=None, gap=1, padding=0):
        """`order` lists the axes, outermost first. `gap` is the innermost stride, and `padding` follows each axis."""
        strides, extent = [0] * tensor.ndim, gap
        for axis in reversed(order or range(tensor.ndim)):
            strides[axis] = extent
            extent = extent * tensor.shape[axis] + padding
        memory = tensor.new_full((extent + offset + 2 * self.MARGIN,), self.GUARD)
        view = memory.as_strided(tensor.shape, strides, self.MARGIN + offset).copy_(tensor)
        self.placed.append((memory, view))
        return view

    def assert_intact(self):
        """Wipes the copies, so it comes last."""
        for _, view in self.placed:
            view.fill_(self.GUARD)
        assert (torch.cat([memory for memory, _ in self.placed]) == self.GUARD).all(), "a guard was written"
