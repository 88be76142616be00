"""The optimizer modules, called as DeepSpeed calls them, against its formulas in float64."""

import pytest
import torch

from opsmith.deepspeed.op_module import OpModule

LR, BETA1, BETA2, EPS, DECAY, STEP = 0.05, 0.9, 0.95, 1e-3, 0.3, 3
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
TYPES = [(F32, F32), (F16, F32), (F16, F16), (BF16, F32), (BF16, BF16)]


def tensors(param_type=F32, state_type=F32, shape=(7, 19), device="cpu"):
    generator = torch.Generator().manual_seed(0)
    p, g, m, v = (torch.randn(shape, generator=generator).to(device) for _ in range(4))
    return [p.to(param_type), g.to(param_type), m.to(state_type), (v * v + 0.1).to(state_type)]


def adam(given, adamw=True, corrected=True, scale=1.0):
    p, g, m, v = (tensor.double() for tensor in given)
    used = g * scale + (0 if adamw else DECAY * p)
    m, v = BETA1 * m + (1 - BETA1) * used, BETA2 * v + (1 - BETA2) * used**2
    first, second = (1 - BETA1**STEP, 1 - BETA2**STEP) if corrected else (1, 1)
    return [p - (LR * DECAY * p if adamw else 0) - LR / first * m / ((v / second).sqrt() + EPS), g, m, v]


def lion(given):
    p, g, m = (tensor.double() for tensor in given)
    return [p * (1 - LR * DECAY) - LR * (BETA1 * m + (1 - BETA1) * g).sign(), g, BETA2 * m + (1 - BETA2) * g]


def adagrad(given, decay):
    p, g, sums = (tensor.double() for tensor in given)
    sums = sums + (g + decay * p) ** 2
    return [p - LR * g / (sums.sqrt() + EPS), g, sums]


def assert_rounded(actual, expected):
    for tensor, exact in zip(actual, expected, strict=True):
        torch.testing.assert_close(tensor.double(), exact, rtol=torch.finfo(tensor.dtype).eps, atol=2e-6)


def cpu_adam(adamw=True):
    module = OpModule("cpu_adam")
    assert module.create_adam(4, 1.0, 0.1, 0.2, 1.0, 0.0, adamw, False) == 0
    module.create_adam(5, 1.0, 0.1, 0.2, 1.0, 0.0, not adamw, False)
    return module


def settings(corrected=True, step=STEP):
    return 4, step, LR, BETA1, BETA2, EPS, DECAY, corrected


@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize(("adamw", "corrected"), [(True, True), (False, True), (True, False)])
def test_adam_update(types, adamw, corrected):
    given = tensors(*types)
    expected = adam(given, adamw, corrected)
    assert cpu_adam(adamw).adam_update(*settings(corrected), *given) == 0
    assert_rounded(given, expected)


def test_adam_update_takes_a_tensor_as_step_and_a_strided_parameter():
    given = tensors()
    given[0] = given[0].t().contiguous().t()
    expected = adam(given)
    cpu_adam().adam_update(*settings(step=torch.tensor(float(STEP))), *given)
    assert_rounded(given, expected)


def test_scaled_updates_agree_to_the_bit_in_pieces_and_with_a_copy():
    module, whole, cut = cpu_adam(), tensors(shape=1000), tensors(shape=1000)
    expected, copy = adam(whole, scale=0.3), torch.full((1000,), torch.nan, dtype=BF16)
    module.adam_update_scaled(*settings(), *whole, 0.3)
    for *piece, out in zip(*(tensor.split(module.adam_block_numel()) for tensor in (*cut, copy)), strict=True):
        module.adam_update_scaled_copy(*settings(), *piece, 0.3, out)
    assert_rounded(whole, expected)
    torch.testing.assert_close([*cut, copy], [*whole, whole[0].to(BF16)], rtol=0, atol=0)


@pytest.mark.parametrize("op", ["adam", "lion", "adagrad"])
def test_update_copy(op, device):
    p, g, m, v = tensors()
    module, arguments, expected = {
        "adam": (cpu_adam(), (*settings(), p, g, m, v), adam([p, g, m, v])),
        "lion": (OpModule("cpu_lion"), (0, STEP, LR, BETA1, BETA2, DECAY, p, g, m), lion([p, g, m])),
        "adagrad": (OpModule("cpu_adagrad"), (0, STEP, LR, EPS, DECAY, p, g, v), adagrad([p, g, v], DECAY)),
    }[op]
    update, copy = getattr(module, f"{op}_update_copy"), torch.zeros(p.numel(), dtype=F16, device=device)
    with pytest.raises(ValueError, match="the copy has 132 elements, but the parameter has 133"):
        update(*arguments, copy[1:])
    update(*arguments, copy)
    assert_rounded([p], expected[:1])
    assert torch.equal(copy.cpu(), p.half().view(-1))


@pytest.mark.parametrize("shape", [(), (300_000,)])
@pytest.mark.parametrize(("adamw", "corrected"), [(True, True), (False, True), (True, False)])
def test_rollback_undoes_a_step(adamw, corrected, shape):
    before = tensors(shape=shape)
    after = [tensor.float() for tensor in adam(before, adamw, corrected)]
    assert cpu_adam(adamw).adam_rollback(*settings(corrected), *after) == 0
    torch.testing.assert_close(after, before)


def test_rollback_of_the_first_step_leaves_no_negative_second_moment():
    module, (p, g, m, v) = cpu_adam(), tensors()
    arguments = (*settings(step=1), p, g, m.zero_(), v.zero_())
    module.adam_update(*arguments)
    module.adam_rollback(*arguments)
    assert 0 <= v.min() <= v.max() < 1e-6


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize(("mode", "corrected"), [(1, 1), (0, 1), (1, 0)])
def test_multi_tensor_adam(dtype, mode, corrected, device):
    slots = [tensors(dtype, dtype, shape, device) for shape in [(7, 19), (0,), (), (1025,)]]
    expected = [adam(slot, mode, corrected) for slot in slots]
    p, g, m, v = map(list, zip(*slots, strict=True))
    flag = torch.zeros(1, dtype=torch.int32, device=device)
    OpModule("fused_adam").multi_tensor_adam(
        65536, flag, [g, p, m, v], LR, BETA1, BETA2, EPS, STEP, mode, corrected, DECAY
    )
    for slot, exact in zip(slots, expected, strict=True):
        assert_rounded(slot, exact)


@pytest.mark.parametrize("types", TYPES)
def test_lion_update(types):
    given = tensors(*types)[:3]
    expected = lion(given)
    assert OpModule("cpu_lion").lion_update(0, STEP, LR, BETA1, BETA2, DECAY, *given) == 0
    assert_rounded(given, expected)


def test_multi_tensor_lion(device):
    p, g, m = given = tensors(device=device)[:3]
    expected = lion(given)
    OpModule("fused_lion").multi_tensor_lion(65536, None, [[g], [p], [m]], LR, BETA1, BETA2, STEP, DECAY)
    assert_rounded(given, expected)


@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize("decay", [0, DECAY])
def test_adagrad_update(types, decay):
    p, g, _, sums = tensors(*types)
    expected = adagrad([p, g, sums], decay)
    assert OpModule("cpu_adagrad").adagrad_update(0, STEP, LR, EPS, decay, p, g, sums) == 0
    assert_rounded([p, g, sums], expected)


def test_a_gradient_of_another_size_is_refused_and_changes_nothing():
    p, g, m, v = given = tensors()
    for call in (
        lambda: cpu_adam().adam_update(*settings(), p, g[:1], m, v),
        lambda: cpu_adam().adam_rollback(*settings(), p, g[:1], m, v),
        lambda: OpModule("cpu_adagrad").adagrad_update(0, STEP, LR, EPS, DECAY, p, g[:1], v),
    ):
        with pytest.raises(ValueError, match="shape"):
            call()
    torch.testing.assert_close(given, tensors(), rtol=0, atol=0)


def test_a_destroyed_optimizer_is_refused():
    module = cpu_adam()
    module.destroy_adam(4)
    with pytest.raises(ValueError, match="no Adam optimizer has the id 4"):
        module.adam_update(*settings(), *tensors())


def test_a_function_that_we_lack_is_named():
    with pytest.raises(AttributeError, match="cpu_adam has no function adam_undo_all"):
        cpu_adam().adam_undo_all(0)
