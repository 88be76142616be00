"""OffloadAdamW with release_gradients=True."""

import weakref

import pytest
import torch
from offload_support import (
    CHUNK,
    Reference,
    assert_identical,
    give_gradients,
    loss_of,
    make_params,
    snapshot,
    tied_model,
    train,
)
from optim_support import LOOPBACK

from opsmith.optim import OffloadAdamW
from opsmith.optim.offload_gradient import ReleasedGradient


def releasing(params, **settings):
    return OffloadAdamW(params, **{"lr": 0.01, "chunk_bytes": CHUNK, **settings}, release_gradients=True)


def is_released(param):
    return isinstance(param.grad, ReleasedGradient) and param.grad.gradient.resident is None


def test_accumulating_over_tied_weights_equals_keeping_the_gradients(device):
    results = []
    for release in (False, True):
        model = tied_model(device)
        optimizer = OffloadAdamW(model.parameters(), lr=0.01, chunk_bytes=CHUNK, release_gradients=release)
        for seed in range(9):
            loss_of(model, seed).backward()
            assert all(is_released(param) == release for param in model.parameters())
            if seed % 3 == 2:
                optimizer.step()
                # As transformers' Trainer does.
                model.zero_grad()
        results.append(snapshot(list(model.parameters()), optimizer))
    assert_identical(*results)


@pytest.mark.parametrize("late", [False, True], ids=["from the start", "set later"])
def test_the_accumulated_gradient_is_what_is_clipped(device, late):
    params = make_params(device)
    reference = Reference(params, max_grad_norm=0.1, lr=0.01)
    optimizer = releasing(params, max_grad_norm=None if late else 0.1)
    optimizer.max_grad_norm = 0.1
    for each, stepper in ((params, optimizer), (reference.twins, reference)):
        give_gradients(each, 0)
        give_gradients(each[:4], 1)
        stepper.step()
    reference.check(params, optimizer)
    torch.testing.assert_close(optimizer.grad_norm, reference.grad_norm, rtol=1e-5, atol=0)


def test_zero_grad_discards_what_was_released(device):
    params = make_params(device)
    reference, optimizer = Reference(params, lr=0.01), releasing(params)
    give_gradients(params, 5)
    optimizer.zero_grad()
    train(params[:5], optimizer, [0])
    train(reference.twins[:5], reference, [0])
    reference.check(params, optimizer)


def test_a_dropped_optimizer_is_freed_and_leaves_gradients_alone(device):
    params = make_params(device)
    # The first optimizer of a process is kept by the frames of torch's late imports, until a collection.
    torch.optim.AdamW(params)
    optimizer = releasing(params)
    train(params, optimizer, [0])
    moment = weakref.ref(optimizer.state[params[0]]["exp_avg"])
    del optimizer
    assert moment() is None
    give_gradients(params, 1)
    assert all(type(param.grad) is torch.Tensor for param in params)


@pytest.mark.parametrize("release", [False, True])
def test_a_new_optimizer_takes_over_from_one_that_is_still_alive(device, release):
    params = make_params(device)
    reference, former = Reference(params, lr=0.01), releasing(params)
    optimizer = OffloadAdamW(params, lr=0.01, release_gradients=release, chunk_bytes=CHUNK)
    train(params, optimizer, [0])
    former.step()
    reference.train([0])
    reference.check(params, optimizer)


def test_a_parameter_reshaped_after_the_release_is_refused(device):
    params = make_params(device)
    optimizer = releasing(params)
    give_gradients(params, 0)
    params[0].data = params[0].data[:3]
    before = snapshot(params, optimizer)
    with pytest.raises(ValueError, match=r"gradient of shape \[7\]"):
        optimizer.step()
    assert_identical(snapshot(params, optimizer), before)


def test_a_sparse_gradient_is_explained_by_the_step(device):
    embedding = torch.nn.Embedding(4, 4, sparse=True, device=device)
    optimizer = releasing(embedding.parameters())
    embedding(torch.tensor([1], device=device)).sum().backward()
    with pytest.raises(ValueError, match="sparse gradient"):
        optimizer.step()


def test_few_gradients_are_alive_at_once(device):
    params = make_params(device, shapes=[(CHUNK,)] * 100)
    grads, alive = [], []

    def watch(param):
        grads.append(weakref.ref(param.grad))
        alive.append(sum(grad() is not None for grad in grads))

    for param in params:
        param.register_post_accumulate_grad_hook(watch)
    optimizer = releasing(params)
    train(params, optimizer, [0])
    # Sixteen chunks hold eight of them.
    assert max(alive) == 9
    assert all(grad() is None for grad in grads)


@pytest.mark.gpu
def test_backward_needs_a_fraction_of_the_gradients_memory():
    params = make_params("cuda", shapes=[(2**19,)] * 64)
    optimizer = releasing(params, chunk_bytes=2**18)
    loss = sum((param * 2).sum() for param in params)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss.backward()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < sum(param.nbytes for param in params) / 4
    for param in params:
        torch.testing.assert_close(optimizer.state[param]["exp_avg"], torch.full(param.shape, 0.2))


@pytest.mark.parametrize("as_view", [False, True])
@pytest.mark.parametrize("release", [False, True])
def test_distributed_data_parallel(tmp_path, monkeypatch, release, as_view):
    model, twin = tied_model("cpu", torch.float32), tied_model("cpu", torch.float32)
    optimizer = OffloadAdamW(model.parameters(), lr=0.01, release_gradients=release)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    monkeypatch.chdir(tmp_path)  # on Windows, torch cannot open a store whose path is not ASCII
    torch.distributed.init_process_group("gloo", store=torch.distributed.FileStore("ranks", 1), rank=0, world_size=1)
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=as_view)
        # As a second rank would, this changes the gradients after they were released.
        parallel.register_comm_hook(None, lambda _, bucket: finished(bucket.buffer() * -2))
        for _ in range(3):
            parallel(torch.arange(9)).square().sum().backward()
            for param in model.parameters():
                torch.distributed.all_reduce(param.grad, async_op=True).wait()
            optimizer.step()
            optimizer.zero_grad()
    finally:
        torch.distributed.destroy_process_group()
    plain = OffloadAdamW(twin.parameters(), lr=0.01)
    for _ in range(3):
        (-2 * twin(torch.arange(9)).square().sum()).backward()
        plain.step()
        plain.zero_grad()
    assert_identical(model.state_dict(), twin.state_dict())


def finished(value):
    future = torch.futures.Future()
    future.set_result(value)
    return future
